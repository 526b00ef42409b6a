"""Finds the stretches in which a series stays high, or spikes far more often than the others.

A series is the logarithm of a time over the expected time. A cheap screen picks the suspects, the
change-point filter cuts each one into levels, and a test against the measured noise decides.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.robust import FALSE_ALARMS, NoiseModel, segment

FEWEST_STEPS = 3
LONGEST_TRANSIENT = 6
"""Up to this many slow steps in a row are ignored, unless the run is very short."""
SMALLEST = 0.06
"""Healthy machines differ by a few percent; the smallest slowdown of interest is 10%."""
LEAST_RATE = 0.09
"""Pauses in a smaller share of one rank's steps may well be its checkpoint saves."""
LONGEST_WARM_UP = 50

_RAISED = 0.045
_SLACK = 0.025
_NOTABLE_SHIFT = 0.15
_STEPS_OF_HISTORY = 200
_FEWEST_BURSTS = 5
_LEAST_COST = 0.03
_SMALL_SPIKE, _LARGE_SPIKE = 0.15, 0.45


@dataclass(frozen=True)
class Episode:
    """Rows `start` to `stop` of one column."""

    column: int
    start: int
    stop: int
    level: float
    last_level: float
    levels: tuple[tuple[int, float], ...] = ()
    """If the level changed notably: the first row and the value of each level."""
    pauses: tuple[int, ...] = ()
    """The slow rows, if only some are."""

    @property
    def slow_rows(self) -> np.ndarray:
        return np.array(self.pauses) if self.pauses else np.arange(self.start, self.stop)

    def from_row(self, first: int) -> "Episode | None":
        """The episode without the rows before `first`. None if no rows remain."""
        pauses = tuple(row for row in self.pauses if row >= first)
        if self.stop <= first or (self.pauses and not pauses):
            return None
        return replace(self, start=max(self.start, first), pauses=pauses)

    def at_level(self, level: float) -> "Episode":
        """A copy of the episode with all its levels shifted, so that the main one is `level`."""
        by = level - self.level
        levels = tuple((row, value + by) for row, value in self.levels)
        return replace(self, level=float(level), last_level=self.last_level + by, levels=levels)


class _Level(NamedTuple):
    start: int
    stop: int
    value: float
    samples: int


