"""The next thing to do about a run's experts: balance, place, or nothing."""

import math
from dataclasses import replace

import numpy as np

from paddle_qb.placement.forecast import forecast
from paddle_qb.report.balance import by_chance, shadow_max_vio, since, unbalanced_layers
from paddle_qb.report.now import is_late
from paddle_qb.report.run import LoggedLayer, Run
from paddle_qb.report.statements import Statement, command, counted, figure, multiple

_NOTHING = "Next: nothing to balance or place."
_WORTH_MORE_DATA = 0.03  # a gain that may still be chance


def next_step(run: Run) -> Statement | None:
    if not run.worst_layer:
        return None
    if not (uneven := unbalanced_layers(run)):
        return _if_balanced(run)
    if failing := [layer for layer in uneven if layer.now["updates"].any()]:
        return _despite_balancing(run, failing)
    if free := [layer for layer in uneven if not _why_not_balance(layer)]:
        return _balance(run, free, "The unbalanced layers' MaxVio")
    return _with_item(_place(run), _why_not_balance(uneven[0]))


def _why_not_balance(layer: LoggedLayer) -> str:
    """Empty if nothing speaks against it."""
    if not layer.has_bias:
        return "Balancing is no option: the model has no bias, and could not be served with one."
    if layer.is_trained:
        return "Balancing is not advised: a trained model pays for a new bias in loss."
    if layer.series["updates"].any():
        return "The bias is no longer updated. If that was not meant, see freeze_at_step."
    if shadow_max_vio(layer) >= layer.max_vio:
        return "Balancing is not advised: it did no better in the shadow."
    return ""


def _despite_balancing(run: Run, layers: list[LoggedLayer]) -> Statement:
    changes = [onset for onset in map(since, layers) if onset > run.steps[0]]
    fails = f"The bias is being updated, but does not even out {counted(len(layers), 'layer')}."
    if held := [layer for layer in layers if layer.is_held_back]:
        fails += (
            f" It is held back in {counted(len(held), 'layer')}, where it balanced no better than "
            "none. Look there for scores that are saturated or tie."
        )
    elif all(layer.is_trained for layer in layers):
        fails += " Without balance=True, install moves a trained model's bias only slowly."
    # A placement that is fitted across a recent change would not last.
    is_recent = bool(changes) and max(changes) >= run.steps[is_late(run.steps)][0]
    if not is_recent and (advice := _place(run)).code:
        return _with_item(advice, fails)
    if changes:
        onset = min(changes)
        text = f"Next: find what changed by step {onset:,}, such as the data or the learning rate."
    else:
        text = "Next: let the run go on if it has just begun, or else see the callback's warnings."
    return Statement("warn", text, [fails])


def _if_balanced(run: Run) -> Statement:
    """Among many experts a dead one hardly shows in MaxVio, yet "nothing" would be wrong."""
    advice = _place(run)
    layers = [layer for layer in run.layers if layer.now.size and layer.dead_since]
    if advice.code or not layers:
        return advice
    if updated := [layer for layer in layers if layer.now["updates"].any()]:
        first = min(min(layer.dead_since.values()) for layer in updated)
        return Statement(
            "warn",
            f"Next: find why the router has passed over experts since step {first:,}.",
            [f"The bias is being updated, but some stay dead in {counted(len(updated), 'layer')}."],
        )
    if free := [layer for layer in layers if not _why_not_balance(layer)]:
        return _balance(run, free, "Where experts are dead, MaxVio")
    return _with_item(advice, _why_not_balance(layers[0]))


def _with_item(statement: Statement, item: str) -> Statement:
    return replace(statement, items=[*statement.items, item])


def _balance(run: Run, layers: list[LoggedLayer], subject: str) -> Statement:
    now = figure(float(np.mean([layer.max_vio for layer in layers])))
    shadow = float(np.mean([shadow_max_vio(layer) for layer in layers]))
    floor = float(np.mean([by_chance(layer) for layer in layers]))
    gain = f"can fall from {now}" + f" to {floor:.2g} at best" * bool(floor)
    if not math.isnan(shadow):
        gain = f"would fall from {now} to {figure(shadow)}, as it did in the shadow"
    if all(layer.is_observed for layer in layers):
        # A shadow is refused without observing.
        keys = ["observe", "shadow"] if any(map(_has_shadow, run.layers)) else ["observe"]
        arguments = " and ".join(f"{key}=True" for key in keys)
        how = f"Leave out {arguments}, or set this in paddle_qb.yaml:"
        code = "\n".join(f"{key}: false" for key in keys)
    else:
        how, code = "Let the callback update the bias, which it has never done in this run.", ""
    instead = "" if run.has_no_rank_figure else ": place its experts instead"
    return Statement(
        "warn",
        f"Next: balance, if this is pretraining. {subject} {gain}. {how}",
        [f"A trained model pays for a new bias in loss{instead}."],
        code,
    )


def _has_shadow(layer: LoggedLayer) -> bool:
    return not math.isnan(shadow_max_vio(layer))


def _place(run: Run) -> Statement:
    ranks = run.asked_degree or run.expert_parallel.degree
    if ranks == 1 or run.has_no_rank_figure:
        return Statement("note", _NOTHING)
    try:
        gain = forecast(run.folder, ranks, quick=True)
    except ValueError as why:
        return Statement("note", "Next: nothing yet. No gain from placing can be told.", [str(why)])
    change = (
        f"the busiest of {ranks} ranks from {multiple(gain.overall_now)} to "
        f"{multiple(gain.overall_placed)} the mean load, on held-out {gain.samples}"
    )
    if len(gain.layers) < len(run.layers):
        change += f" of {len(gain.layers)} of the {len(run.layers)} layers"
    if not gain.worthwhile:
        text = _NOTHING if gain.gain < _WORTH_MORE_DATA else "Next: log more steps."
        why_not = f"Placing has no sure gain: it takes {change}."
        return Statement("note", text, [why_not, *gain.notes])
    return Statement(
        "warn",
        f"Next: place the experts, which changes no route. That takes {change}: "
        f"{gain.gain:.0%} less.",
        gain.notes,
        command("place", run.folder, "--ranks", str(ranks), "-o", "placement.json"),
    )
