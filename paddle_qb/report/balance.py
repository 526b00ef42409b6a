"""Whether each layer is balanced now, and since when."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from paddle_qb.report.now import Jump, Now, Series
from paddle_qb.report.run import LoggedLayer, Run
from paddle_qb.report.statements import (
    Level,
    Link,
    News,
    Number,
    Statement,
    Text,
    Topic,
    counted,
    figure,
    step_range,
)

_BALANCED_UP_TO = 0.5
_TIMES_CHANCE = 2.0
_FAR = 2.0  # times the limit, or times the level before
_SHARE_OF_SWINGS = 0.1
_STEPS_TO_JUDGE = 3


class Judged(NamedTuple):
    """A layer that has counted tokens lately, and its MaxVio."""

    layer: LoggedLayer
    now: Now
    level: Level
    chance: float
    """The MaxVio that independent tokens would give a perfect router; zero if unknown."""
    rose_at: int | None
    """The step at which it became unbalanced, or much worse. None if it was never better."""
    recovered_from: Now | None
    jump: Jump | None
    swings: float
    """The share of the current steps that may be far over the limit."""
    steps_over: np.ndarray
    """For a balanced layer, the steps that were still over the limit."""

    @property
    def has_recovered(self) -> bool:
        """Whether it recovered from a collapse.

        An unbalanced start is normal, and does not count.
        """
        return bool(self.recovered_from and self.recovered_from.has_crossed)

    @property
    def changed_at(self) -> int:
        """The step at which it collapsed or recovered; 0 if it did neither."""
        return self.rose_at or self.now.since * self.has_recovered

    @property
    def shadow(self) -> float:
        """Its current MaxVio under our shadow bias. NaN without a shadow."""
        series = Series(self.layer.series["step"], self.layer.series["shadow_max_vio"])
        return series.now(self.now.first).figure if len(series) else math.nan


def judge(run: Run) -> list[Judged]:
    """The unbalanced layers first, and then the worst first."""
    judged = filter(None, (_judge(layer, run.first_recent_step) for layer in run.layers))
    return sorted(judged, key=lambda each: (not each.now.is_over, -each.now.figure))


def balance(run: Run, layers: Sequence[Judged]) -> Topic:
    if not layers:
        text = "No verdict on balance: no layer has counted a token lately."
        return Topic([News(Statement("warn", text))] * bool(run.layers))
    news = [_state(layers), *_jump(layers), *_swings(layers)]
    return Topic(news, [_number(layers)], [*_layers(layers), *_recovery(layers), *_shadow(layers)])


def _judge(layer: LoggedLayer, first_recent_step: int) -> Judged | None:
    rows = layer.each_step[~np.isnan(layer.each_step["max_vio"])]
    if not rows.size or rows["step"][-1] < first_recent_step:
        return None
    chances = _by_chance(layer, rows)
    limits = np.maximum(_BALANCED_UP_TO, _TIMES_CHANCE * chances)
    # An older log has only one step per interval, but its peak can show that all were balanced.
    last = layer.series[-1]
    is_sparse = len(rows) > 1 and rows["step"][-1] - rows["step"][-2] == last["steps"] > 2
    is_sure = bool(is_sparse and last["peak_max_vio"] <= limits[-1])
    series = Series(rows["step"], rows["max_vio"], limit=limits, last_is_sure=is_sure)
    now = _now(series, layer)
    is_now = rows["step"] >= now.first
    limit = float(limits[is_now].mean())
    jump = series.jump(now, _FAR)
    level: Level = "good" if not now.is_over else "bad" if now.figure > _FAR * limit else "warn"
    # In an older log, only the peaks show the steps between log steps.
    records = layer.series[layer.series["step"] - layer.series["steps"] >= now.first - 1]
    highs = records["peak_max_vio"] if is_sparse else rows["max_vio"][is_now]
    is_high = highs > _FAR * limit
    return Judged(
        layer,
        now,
        level,
        chance=float(chances[is_now].mean()),
        rose_at=_rise(series, now),
        recovered_from=series.stretch_before(now) if now.has_crossed and not now.is_over else None,
        jump=jump if jump and jump.figure > limits[-1] else None,
        swings=float(is_high.mean()) if _rises(is_high, is_sparse) > 2 else 0.0,
        steps_over=rows["step"][(rows["max_vio"] > limits) & (not now.is_over)],
    )


def _now(series: Series, layer: LoggedLayer) -> Now:
    """The layer's "now", without a few earlier bad steps that a short run cannot split off."""
    now = series.now()
    if not now.is_over:
        end = series.last_stretch_over(_FAR)
        return series.now(earliest=end + 1) if now.first <= end < now.last else now
    if now.first == 1 and layer.is_updated and len(series) > _STEPS_TO_JUDGE:
        later = series.now(earliest=2)  # Step 1 is routed before any update.
        return now if later.is_over else later
    return now


def _rises(is_high: np.ndarray, is_sparse: bool) -> int:
    """Count the rises.

    Consecutive high steps are one rise, but each peak of an older log counts.
    """
    starts = is_high if is_sparse else np.diff(is_high, prepend=False) & is_high
    return int(starts.sum())


def _rise(series: Series, now: Now) -> int | None:
    if not now.is_over:
        return None
    before = series.before(now.first)
    if before and now.first > now.since and now.figure > _FAR * before.figure:
        return now.first
    return now.since if now.has_crossed else None


