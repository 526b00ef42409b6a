"""Reducing long series to few points. Peaks are thinned by maximum, as a mean hides spikes."""

import numpy as np

_POINTS_A_SPIKE = 10
_AROUND = np.arange(-1, 3)  # The step before it, itself, the step after, and the rest.


def bucket_starts(length: int, points: int) -> np.ndarray:
    """At most `points` buckets. The first value gets its own, as a run starts far from its mean."""
    if length <= points:
        return np.arange(length)
    return np.r_[0, np.linspace(1, length, points - 1, endpoint=False).astype(int)]


def around_spikes(values: np.ndarray, points: int) -> np.ndarray:
    """At most `points` buckets. The last value, the spikes and their neighbours each get their own.

    So a chart that is zoomed to a spike shows its true step and height.
    """
    if len(values) <= points:
        return np.arange(len(values))
    spikes = points // _POINTS_A_SPIKE
    starts = bucket_starts(len(values), points - _AROUND.size * spikes - 1)
    peaks = max_of(values, starts)
    rises = np.nan_to_num(peaks - mean_of(values, starts))
    stops = np.r_[starts[1:], len(values)]
    rows = [
        starts[bucket] + np.nanargmax(values[starts[bucket] : stops[bucket]])
        for bucket in np.argsort(-rises)[:spikes]
        if rises[bucket] > 0
    ]
    alone = (np.array(rows, int)[:, None] + _AROUND).clip(0, len(values) - 1)
    return np.unique(np.r_[starts, alone.ravel(), len(values) - 1])


def last_of(steps: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return steps[np.r_[starts[1:], len(steps)] - 1]


def mean_of(values: np.ndarray, starts: np.ndarray, axis: int = -1) -> np.ndarray:
    """NaN counts as absent, and a bucket of nothing else gives NaN."""
    is_known = ~np.isnan(values)
    sums = np.add.reduceat(np.where(is_known, values, 0), starts, axis, dtype=np.float64)
    counts = np.add.reduceat(is_known, starts, axis, dtype=np.int64)
    return sums / np.where(counts, counts, np.nan)


def max_of(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.fmax.reduceat(values, starts, -1)


def spread_over(items: list[int], count: int) -> list[int]:
    """At most `count` of the items, evenly spaced, the last among them."""
    picks = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[index] for index in picks[::-1]]
