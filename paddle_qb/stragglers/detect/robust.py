"""Statistics that outliers do not move, and that pass over NaN without a warning."""

import numpy as np

_MAD_TO_SIGMA = 1.4826


def median(values: np.ndarray, axis: int) -> np.ndarray:
    """Of a matrix; NaN where nothing was measured. Many times faster than `np.nanmedian`."""
    ordered = np.sort(values.T if axis == 0 else values, axis=1)  # NaN sorts last
    if ordered.shape[1] == 0:
        return np.full(len(ordered), np.nan)
    count = (ordered == ordered).sum(axis=1)
    each = np.arange(len(ordered))
    return (ordered[each, (count - 1) // 2] + ordered[each, count // 2]) / 2


def typical(values: np.ndarray) -> float:
    """The median of everything; NaN if nothing was measured."""
    known = np.sort(values[values == values], axis=None)
    size = len(known)
    return (float(known[(size - 1) // 2]) + float(known[size // 2])) / 2 if size else float("nan")


def spread(values: np.ndarray) -> float:
    """The standard deviation that the values would have without their outliers."""
    return _MAD_TO_SIGMA * typical(np.abs(values - typical(values)))


def noise(series: np.ndarray, *, lag: int = 1) -> np.ndarray:
    """[S,N] -> [N]: each column's noise, from differences, which a change of level hardly moves."""
    return median(np.abs(series[lag:] - series[:-lag]), axis=0) * (_MAD_TO_SIGMA / 2**0.5)


def median_of_others(values: np.ndarray) -> np.ndarray:
    """[S,N] -> [S,N]: the median of each row without the cell itself.

    With two ranks the plain median would hide half of a slowdown. A NaN cell gets its row's median.
    """
    ordered = np.sort(values, axis=1)
    count = (ordered == ordered).sum(axis=1)
    each, last = np.arange(len(values)), values.shape[1] - 1

    def at(index: np.ndarray) -> np.ndarray:
        return ordered[each, np.minimum(index, last)][:, None]

    def among_others(index: np.ndarray) -> np.ndarray:
        return np.where(values > at(index), at(index), at(index + 1))

    others = (among_others((count - 2) // 2) + among_others((count - 1) // 2)) / 2
    others[count < 2] = np.nan
    return np.where(values == values, others, (at((count - 1) // 2) + at(count // 2)) / 2)


def divergence(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Kullback-Leibler, between two rates: n trials show `seen` with odds under exp(-n * this)."""
    seen, expected = (np.clip(rate, 1e-12, 1 - 1e-12) for rate in (seen, expected))
    return seen * np.log(seen / expected) + (1 - seen) * np.log((1 - seen) / (1 - expected))


def log_of_positive(values: np.ndarray) -> np.ndarray:
    """float32 logarithms. Zero is no measurement, so it becomes NaN, as do infinities."""
    logs = np.full(values.shape, np.nan, np.float32)
    return np.log(values, out=logs, where=(values > 0) & (values < np.inf), casting="same_kind")
