"""Whether each layer is balanced now, and since when."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from paddle_qb.report.now import is_late
from paddle_qb.report.run import LoggedLayer, Run, mean_of_known
from paddle_qb.report.statements import Level, Link, Statement, Text, counted, figure, step_range

_BALANCED_UP_TO = 0.5
_TIMES_CHANCE = 2.0
_FAR_OVER = 2.0  # times the limit
_LEAST_SHARE_OVER = 0.25  # of the records, so that one huge spike does not decide by the mean
_SMOOTHED_OVER = 5  # records, so that one spike does not reset "since step"
_FEWEST_SWINGS = 3  # records


def balance(run: Run) -> Iterator[Statement]:
    """The first statement sums up."""
    worst = run.worst_layer
    if worst is None:
        if run.layers:
            yield Statement("warn", "No verdict on balance: no layer has counted a token lately.")
        return
    over = unbalanced_layers(run)
    level: Level = "good"
    if over:
        is_far = any(_over_limit(layer, layer.now).mean() > _FAR_OVER for layer in over)
        level = "bad" if is_far else "warn"
        onsets = {since(layer) for layer in over}
        share = f"{len(over)} of {counted(len(run.layers), 'layer')}"
        first = "the first " * (len(onsets) > 1)
        yield Statement(level, f"Unbalanced now in {share}, {first}since step {min(onsets):,}.")
    else:
        settled = max(since(layer) for layer in run.layers if layer.now.size)
        yield Statement(level, f"Balanced since step {settled:,}.")
    yield _worst_layer(run, over[0] if over else worst, level)
    if others := [_onset(layer) for layer in over[1:]]:
        yield Statement(level, "Also unbalanced:", others)
    yield from _shadow(run)
    yield from _swings(run)


def unbalanced_layers(run: Run) -> list[LoggedLayer]:
    """The worst first."""
    return sorted(filter(_is_unbalanced, run.layers), key=lambda layer: -layer.max_vio)


def since(layer: LoggedLayer) -> int:
    """The step from which the layer has been on its present side of the limit."""
    series = layer.series[~np.isnan(layer.series["max_vio"])]
    padded = np.pad(_over_limit(layer, series), _SMOOTHED_OVER // 2, mode="edge")
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHED_OVER), axis=1)
    # The current records were judged together, so they date a change only if it came among them.
    is_early = series["step"] < layer.now["step"][0]
    is_other_side = (smooth > 1) != _is_unbalanced(layer)
    has_crossed_lately = is_other_side[is_early][-1:].any() and not is_other_side[-1]
    others = np.flatnonzero(is_other_side & (is_early | has_crossed_lately))
    return int(series["step"][others[-1] + 1 if others.size else 0])


def by_chance(layer: LoggedLayer) -> float:
    """The MaxVio that independent tokens would give a perfect router; zero if unknown."""
    return float(_by_chance(layer, layer.now).mean())


def shadow_max_vio(layer: LoggedLayer) -> float:
    return mean_of_known(layer.now["shadow_max_vio"])


def _by_chance(layer: LoggedLayer, records: np.ndarray) -> np.ndarray:
    if not layer.snapshots or layer.snapshots[-1].load.size < 2:
        return np.zeros(len(records))
    step, load, *_ = layer.snapshots[-1]
    largest_of_normals = NormalDist().inv_cdf((load.size - 0.375) / (load.size + 0.25))
    # Steps differ in size: the last batch of an epoch is often small.
    tokens = np.interp(step, layer.series["step"], layer.series["tokens"])
    mean_loads = load.mean() * np.fmax(records["tokens"], 1) / np.fmax(tokens, 1)
    return largest_of_normals / np.sqrt(mean_loads)


def _over_limit(layer: LoggedLayer, records: np.ndarray, field: str = "max_vio") -> np.ndarray:
    """Each record's MaxVio as a multiple of the most that counts as balanced."""
    return records[field] / np.maximum(_BALANCED_UP_TO, _TIMES_CHANCE * _by_chance(layer, records))


def _is_unbalanced(layer: LoggedLayer) -> bool:
    over = _over_limit(layer, layer.now)
    return bool(over.size and over.mean() > 1 and (over > 1).mean() >= _LEAST_SHARE_OVER)


def _worst_layer(run: Run, layer: LoggedLayer, level: Level) -> Statement:
    onset = f", unbalanced since step {since(layer):,}" * _is_unbalanced(layer)
    chance = f"; chance alone would give about {by_chance(layer):.2g}" * bool(by_chance(layer))
    rest = (
        f"{onset}: in {step_range(*layer.now['step'][[0, -1]])} its busiest expert took "
        f"{1 + layer.max_vio:.2f} times its share (MaxVio {figure(layer.max_vio)}). "
        f"The mean of all layers is {figure(run.max_vio)}{chance}."
    )
    return Statement(level, ("The worst layer is ", Link(layer.name), rest))


def _onset(layer: LoggedLayer) -> Text:
    return Link(layer.name), f": MaxVio {figure(layer.max_vio)}, since step {since(layer):,}"


def _shadow(run: Run) -> Iterator[Statement]:
    shadowed = [layer for layer in run.layers if not math.isnan(shadow_max_vio(layer))]
    if shadowed:
        would, had = np.mean([(shadow_max_vio(x), x.max_vio) for x in shadowed], axis=0)
        yield Statement(
            "note",
            f"Quantile balancing, run in the shadow of {counted(len(shadowed), 'layer')}, would "
            f"have had MaxVio {figure(would)} where the model had {figure(had)}.",
        )


def _swings(run: Run) -> Iterator[Statement]:
    """Where kinds of batch take turns, the log steps may all fall on the easy kind."""
    for layer in run.layers:
        if not layer.now.size or _is_unbalanced(layer):
            continue
        late = int(np.count_nonzero(is_late(layer.series["step"])))
        records = layer.series[layer.series["step"] > since(layer)][-max(late, _FEWEST_SWINGS) :]
        peaks = _over_limit(layer, records, "peak_max_vio")
        if len(records) >= _FEWEST_SWINGS and np.median(peaks) > _FAR_OVER:
            peak = figure(float(np.median(records["peak_max_vio"])))
            start = f"Between log steps, MaxVio keeps rising to about {peak} in "
            yield Statement("warn", (start, Link(layer.name), "."))
            return