def find_episodes(excess: np.ndarray) -> list[Episode]:
    """The episodes of each column of `excess` [S,N], except those that are only warm-up."""
    if len(excess) < FEWEST_STEPS:
        return []
    shortest = min(max(len(excess) // 2, FEWEST_STEPS), LONGEST_TRANSIENT + 1)
    own_noise = robust.noise(excess)
    usual_noise = float(np.fmax(robust.typical(own_noise), 0.005))
    suspects = _screen(excess, usual_noise, shortest)
    if not len(suspects):
        return []
    noise = np.fmax(own_noise[suspects] / 1.3, usual_noise)
    finder = _EpisodeFinder(NoiseModel(excess), usual_noise, _static_limit(excess), shortest)
    episodes = []
    edges = segment(excess[:, suspects], np.maximum(noise, 0.01))
    for column, its_edges, its_noise in zip(suspects.tolist(), edges, noise, strict=True):
        episodes += finder.episodes(column, excess[:, column], its_edges, its_noise)
    return episodes


def warm_up_steps(steps: int) -> int:
    """How long warm-up may last. A slow start this short is compilation or a cold cache."""
    return min(max(steps // 10, 10), LONGEST_WARM_UP)


def _screen(excess: np.ndarray, noise: float, shortest: int) -> np.ndarray:
    """The columns whose mean is high over some window, of any width."""
    reach = max(3 * noise, 2 * SMALLEST)
    values = np.clip(excess - _SLACK, -reach, reach)
    sums = np.zeros((len(excess) + 1, excess.shape[1]), np.float32)
    np.cumsum(np.where(values == values, values, 0), axis=0, out=sums[1:])
    suspect = np.zeros(excess.shape[1], bool)
    for doublings in range(int(np.log2(len(excess) / shortest)) + 2):
        width = min(shortest << doublings, len(excess))
        needed = max(3 * noise * width**0.5, 0.15)
        suspect |= (sums[width:] - sums[:-width]).max(axis=0) > needed
    return np.flatnonzero(suspect)


def _static_limit(excess: np.ndarray) -> float:
    """How far above the rest a healthy column may lie for the whole run."""
    count = excess.shape[1]
    if count < 8:
        return 1.1 * SMALLEST
    widest = robust.spread(robust.median(excess, axis=0)) * (np.sqrt(2 * np.log(count)) + 1)
    return float(np.clip(widest, 1.1 * SMALLEST, 0.08 if count < 32 else 0.14))


@dataclass(frozen=True)
class _EpisodeFinder:
    chance: NoiseModel
    usual_noise: float
    static_limit: float
    shortest: int

    def episodes(
        self, column: int, series: np.ndarray, edges: list[int], noise: float
    ) -> list[Episode]:
        levels = [_level(series, start, stop) for start, stop in pairwise(edges)]
        normal = self._normal(levels, noise)
        base, least = (0.0, self.static_limit) if normal is None else (normal, normal + SMALLEST)
        least = max(least, _RAISED)
        # Machines differ, so we allow some slack. It is less if we know the column's healthy level.
        slack = least - SMALLEST + _SLACK if normal is None else max(normal, 0) + _SLACK / 2
        found = []
        for run in self._raised_runs(levels, max(base, 0) + _RAISED):
            start, stop = _onset(series, run), run[-1].stop
            lasts = np.count_nonzero(series[stop:] == series[stop:]) < self.shortest
            early = start <= 1 and not lasts
            informative = _level(series, warm_up_steps(len(series)) if early else start, stop)
            if informative.samples >= self.shortest and informative.value >= least:
                values = (series[informative.start : stop] - slack) * self.usual_noise / noise
                if self.chance.rules_out_chance(values):
                    whole = informative._replace(start=start, stop=len(series) if lasts else stop)
                    found.append(self._episode(column, series, whole, run))
        return found

    def _normal(self, levels: list[_Level], noise: float) -> float | None:
        """The column's own healthy level. None unless it has had both that level and another."""
        lasting = [level for level in levels if level.samples >= self.shortest]
        if len(lasting) < 2:
            return None
        healthy = [level for level in lasting if -_NOTABLE_SHIFT < level.value < _RAISED]
        if healthy:
            _, _, values, samples = np.array(healthy).T
            return float(np.average(values, weights=samples))
        # The column may be a little high at first, and much higher later.
        lowest, *_, highest = sorted(lasting, key=lambda level: level.value)
        passable = 0 < lowest.value < self.static_limit + 3 * noise / lowest.samples**0.5
        return lowest.value if passable and highest.value > lowest.value + _NOTABLE_SHIFT else None

    def _raised_runs(self, levels: list[_Level], threshold: float) -> list[list[_Level]]:
        """Group consecutive raised levels.

        A brief dip between two long runs does not split them.
        """
        runs: list[list[_Level]] = []
        for level in (level for level in levels if level.value > threshold):
            if runs and level.start == runs[-1][-1].stop:
                runs[-1].append(level)
            else:
                runs.append([level])
        joined: list[list[_Level]] = []
        for run in (run for run in runs if run[-1].stop - run[0].start >= self.shortest):
            if joined and run[0].start - joined[-1][-1].stop < self.shortest:
                joined[-1] += run
            else:
                joined.append(run)
        return [self._trimmed(run) for run in joined]

    def _trimmed(self, run: list[_Level]) -> list[_Level]:
        """Drop the few noisy steps just before or after a large slowdown."""
        low = max(run, key=lambda level: level.samples).value / 3
        first, last = (end.samples < self.shortest and end.value < low for end in (run[0], run[-1]))
        return run[first : len(run) - last]

    def _episode(
        self, column: int, series: np.ndarray, whole: _Level, run: list[_Level]
    ) -> Episode:
        lasting = [level for level in run if level.samples >= self.shortest] or [whole]
        shifts = [
            after.start
            for before, after in pairwise(lasting)
            if abs(after.value - before.value) > _NOTABLE_SHIFT
        ]
        edges = [whole.start, *shifts, whole.stop] if shifts else []
        levels = tuple(
            (start, robust.typical(series[start:stop])) for start, stop in pairwise(edges)
        )
        return Episode(column, whole.start, whole.stop, whole.value, lasting[-1].value, levels)


def _level(series: np.ndarray, start: int, stop: int) -> _Level:
    values = series[start:stop]
    return _Level(start, stop, robust.typical(values), int((values == values).sum()))


def _onset(series: np.ndarray, run: list[_Level]) -> int:
    """The run's first row. It includes erratic first steps that the filter took for outliers."""
    start, halfway = run[0].start, robust.typical(series[run[0].start : run[-1].stop]) / 2
    while start > max(run[0].start - LONGEST_TRANSIENT, 0) and series[start - 1] > halfway:
        start -= 1
    return start


def find_pauses(excess: np.ndarray) -> list[Episode]:
    """Find repeated pauses in `excess` [S,N].

    Each column gets at most one episode, whose level is that of its mean time.
    """
    if excess.shape[1] < 2 or (excess > _SMALL_SPIKE).sum(axis=0).max() < _FEWEST_BURSTS:
        return []
    above_noise = float(np.fmax(4 * robust.typical(robust.noise(excess)), _SMALL_SPIKE))
    found: dict[int, Episode] = {}
    for height in sorted({min(above_noise, _LARGE_SPIKE), _LARGE_SPIKE}, reverse=True):
        found |= _pauses_above(excess, height)
    return list(found.values())


def _pauses_above(excess: np.ndarray, height: float) -> dict[int, Episode]:
    spikes = excess > height
    counts, samples = spikes.sum(axis=0), (excess == excess).sum(axis=0)
    others = counts.sum() - counts, np.maximum(samples.sum() - samples, 1)
    their_rate = others[0] / others[1]
    found = {}
    for column in np.flatnonzero(counts >= their_rate * samples * 1.5 + _FEWEST_BURSTS).tolist():
        rows = _densest(spikes[:, column], max(0.7 * LEAST_RATE, 2 * their_rate[column]))
        past_warm_up = rows[rows >= min(warm_up_steps(len(excess)), len(excess) // 4)]
        if 1 + (np.diff(past_warm_up) > 1).sum() < _FEWEST_BURSTS:
            continue
        span = int(rows[-1] - rows[0]) + 1
        surprise = _surprise(len(rows), span, others[0][column], others[1][column])
        cost = float(np.expm1(excess[rows, column]).sum()) / span
        frequent = (len(rows) - 1) / span >= LEAST_RATE
        if frequent and cost >= _LEAST_COST and surprise > np.log(excess.size / FALSE_ALARMS):
            found[column] = _episode(column, rows, float(np.log1p(cost)), len(excess))
    return found


def _densest(spikes: np.ndarray, rate: float) -> np.ndarray:
    """The rows of the spikes in the stretch that most exceeds `rate`."""
    sums = np.concatenate([[0], np.cumsum(spikes - rate)])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    start = int(sums[: stop + 1].argmin())
    return start + np.flatnonzero(spikes[start:stop])


def _surprise(count: int, samples: int, their_count: int, their_samples: int) -> float:
    """The log likelihood ratio of two rates against one."""
    sizes = np.array([samples, their_samples])
    counts = np.array([count, their_count])
    return float(sizes @ robust.divergence(counts / sizes, counts.sum() / sizes.sum()))


def _episode(column: int, rows: np.ndarray, level: float, steps: int) -> Episode:
    """Make an episode of pauses.

    A quiet start or end is excluded only if it is much longer than the usual gap between them.
    """
    quiet = 4 * (rows[-1] - rows[0]) / (len(rows) - 1)
    start = 0 if rows[0] < quiet / 2 else int(rows[0])
    stop = steps if steps - rows[-1] <= quiet else int(rows[-1]) + 1
    return Episode(column, start, stop, level, level, pauses=tuple(rows.tolist()))


def rises_over_the_past(
    series: np.ndarray, tolerance: Callable[[np.ndarray], np.ndarray | float] = lambda usual: 0.0
) -> dict[Episode, np.ndarray]:
    """The episodes in which a column of logarithms [S,N] is high, and the normal rows before each.

    `tolerance` gets the cells at the usual level, and says how much longer each cell may take.
    """
    usual = _at_usual_level(series)
    found = find_episodes(over(series, usual) - tolerance(usual))
    normal = np.logical_or.accumulate(usual, axis=0)
    for episode in found:
        normal[episode.slow_rows, episode.column] = False
    rises = {}
    for episode in (episode for episode in found if not _is_warm_up(episode, found)):
        rows = np.flatnonzero(normal[:, episode.column])
        end = max(np.searchsorted(rows, episode.start), LONGEST_TRANSIENT + 1)
        rows = rows[:end][-_STEPS_OF_HISTORY:]
        past, during = (series[some, episode.column, None] for some in (rows, episode.slow_rows))
        rise = robust.typical(during) - robust.typical(past)
        if len(rows) >= LONGEST_TRANSIENT - 1 and rise > np.fmax(
            1.2 * SMALLEST, 4 * error_of_change(past, during)
        ):
            rises[episode.at_level(rise)] = rows
    return rises


def _is_warm_up(episode: Episode, found: list[Episode]) -> bool:
    """Whether a slow start is only warm-up. It is not if it is long and comes back later."""
    if episode.start >= LONGEST_TRANSIENT - 1:
        return False
    later = (one for one in found if one.column == episode.column and one.start > episode.start)
    recurs = any(abs(one.level - episode.level) < SMALLEST for one in later)
    return episode.stop <= LONGEST_WARM_UP or not recurs


def over(series: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each column minus its median in these cells."""
    return series - robust.median(np.where(cells, series, np.nan), axis=0)


def error_of_change(before: np.ndarray, during: np.ndarray) -> float:
    """The standard error of the difference of two medians. It grows if either part is short."""
    noise = robust.typical(robust.noise(np.concatenate([before, during])))
    return 1.25 * noise * (1 / len(before) + 1 / len(during)) ** 0.5


def _at_usual_level(series: np.ndarray) -> np.ndarray:
    """[S,N]: the cells at the usual level.

    These are the first steps after warm-up. But if a tenth of all steps are notably faster, we take
    those.
    """
    steps, width = len(series), min(max(len(series) // 4, LONGEST_TRANSIENT - 1), 16)
    first = _block_medians(series, width)
    first[math.ceil(min(steps // 2, 3 * width) / width) * width :] = np.nan
    at_first, short = np.fmin.reduce(first, axis=0), _block_medians(series, LONGEST_TRANSIENT + 1)
    low = np.sort(short, axis=0)[min(max(steps // 10, 3 * LONGEST_TRANSIENT), steps - 1)]
    others = np.isnan(at_first) | (at_first - low > SMALLEST + robust.noise(series))
    return np.where(others, short < low + SMALLEST, first < at_first + SMALLEST)


def _block_medians(series: np.ndarray, width: int) -> np.ndarray:
    padded = np.concatenate([series, np.full((-len(series) % width, series.shape[1]), np.nan)])
    blocks = robust.median(padded.T.reshape(-1, width), axis=1).reshape(series.shape[1], -1)
    return np.repeat(blocks.T, width, axis=0)[: len(series)]
