"""Finds the series that spike far more often than the others, though most steps are normal."""

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.chance import FALSE_ALARMS
from paddle_qb.stragglers.detect.episodes import Episode, warm_up_steps

LEAST_RATE = 0.09
"""Rarer pauses on one rank are as likely to be its checkpoints."""

_FEWEST_BURSTS = 5
_LEAST_COST = 0.03
_SMALL_SPIKE, _LARGE_SPIKE = 0.15, 0.45


def find_pauses(excess: np.ndarray) -> list[Episode]:
    """At most one episode a column of `excess` [S,N]; its level is that of the mean time."""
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
    """A quiet end or beginning only counts if it is long for the gaps between the pauses."""
    quiet = 4 * (rows[-1] - rows[0]) / (len(rows) - 1)
    start = 0 if rows[0] < quiet / 2 else int(rows[0])
    stop = steps if steps - rows[-1] <= quiet else int(rows[-1]) + 1
    return Episode(column, start, stop, level, level, pauses=tuple(rows.tolist()))