def _by_chance(layer: LoggedLayer, rows: np.ndarray) -> np.ndarray:
    if layer.experts < 2:
        return np.zeros(len(rows))
    step, load, *_ = layer.snapshots[-1]
    largest_of_normals = NormalDist().inv_cdf((load.size - 0.375) / (load.size + 0.25))
    # Steps differ in size: the last batch of an epoch is often small.
    tokens = np.interp(step, rows["step"], rows["tokens"])
    mean_loads = load.mean() * np.fmax(rows["tokens"], 1) / np.fmax(tokens, 1)
    return largest_of_normals / np.sqrt(mean_loads)


def _number(layers: Sequence[Judged]) -> Number:
    """The "Worst MaxVio" number. It shows a final jump if the level before would look too good."""
    level, (first, last, value, *_) = layers[0].level, layers[0].now
    for each in layers:
        if each.jump and each.jump.figure > value and not layers[0].now.is_over:
            level, (first, value), last = "warn", each.jump, each.now.last
    return Number(level, "Worst MaxVio", figure(value), step_range(first, last))


def _state(layers: Sequence[Judged]) -> News:
    over = [each for each in layers if each.now.is_over]
    if not over:
        again = " again" * any(each.has_recovered for each in layers)
        return News(Statement("good", f"Balanced{again} since step {_all_balanced_at(layers):,}."))
    level: Level = "bad" if any(each.level == "bad" for each in over) else "warn"
    onsets = {each.now.since for each in over}
    text = (
        f"Unbalanced in {len(over)} of {counted(len(layers), 'layer')}"
        f"{', the first' * (len(onsets) > 1)} since step {min(onsets):,}"
    )
    risen = [(each.rose_at, each.now.figure) for each in over if each.rose_at]
    if (rose_at := over[0].rose_at) and rose_at > over[0].now.since:
        text += f", and far more since step {rose_at:,}"
    # A collapse is worse news than a wait that the job has always had.
    cost = 1 + max((max_vio for _, max_vio in risen), default=0)
    return News(Statement(level, f"{text}."), cost)


def _all_balanced_at(layers: Sequence[Judged]) -> int:
    """When the last layer became balanced, or the next step in which no other layer spiked."""
    last = max(layers, key=lambda each: each.now.since)
    steps = last.layer.each_step["step"]
    steps = steps[steps >= last.now.since]
    calm = np.setdiff1d(steps, np.concatenate([each.steps_over for each in layers]))
    return int(calm[0]) if calm.size else last.now.since


def _jump(layers: Sequence[Judged]) -> Iterator[News]:
    if jumps := [(each.jump, each.layer.name) for each in layers if each.jump]:
        (step, max_vio), name = max(jumps, key=lambda each: each[0].figure)
        text = (f"MaxVio jumped to {figure(max_vio)} at step {step:,}, in ", Link(name), ".")
        advice = "log a few more steps, which will show whether the jump lasts."
        yield News(Statement("warn", text), next_step=Statement("warn", advice))


def _swings(layers: Sequence[Judged]) -> Iterator[News]:
    """Warn if kinds of batch alternate, so that the mean is fine but some steps are very uneven."""
    balanced = (each for each in layers if not each.now.is_over)
    worst = max(balanced, key=lambda each: each.swings, default=None)
    if worst and worst.swings >= _SHARE_OF_SWINGS:
        start = "Balanced on average, but MaxVio keeps rising far over its limit in "
        advice = "mix the kinds of batch within each step. One bias cannot suit them in turn."
        yield News(
            Statement("warn", (start, Link(worst.layer.name), ".")),
            next_step=Statement("warn", advice),
        )


def _layers(layers: Sequence[Judged]) -> Iterator[Statement]:
    worst, mean = layers[0], np.mean([each.now.figure for each in layers])
    chance = f", and chance alone would give about {worst.chance:.2g}" * bool(worst.chance)
    rest = f". The layers' mean MaxVio is {figure(float(mean))}{chance}."
    yield Statement("note", ("The worst layer is ", Link(worst.layer.name), rest))
    if over := [each for each in layers if each.now.is_over]:
        yield Statement("note", "Unbalanced layers:", [_onset(each) for each in over])


def _onset(each: Judged) -> Text:
    text = f": MaxVio {figure(each.now.figure)}, unbalanced since step {each.now.since:,}"
    return Link(each.layer.name), text


def _recovery(layers: Sequence[Judged]) -> Iterator[Statement]:
    past = [
        (x.recovered_from, x.layer.name) for x in layers if x.recovered_from and x.has_recovered
    ]
    if past:
        then, name = max(past, key=lambda each: (each[0].last, each[0].figure))
        when = step_range(then.since, then.last)
        text = f" was unbalanced in {when}, with MaxVio {figure(then.figure)}, and has recovered."
        yield Statement("note", (Link(name), text))


def _shadow(layers: Sequence[Judged]) -> Iterator[Statement]:
    pairs = [(shadow, each.now.figure) for each in layers if not math.isnan(shadow := each.shadow)]
    if pairs:
        would, had = np.mean(pairs, axis=0)
        yield Statement(
            "note",
            f"Quantile balancing, run in the shadow of {counted(len(pairs), 'layer')}, would "
            f"have had MaxVio {figure(would)} where the model had {figure(had)}.",
        )
