"""The one rule for "now" and "since", for any figure that a run logs step by step.

A series is a sequence of levels. "Now" is its last level: the steps since it last changed by more
than its own noise explains. "Since" is the step at which it came to its present side of a limit.
"""

import math
from typing import NamedTuple

import numpy as np

_SHORTEST_LEVEL = 3  # steps; anything shorter is a spike
_STANDARD_ERRORS = 5
_VALUES_FOR_NOISE = 64
_WINDOW_GROWTH = 8
_WIDTHS = (2, 3, 5, 8, 16, 64, 512, 4096)  # of the stretch before a change
_FEW = 2  # spikes, in a level of any length
_SPIKE = 3  # times the level's median
_RARE = 0.02  # of the level's steps
# Smaller ratios to the limit count as this one. Levels are compared by their ratio, and 0.001
# against 0.002 is no change.
_FLOOR = 0.02


class Now(NamedTuple):
    first: int
    last: int
    """The steps that the figure is the mean of."""
    figure: float
    since: int
    is_over: bool
    """Whether it is over the limit."""
    has_crossed: bool
    """Whether a level on the other side of the limit came before."""


class Jump(NamedTuple):
    """A rise at the very end, too brief to be a level."""

    step: int
    figure: float


class Series:
    """A figure's known values, in the order of their steps.

    Args:
        limit: for all steps, or for each. Levels are those of the values over their limits.
        last_is_sure: the last value stands for several steps, so it may be a level by itself.
    """

    def __init__(
        self,
        steps: np.ndarray,
        values: np.ndarray,
        *,
        limit: np.ndarray | float = 1.0,
        last_is_sure: bool = False,
    ) -> None:
        is_known = np.isfinite(values)
        self.steps, self.values = steps[is_known], values[is_known].astype(np.float64)
        self._ratios = (values / limit)[is_known].astype(np.float64)
        # A loss may be negative. Above the floor, this is a logarithm.
        self._logs = np.arcsinh(self._ratios / _FLOOR)
        self._last_is_sure = last_is_sure

    def __len__(self) -> int:
        return len(self.steps)

    def now(self, earliest: int = 0) -> Now:
        """The last level.

        It begins no earlier than step `earliest`, if any value is known since.
        """
        return self._at(len(self), int(np.searchsorted(self.steps, earliest)))

    def before(self, step: int) -> Now | None:
        """What "now" was just before that step; None if nothing is known of that time."""
        end = int(np.searchsorted(self.steps, step))
        return self._at(end, 0) if end else None

    def stretch_before(self, now: Now) -> Now:
        """The steps before `now` on the other side of the limit. `now` must have crossed it."""
        end = int(np.searchsorted(self.steps, now.since))
        then = self._at(end, 0)
        start = int(np.searchsorted(self.steps, then.since))
        return then._replace(first=then.since, figure=self._mean(self.values, start, end))

    def _at(self, end: int, earliest: int) -> Now:
        start = max(self._level_start(end), min(earliest, end - 1))
        is_over = self._mean(self._ratios, start, end) > 1
        since, has_crossed = self._since(start, is_over)
        start = max(start, since)
        first, last, since_step = self.steps[[start, end - 1, since]].tolist()
        figure = self._mean(self.values, start, end)
        return Now(first, last, figure, since_step, is_over, has_crossed)

    def jump(self, now: Now, factor: float) -> Jump | None:
        """If the last values are `factor` times the level before them, and above all of it."""
        start, end = int(np.searchsorted(self.steps, now.first)), len(self)
        for row in range(max(end - _SHORTEST_LEVEL + 1, start + _SHORTEST_LEVEL), end):
            before, after = self._ratios[start:row], self._ratios[row:]
            if after.min() > max(before.max(), factor * abs(before.mean())):
                return Jump(int(self.steps[row]), float(self.values[row:].mean()))
        return None

    def last_stretch_over(self, factor: float) -> int:
        """The last step of the last run of steps over `factor` times the limit, or 0.

        The run must be long enough to be a level.
        """
        far = self.steps[self._ratios > factor]
        ends = far[_SHORTEST_LEVEL - 1 :]
        in_a_row = ends - far[: len(ends)] == _SHORTEST_LEVEL - 1
        return int(ends[in_a_row].max(initial=0))

    def lowest(self, fewest_steps: int) -> float:
        """The figure of the lowest level that lasted `fewest_steps`. Infinity if none did."""
        lowest, end = math.inf, len(self)
        while end:
            start = self._level_start(end)
            if self.steps[end - 1] - self.steps[start] + 1 >= fewest_steps:
                lowest = min(lowest, self._mean(self.values, start, end))
            end = start
        return lowest

    def _since(self, start: int, is_over: bool) -> tuple[int, bool]:
        """The first row of the levels on this side of the limit, and whether others came before."""
        is_on_side = (self._ratios > 1) == is_over
        off_side = np.flatnonzero(~is_on_side)
        while start and (earlier := int(np.searchsorted(off_side, start))):
            # A level can be on the other side only if it has a value there.
            end = min(int(off_side[earlier - 1]) + _VALUES_FOR_NOISE, start)
            before = self._level_start(end)
            if (self._mean(self._ratios, before, end) > 1) != is_over:
                # A level's edge may be a few steps off, and must name a step on this side.
                after = end + int(is_on_side[end:].argmax())
                return int(off_side[np.searchsorted(off_side, after) - 1]) + 1, True
            start = before
        return int(is_on_side.argmax()), False

    def _level_start(self, end: int) -> int:
        """The first row of the level that ends before row `end`."""
        start, width, change = end, _VALUES_FOR_NOISE, 0
        while start and not change:  # Most levels are short, so a long run is seldom searched.
            start, width = max(end - width, 0), width * _WINDOW_GROWTH
            change = self._change(start, end)
        if change and start:  # More of the earlier level locates the change better.
            change = self._change(max(2 * start - end, 0), end) or change
        while change and (later := self._change(change, end)):
            change = later
        return change

    def _change(self, start: int, end: int) -> int:
        """The row at which these rows most likely change their level; 0 if they do not.

        Welch's test compares all rows after each split with a few or many rows just before it. A
        spike widens the spread of its side as much as it moves the mean, so it does not count as a
        change.
        """
        if end - start < 3:
            return 0
        nearby = self._logs[max(min(start, end - _VALUES_FOR_NOISE), 0) : end]
        noise = max(_noise(nearby), _noise(nearby[-_VALUES_FOR_NOISE:]))
        sums = _Sums(self._logs[start:end], noise)
        steps, rows = self.steps[start:end], end - start
        lasts = steps[-1] - steps[1:] + 1 >= _SHORTEST_LEVEL
        lasts[-1] = self._last_is_sure and end == len(self)
        splits = 1 + np.flatnonzero(lasts)
        after, after_error = sums.mean(splits, rows)
        best, best_score = 0, -math.inf
        for width in (each for each in _WIDTHS if each < _WINDOW_GROWTH * rows):
            firsts = np.maximum(splits - width, 0)
            before, error = sums.mean(firsts, splits)
            is_change = (after - before) ** 2 > _STANDARD_ERRORS**2 * (error + after_error)
            is_change &= steps[splits - 1] - steps[firsts] + 1 >= _SHORTEST_LEVEL
            if is_change.any():
                firsts, at = firsts[is_change], splits[is_change]
                scores = sums.misfit(firsts, rows) - sums.misfit(firsts, at) - sums.misfit(at, rows)
                if scores.max() > best_score:
                    best, best_score = start + int(at[scores.argmax()]), scores.max()
        return best

    def _mean(self, values: np.ndarray, start: int, end: int) -> float:
        """The mean without rare spikes, since a single one could outweigh the whole level."""
        ratios = np.abs(self._ratios[start:end])
        is_spike = ratios > _SPIKE * np.median(ratios)
        if np.count_nonzero(is_spike) > max(_RARE * len(ratios), min(len(ratios) // 4, _FEW)):
            return float(values[start:end].mean())
        return float(values[start:end][~is_spike].mean())


def _noise(logs: np.ndarray) -> float:
    """The noise, from differences of neighbours. The largest few are skipped as level changes."""
    jumps = np.sort(np.abs(np.diff(logs)))
    jumps = jumps[: max(len(jumps) - 2 - len(jumps) // 32, 1)]
    return max(float(jumps.mean()), 1e-4)


class _Sums:
    """The mean and the spread of any stretch of values, in constant time.

    We assume a spread of at least `noise`, since a few values may be close by chance.
    """

    def __init__(self, values: np.ndarray, noise: float) -> None:
        values = np.r_[0, values - values[-1]]
        self._sums, self._squares, self._least = np.cumsum(values), np.cumsum(values**2), noise**2

    def mean(self, start: np.ndarray, end: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and the square of its standard error."""
        mean, variance = self._moments(start, end)
        return mean, np.maximum(variance, self._least) / (end - start)

    def misfit(self, start: np.ndarray, end: np.ndarray | int) -> np.ndarray:
        """Minus twice the log likelihood of the stretch as one level."""
        _, variance = self._moments(start, end)
        taken = np.maximum(variance, self._least)
        return (end - start) * (np.log(taken) + variance / taken)

    def _moments(self, start: np.ndarray, end: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        mean = (self._sums[end] - self._sums[start]) / (end - start)
        return mean, (self._squares[end] - self._squares[start]) / (end - start) - mean**2
