"""A run's balance in words."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np

from paddle_qb.report.run import Layer, Run, is_late, mean_of_known
from paddle_qb.report.section import Level, Statement

_BALANCED_UP_TO = 0.5
_TIMES_THE_NOISE = 2.0
_SMOOTHED_OVER = 5  # records, so that one spike does not reset "since step"
_FEWEST_SWINGS = 3  # records
_NAMED = 5


def verdict(run: Run) -> list[Statement]:
    """The first statement is the headline: that on balance, unless something else is worse."""
    now = run.lately()
    statements = [*_balance(now), *_swings(now), *_dead_experts(now), *_metrics(run)]
    statements += [*_bad_rows(run), *_spikes(run), *_updates(now), *_ended(run, now), *_gaps(run)]
    return with_worst_first(statements)


def with_worst_first(statements: list[Statement]) -> list[Statement]:
    """A page must not open in green over dead experts or a loss of NaN."""
    return sorted(statements, key=lambda statement: statement.level != "bad")


def worst_layer(run: Run) -> Layer | None:
    counted = [layer for layer in run.layers if not math.isnan(layer.late_max_vio)]
    return max(counted, key=lambda layer: layer.late_max_vio, default=None)


def late_max_vio(run: Run) -> float:
    return mean_of_known(np.array([layer.late_max_vio for layer in run.layers]))


def late_value(steps: np.ndarray, values: np.ndarray) -> float:
    return mean_of_known(values[is_late(steps)])


def figure(value: float) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.3g}".rstrip(".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _balance(run: Run) -> Iterator[Statement]:
    worst = worst_layer(run)
    if worst is None:
        if run.layers:
            yield Statement("warn", "No verdict on balance: no layer has counted a token lately.")
        return
    over = [layer for layer in run.layers if layer.late_max_vio > _limit(layer)]
    first, last = worst.late["step"][[0, -1]]
    when = f"at step {last:,}" if first == last else f"over steps {first:,} to {last:,}"
    if over:
        since = min(_since(layer, is_over=True) for layer in over)
        level: Level = (
            "bad" if any(each.late_max_vio > 2 * _limit(each) for each in over) else "warn"
        )
        share = f"{len(over)} of {counted(len(run.layers), 'layer')}"
        yield Statement(level, f"Unbalanced since step {since:,}, in {share}.")
    else:
        level = "good"
        since = max(_since(layer, is_over=False) for layer in run.layers)
        yield Statement(level, f"Balanced since step {since:,}.")
    yield Statement(
        level,
        f"The worst layer is {worst.name}: {when} its busiest expert took "
        f"{1 + worst.late_max_vio:.2f} times its share (MaxVio {figure(worst.late_max_vio)}). "
        f"The mean of all layers is {figure(late_max_vio(run))}"
        + (f"; chance alone would give about {_noise(worst):.2g}." if _noise(worst) else "."),
    )


def _swings(run: Run) -> Iterator[Statement]:
    """Where kinds of batch take turns, the log steps may all fall on the easy kind."""
    for layer in run.layers:
        peaks = layer.series["peak_max_vio"][1:][-max(len(layer.late), _FEWEST_SWINGS) :]
        is_balanced = layer.late_max_vio <= _limit(layer)
        if is_balanced and len(peaks) >= _FEWEST_SWINGS and np.median(peaks) > 2 * _limit(layer):
            peak = figure(np.median(peaks))
            yield Statement(
                "warn", f"Between log steps, MaxVio keeps rising to about {peak} in {layer.name}."
            )
            return


def _noise(layer: Layer) -> float:
    """The MaxVio that independent tokens would give a perfect router; zero if unknown."""
    if not layer.snapshots or layer.snapshots[-1].load.size < 2:
        return 0.0
    load = layer.snapshots[-1].load
    largest_of_normals = NormalDist().inv_cdf((load.size - 0.375) / (load.size + 0.25))
    return largest_of_normals / math.sqrt(load.mean())


def _limit(layer: Layer) -> float:
    return max(_BALANCED_UP_TO, _TIMES_THE_NOISE * _noise(layer))


def _since(layer: Layer, *, is_over: bool) -> int:
    """The step from which the layer has been on that side of its limit."""
    series = layer.series[~np.isnan(layer.series["max_vio"])]
    if not series.size:
        return int(layer.series["step"][0])
    padded = np.pad(series["max_vio"], _SMOOTHED_OVER // 2, mode="edge")
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHED_OVER), axis=1)
    # The late steps were judged by their mean, so they date a change only if it came among them.
    is_early = series["step"] < layer.late["step"][0]
    is_other_side = (smooth > _limit(layer)) != is_over
    has_crossed_late = is_other_side[is_early][-1:].any() and not is_other_side[-1]
    others = np.flatnonzero(is_other_side & (is_early | has_crossed_late))
    return int(series["step"][min(others[-1] + 1, len(series) - 1) if others.size else 0])


def _dead_experts(run: Run) -> Iterator[Statement]:
    dead = {layer.name: since for layer in run.layers if (since := layer.dead_since)}
    if not dead:
        if any(layer.snapshots for layer in run.layers):
            yield Statement("good", "No expert is dead.")
        return
    total = sum(len(since) for since in dead.values())
    name, since = max(dead.items(), key=lambda item: len(item[1]))
    oldest = sorted(since, key=since.__getitem__)
    experts = _listed([f"{expert} (since step {since[expert]:,})" for expert in oldest])
    first = min(min(each.values()) for each in dead.values())
    where = f"{counted(total, 'dead expert')} in {counted(len(dead), 'layer')}"
    yield Statement("bad", f"{where}, {'the first ' * (total > 1)}since step {first:,}.")
    most = ", which has the most" * (len(dead) > 1)
    yield Statement("bad", f"Dead in {name}{most}: expert {experts}.")


def _metrics(run: Run) -> Iterator[Statement]:
    for name, (steps, values) in run.metrics.items():
        is_known = ~np.isnan(values)
        if "loss" not in name.lower() or is_known.all():
            continue
        if is_known[-1]:
            times = counted(int((~is_known).sum()), "step")
            first = steps[~is_known][0]
            yield Statement("warn", f"{name} was not finite in {times}, first in step {first:,}.")
        else:
            since = steps[np.flatnonzero(is_known)[-1] + 1 if is_known.any() else 0]
            yield Statement("bad", f"{name} has not been finite since step {since:,}.")


def _bad_rows(run: Run) -> Iterator[Statement]:
    hit = [
        (layer.series[layer.series["bad_rows"] > 0], layer.name)
        for layer in run.layers
        if (layer.series["bad_rows"] > 0).any()
    ]
    if hit:
        total = int(sum(rows["bad_rows"].sum() for rows, _ in hit))
        rows, name = min(hit, key=lambda each: each[0]["step"][0])
        yield Statement(
            "warn",
            f"{counted(total, 'row')} of scores could not be counted (NaN, +inf or too few finite "
            f"scores), first in {name} by step {rows['step'][0]:,}.",
        )


def _spikes(run: Run) -> Iterator[Statement]:
    spikes = [(spike, layer.name) for layer in run.layers for spike in layer.spikes]
    if spikes:
        worst, name = max(spikes, key=lambda each: each[0].max_vio)
        steps = len({spike.step for spike, _ in spikes})
        yield Statement(
            "note",
            f"MaxVio spiked in {counted(steps, 'step')}, most in step {worst.step:,}: "
            f"from {figure(worst.usual)} to {figure(worst.max_vio)} in {name}.",
        )


def _updates(run: Run) -> Iterator[Statement]:
    if skipped := max((int(np.nansum(each.series["skipped"])) for each in run.layers), default=0):
        yield Statement("note", f"An overflow skipped the update in {counted(skipped, 'step')}.")
    unused = [layer.name for layer in run.layers if math.isnan(layer.late_max_vio)]
    if unused:
        yield Statement("warn", f"No token was counted lately in {_listed(unused)}.")
    still = [
        layer.name
        for layer in run.layers
        if layer.name not in unused and not layer.late["updates"].any()
    ]
    if still:
        where = "any layer" if len(still) == len(run.layers) else _listed(still)
        yield Statement("note", f"Quantile balancing has not updated the bias lately in {where}.")


def _ended(run: Run, now: Run) -> Iterator[Statement]:
    judged = {layer.name for layer in now.layers}
    if ended := [layer for layer in run.layers if layer.name not in judged]:
        names, last = _listed([x.name for x in ended]), max(x.series["step"][-1] for x in ended)
        yield Statement("warn", f"Not judged: the log of {names} ends by step {last:,}.")


def _gaps(run: Run) -> Iterator[Statement]:
    if run.missing_stages:
        stages = f"stage{'s' * (len(run.missing_stages) > 1)} {_listed(run.missing_stages)}"
        yield Statement(
            "note",
            f"There is no log of pipeline {stages}. If experts live there, copy the files that "
            "those hosts wrote into this folder.",
        )
    if run.damaged_records:
        yield Statement("warn", f"Left out: {counted(run.damaged_records, 'damaged record')}.")


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(map(str, items[:_NAMED])) + more
