"""Long series as few points. A mean hides spikes, so each series of peaks is thinned by maximum."""

import numpy as np


def bucket_starts(length: int, points: int) -> np.ndarray:
    """At most `points` buckets. The first value stands alone: a run starts far from its mean."""
    if length <= points:
        return np.arange(length)
    return np.r_[0, np.linspace(1, length, points - 1, endpoint=False).astype(int)]


def last_of(steps: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return steps[np.r_[starts[1:], len(steps)] - 1]


def mean_of(values: np.ndarray, starts: np.ndarray, axis: int = -1) -> np.ndarray:
    """NaN counts as absent, and a bucket of nothing else gives NaN."""
    is_known = ~np.isnan(values)
    sums = np.add.reduceat(np.where(is_known, values, 0), starts, axis, dtype=np.float64)
    counts = np.add.reduceat(is_known, starts, axis, dtype=np.int64)
    return sums / np.where(counts, counts, np.nan)


def mean_of_rows(table: np.ndarray) -> np.ndarray:
    return mean_of(table, np.array([0]), axis=0)[0]


def max_of(values: np.ndarray, starts: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.fmax.reduceat(values, starts, axis)


def spread_over(items: list[int], count: int) -> list[int]:
    """At most `count` of the items, evenly spaced, the last among them."""
    picks = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[index] for index in picks[::-1]]
