"""The next thing to do about a run's experts: balance, place, look into a change, or nothing.

Each function returns the words after "Next: " first, and then remarks for the details.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paddle_qb.placement.forecast import FEWEST_SAMPLES, Forecast, Plan
from paddle_qb.placement.run_loads import read_loads
from paddle_qb.placement.servers import RANKS_PER_NODE
from paddle_qb.placement.spare_forecast import (
    LEAST_IMPROVEMENT,
    SpareForecast,
    forecast_spare_slots,
)
from paddle_qb.report.balance import Judged
from paddle_qb.report.ranks import EVEN_UP_TO, Wait
from paddle_qb.report.run import Run
from paddle_qb.report.statements import Statement, command, counted, figure, multiple
from paddle_qb.telemetry.load_sample import segment_files

_NO_ROOM = 1.01
_WORTH_MORE_DATA = 0.03  # an improvement that may still be chance
_SAMPLES_TO_RULE_OUT_PLACING = 24
_SHARE_TO_FIT_AFTER_A_CHANGE = 0.5  # of the steps whose micro-batches are kept
# What remains after placement varies between micro-batches, or lies within one group or expert.
_OTHER_REMEDIES = "try another EP degree, or give each micro-batch more tokens and mixed domains."

Advice = list[Statement]


def next_step(run: Run, layers: Sequence[Judged], wait: Wait | None) -> Advice:
    """Empty if there is no layer to judge."""
    if not layers:
        return []
    if uneven := [each for each in layers if each.now.is_over]:
        return _if_unbalanced(run, uneven, wait)
    # Among many experts, a dead one hardly shows in MaxVio, but it still needs advice.
    dying = [each for each in layers if each.layer.dead_since]
    if updated := [each.layer for each in dying if each.layer.is_updated]:
        first = min(min(layer.dead_since.values()) for layer in updated)
        why = f"The bias is being updated, but some stay dead in {counted(len(updated), 'layer')}."
        text = f"find why the router has passed over experts since step {first:,}."
        return [Statement("warn", text, [why]), *_or_place(run, wait)]
    if dying:
        return _if_left_alone(run, dying, wait)
    recovery = max((each.now.since for each in layers if each.has_recovered), default=0)
    if wait and _is_too_recent(run, recovery):
        return [_more_steps(wait, f"Most of the kept loads are from before step {recovery:,}.")]
    return _place(run, wait, is_balanced=True)


def _if_unbalanced(run: Run, layers: list[Judged], wait: Wait | None) -> Advice:
    updated = [each for each in layers if each.layer.is_updated]
    if not updated:
        return _if_left_alone(run, layers, wait)
    why = f"The bias is being updated, but does not even out {counted(len(updated), 'layer')}."
    if held := [each for each in updated if each.layer.is_held_back]:
        why += (
            f" It is held back in {counted(len(held), 'layer')}, where it balanced no better than "
            "none. Look there for scores that are saturated or tie."
        )
    elif all(each.layer.is_trained for each in updated):
        why += " Without balance=True, install moves a trained model's bias only slowly."
    if not _has_just_changed(run, updated) and (advice := _place(run, wait))[0].code:
        return _because(advice, why)
    if any(each.rose_at for each in updated):
        return _because(_find_the_change(updated), why)
    text = "let the run go on if it has just begun, or else see the callback's warnings."
    return [Statement("warn", text, [why])]


def _if_left_alone(run: Run, layers: list[Judged], wait: Wait | None) -> Advice:
    """For layers that are unbalanced or have dead experts, and whose bias we do not move."""
    if free := [each for each in layers if not _why_not_balance(each)]:
        frozen = [each for each in free if each.layer.last_move and not each.layer.is_observed]
        advice = _unfreeze(frozen) if frozen else _balance(free)
        return [advice, *([] if _has_just_changed(run, layers) else _or_place(run, wait))]
    advice_on_placing = (
        _find_the_change(layers) if _has_just_changed(run, layers) else _place(run, wait)
    )
    return _because(advice_on_placing, _why_not_balance(layers[0]))


def _why_not_balance(each: Judged) -> str:
    """The reason not to advise balancing. Empty if there is none."""
    if not each.layer.has_bias:
        return "Balancing is no option: the model has no bias, and could not be served with one."
    if each.layer.is_trained:
        return "Balancing is not advised: a trained model pays for a new bias in loss."
    if each.shadow >= each.now.figure:
        return "Balancing is not advised: it did no better in the shadow."
    return ""


def _has_just_changed(run: Run, layers: list[Judged]) -> bool:
    return _is_too_recent(run, max(each.rose_at or 0 for each in layers))


def _is_too_recent(run: Run, change: int) -> bool:
    """Whether a change is so recent that a placement would be fitted mostly on older loads."""
    oldest = min((file.step for file in segment_files(run.folder)), default=0)
    first, last = max(run.steps[0], oldest), run.steps[-1]
    return bool(change > last - _SHARE_TO_FIT_AFTER_A_CHANGE * (last - first))


def _find_the_change(layers: list[Judged]) -> Advice:
    step = min(each.rose_at for each in layers if each.rose_at)
    text = f"find what changed by step {step:,}, such as the data or the learning rate."
    return [Statement("warn", text)]


def _because(advice: Advice, reason: str) -> Advice:
    return [replace(advice[0], items=[*advice[0].items, reason]), *advice[1:]]


def _unfreeze(layers: list[Judged]) -> Statement:
    step = max(each.layer.last_move for each in layers)
    return Statement(
        "warn",
        f"let the bias move again. It has been frozen since step {step:,}.",
        ["Raise freeze_at_step or leave it out. If a router is frozen by itself, unfreeze it."],
    )


def _balance(layers: list[Judged]) -> Statement:
    now, shadow = np.mean([(each.now.figure, each.shadow) for each in layers], axis=0)
    effect = [f"In the shadow, that took MaxVio from {figure(now)} to {figure(shadow)}."]
    if math.isnan(shadow):
        effect = []
    text = "balance, if this is pretraining."
    if not all(each.layer.is_observed for each in layers):
        how = "Nothing has updated the bias in this run: see freeze_at_step and frozen routers."
        return Statement("warn", text, [how, *effect])
    # `shadow` needs `observe`, so both must go. Without `balance`, a resume would keep observing.
    has_shadow = any(not math.isnan(each.shadow) for each in layers)
    keys = ["observe", "shadow"] if has_shadow else ["observe"]
    arguments = " and ".join(f"{key}=True" for key in keys)
    return Statement(
        "warn",
        f"{text} Give install balance=True in place of {arguments}, or set in paddle_qb.yaml:",
        effect,
        "\n".join([*(f"{key}: false" for key in keys), "balance: true"]),
    )


def _or_place(run: Run, wait: Wait | None) -> Advice:
    advice, *remarks = _place(run, wait)
    return [replace(advice, level="note").after("Or "), *remarks] if advice.code else []


def _place(run: Run, wait: Wait | None, *, is_balanced: bool = False) -> Advice:
    if wait is None:
        if note := run.expert_parallel.note:
            text = (
                "nothing to balance." if is_balanced else "look at this job's ranks in a profiler."
            )
            return [Statement("note", text, [f"Placing is left out: {note}."])]
        text = "give --expert-parallel a number of ranks, to see how much placing would help."
        return [Statement("note", text)]
    ranks, is_placed = wait.ranks.degree, run.places and wait.ranks.is_real
    if is_placed and wait.is_out_of_date:
        text = "log more steps, to see how the present placement does."
        return [Statement("note", text, [f"The last figure is that of step {wait.now.last:,}."])]
    if is_placed and wait.now.figure < EVEN_UP_TO and not wait.ranks.is_lower_bound:
        return [_nothing("The job places its experts as it runs.", is_balanced=is_balanced)]
    if wait.now.figure < _NO_ROOM:  # This avoids the fit, the slowest part of a report.
        why = f"The {ranks} ranks have the same load to within {_NO_ROOM - 1:.0%}."
        if wait.ranks.is_lower_bound:
            return [_more_steps(wait, why)]
        return [_nothing(why, is_balanced=is_balanced)]
    try:
        fitted, spares = _forecast(run, ranks)
    except ValueError as why:
        measured = max(len(layer.rank_peaks) for layer in run.layers)
        if wait.ranks.is_lower_bound or measured < FEWEST_SAMPLES:
            return [_more_steps(wait, str(why))]
        return [Statement("note", "get the loads that a placement needs.", [str(why)])]
    remarks = [Statement("note", note) for note in fitted.notes]
    if run.has_ep and ranks > RANKS_PER_NODE and any(x.num_groups > 1 for x in run.layers):
        text = f"The forecast keeps each expert group within a node of {RANKS_PER_NODE} ranks."
        remarks.append(Statement("note", text))
    if spares and spares.advised > run.spare:
        return [*_add_spare_slots(run, wait, fitted, spares), *remarks]
    if spares and not run.spare:
        but = "but with the copies' traffic on GPUs counted, they do not clearly save"
        text = f"{_with_spare_slots(spares)}, {but} {LEAST_IMPROVEMENT:.0%} a slot."
        remarks.append(Statement("note", text))
    if not fitted.worthwhile:
        return [_no_improvement(run, wait, fitted, is_balanced=is_balanced), *remarks]
    if run.places:
        return [_go_on_placing(run, wait, fitted), *remarks]
    return [*_start_placing(run, wait, fitted), *remarks]


def _forecast(run: Run, ranks: int) -> tuple[Forecast, SpareForecast | None]:
    """A running job keeps an expert group within a node, and a checkpoint within a rank."""
    ranks_per_node = RANKS_PER_NODE if run.has_ep else None
    loads = read_loads(run.folder, quick=True)
    plan = Plan(loads, ranks, ranks_per_node=ranks_per_node)
    fitted = plan.fit(quick=True)
    left = min(fitted.overall_now, fitted.overall_placed)
    if not run.has_ep or fitted.whole_steps or left < 1 + LEAST_IMPROVEMENT:
        return fitted, None
    layers = [layer.loads for layer in loads.layers if layer.name in fitted.layers]
    return fitted, forecast_spare_slots(layers, plan.shape, loads.samples_a_step)


def _with_spare_slots(spares: SpareForecast) -> str:
    figures = (f"{multiple(peak)} with spare={spare}" for spare, peak in spares.peaks.items())
    return f"Copies of busy experts would leave the busiest rank {' and '.join(figures)}"


def _add_spare_slots(run: Run, wait: Wait, fitted: Forecast, spares: SpareForecast) -> Advice:
    where = "" if wait.ranks.is_real else f" for a job on {fitted.ranks} EP ranks"
    settings = {"spare": spares.advised} if run.places else {"place": True, "spare": spares.advised}
    arguments = " and ".join(f"{key}={value}" for key, value in settings.items())
    what = "copy the busy experts" if run.places else "place the experts and copy the busy ones"
    text = f"{what}{where}. Give install {arguments}, or set in paddle_qb.yaml:"
    why = [
        f"That changes no route. Placing alone takes {_change(run, fitted)}.",
        f"{_with_spare_slots(spares)}. With their traffic on GPUs counted, spare={spares.advised} "
        f"saves {spares.improvement:.0%} of the experts' time beyond placing.",
    ]
    code = "\n".join(f"{key}: {str(value).lower()}" for key, value in settings.items())
    cost = "A spare slot holds one more expert's weights and gradients, on each rank in each layer."
    if not run.places and fitted.worthwhile:
        cost += " If the job refuses spare slots, leave them out."
        return [
            Statement("warn", text, why, code),
            Statement("note", cost),
            _or_renumber(run, fitted),
        ]
    return [Statement("warn", text, why, code), Statement("note", cost)]


def _change(run: Run, fitted: Forecast) -> str:
    change = (
        f"the busiest of {fitted.ranks} ranks from {multiple(fitted.overall_now)} to "
        f"{multiple(fitted.overall_placed)} the mean load, on held-out {fitted.samples}"
    )
    some = f" of {len(fitted.layers)} of the {len(run.layers)} layers"
    return change + some * (len(fitted.layers) < len(run.layers))


def _start_placing(run: Run, wait: Wait, fitted: Forecast) -> Advice:
    where = "" if wait.ranks.is_real else f" for a job on {fitted.ranks} EP ranks"
    text = f"place the experts{where}, for {fitted.improvement:.0%} less load on the busiest rank."
    why = [f"That changes no route. It takes {_change(run, fitted)}."]
    renumber = _or_renumber(run, fitted)
    if not run.has_ep:
        return [Statement("warn", text, why, renumber.code)]
    how = "Give install place=True, or set in paddle_qb.yaml:"
    return [Statement("warn", f"{text} {how}", why, "place: true"), renumber]


def _or_renumber(run: Run, fitted: Forecast) -> Statement:
    text = "If the job refuses place=True, fit a placement and renumber a checkpoint with it."
    fit = command("place", run.folder, "--ranks", str(fitted.ranks), "-o", "placement.json")
    return Statement("note", text, code=fit)


def _go_on_placing(run: Run, wait: Wait, fitted: Forecast) -> Statement:
    """For a job that already places, if its ranks are still uneven or are imagined."""
    if not wait.ranks.is_real:
        why = f"The job places its experts as it runs. That would take {_change(run, fitted)}."
        return Statement("note", f"nothing to set for a job on {fitted.ranks} EP ranks.", [why])
    best = f"A new fit would give {multiple(fitted.overall_placed)} on held-out {fitted.samples}."
    if 1 - fitted.overall_placed / wait.now.figure < _WORTH_MORE_DATA:
        return Statement("note", _OTHER_REMEDIES, [f"The job places its experts already. {best}"])
    why = "The job refits from time to time, and moves experts once that saves more than it costs."
    return Statement("note", "let the job run on, for its next move.", [f"{why} {best}"])


def _no_improvement(run: Run, wait: Wait, fitted: Forecast, *, is_balanced: bool) -> Statement:
    why = f"Placing does not clearly help: it takes {_change(run, fitted)}."
    if not run.has_ep and all(layer.num_groups == fitted.ranks for layer in run.layers):
        why = (
            f"A renumbered checkpoint cannot help: each of the {fitted.ranks} ranks holds one of "
            "the router's expert groups, and there a group must stay together. In a job with EP, "
            "place=True need only keep it within a node."
        )
    else:
        has_room = max(fitted.overall_now, wait.now.figure) >= 1 + _WORTH_MORE_DATA
        is_few = fitted.fitted_on + fitted.judged_on < _SAMPLES_TO_RULE_OUT_PLACING
        if fitted.whole_steps or fitted.improvement >= _WORTH_MORE_DATA or (has_room and is_few):
            return _more_steps(wait, why)
    if wait.now.figure < EVEN_UP_TO:
        return _nothing(why, is_balanced=is_balanced)
    return Statement("note", _OTHER_REMEDIES, [why])


def _nothing(why: str, *, is_balanced: bool) -> Statement:
    if is_balanced:
        return Statement("good", "nothing to balance or place.", [why])
    return Statement("note", "nothing to place, since the ranks are even.", [why])


def _more_steps(wait: Wait, why: str) -> Statement:
    if wait.ranks.is_lower_bound:
        why = "The log has no micro-batches. This release keeps them from a run's first steps on."
    return Statement("note", "log more steps, to see how much placing would help.", [why])
