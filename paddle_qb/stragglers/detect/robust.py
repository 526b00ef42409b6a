"""Statistics that are robust to outliers and skip NaN: medians, noise and change points."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_MAD_TO_SIGMA = 1.4826
FALSE_ALARMS = 0.002
"""The accepted chance, over a whole job, that noise is reported as a finding."""

_MOST_SAMPLES = 30_000
_LONG_ROW = 100
_WINDOW = 13
_LAG = 6
_LEAST_NOISE = 0.002
_HYPOTHESES = 12
_HAZARD = 1 / 200
"""The prior chance of a change at any step."""
_LEVEL_RANGE = 0.5
"""The prior spread of a new level, in the series' units (logarithms of time)."""
_OUTLIERS = 0.02
_STUDENT_3_PEAK = 0.3676


def median(values: np.ndarray, axis: int) -> np.ndarray:
    """The median of a matrix along `axis`, skipping NaN. Many times faster than `np.nanmedian`."""
    ordered, count = _sorted_near_median(values.T if axis == 0 else values)
    if ordered.shape[1] == 0:
        return np.full(len(ordered), np.nan)
    each = np.arange(len(ordered))
    return (ordered[each, (count - 1) // 2] + ordered[each, count // 2]) / 2


def _sorted_near_median(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row, sorted at least around its median, and its count of values that are not NaN."""
    ordered, start, stop = rows.copy(), 0, rows.shape[1]
    count = (ordered == ordered).sum(axis=1)
    if stop > _LONG_ROW and len(rows):  # Selecting takes a third of the time of sorting.
        start, stop = max(count.min() // 2 - 1, 0), count.max() // 2 + 2
        ordered.partition(stop, axis=1)
        ordered[:, :stop].partition(start, axis=1)
    ordered[:, start:stop].sort(axis=1)  # NaN sorts last
    return ordered, count


def typical(values: np.ndarray) -> float:
    """The median of everything; NaN if nothing was measured."""
    known = np.sort(values[values == values], axis=None)
    size = len(known)
    return (float(known[(size - 1) // 2]) + float(known[size // 2])) / 2 if size else float("nan")


def spread(values: np.ndarray) -> float:
    """The standard deviation that the values would have without their outliers."""
    return _MAD_TO_SIGMA * typical(np.abs(values - typical(values)))


def noise(series: np.ndarray, *, lag: int = 1) -> np.ndarray:
    """[S,N] -> [N]: each column's noise. It uses differences, so level changes hardly affect it."""
    return median(np.abs(series[lag:] - series[:-lag]), axis=0) * (_MAD_TO_SIGMA / 2**0.5)


def median_of_others(values: np.ndarray) -> np.ndarray:
    """[S,N] -> [S,N]: the median of each row without the cell itself.

    With two ranks the plain median would hide half of a slowdown. A NaN cell gets its row's median.
    """
    ordered, count = _sorted_near_median(values)
    each, last = np.arange(len(values)), values.shape[1] - 1

    def at(index: np.ndarray) -> np.ndarray:
        return ordered[each, np.minimum(index, last)][:, None]

    def among_others(index: np.ndarray) -> np.ndarray:
        return np.where(values > at(index), at(index), at(index + 1))

    others = (among_others((count - 2) // 2) + among_others((count - 1) // 2)) / 2
    others[count < 2] = np.nan
    return np.where(values == values, others, (at((count - 1) // 2) + at(count // 2)) / 2)


def divergence(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The Kullback-Leibler divergence of two rates.

    The chance that n trials give the rate `seen` is below exp(-n * divergence).
    """
    seen, expected = (np.clip(rate, 1e-12, 1 - 1e-12) for rate in (seen, expected))
    return seen * np.log(seen / expected) + (1 - seen) * np.log((1 - seen) / (1 - expected))


def log_of_positive(values: np.ndarray) -> np.ndarray:
    """float32 logarithms. Zero means "not measured", so it becomes NaN, as do infinities."""
    logs = np.full(values.shape, np.nan, np.float32)
    return np.log(values, out=logs, where=(values > 0) & (values < np.inf), casting="same_kind")


class NoiseModel:
    """The measured noise of a table [S,N]. Its tails are counted from the data, not assumed."""

    def __init__(self, series: np.ndarray) -> None:
        sample = series[:, :: max(1, series.size // _MOST_SAMPLES)][:_MOST_SAMPLES]
        self._correlation = _correlation(sample)
        shocks = self._shocks(sample)
        self._sigma = _sigma(shocks)
        self._deviations = _sorted_deviations(shocks)
        self._enough_surprise = np.log(series.size / FALSE_ALARMS)

    def rules_out_chance(self, excess: np.ndarray) -> bool:
        """Whether most of these values lie further above zero than noise would put them.

        This is the Berk-Jones test, limited to the lower half so that a few spikes cannot pass it.
        """
        ordered = np.sort(self._shocks(excess[excess == excess]))
        count = len(ordered)
        lower_half = ordered[: (count + 1) // 2]
        reached = 1 - np.arange(len(lower_half)) / count
        expected = self._chance_of_reaching(lower_half)
        surprise = np.where(reached > expected, divergence(reached, expected), 0.0)
        return bool(count * surprise.max() > self._enough_surprise * (1 + self._correlation**2))

    def _shocks(self, series: np.ndarray) -> np.ndarray:
        """Remove the autocorrelation, so that one slow drift does not count as many samples."""
        if not self._correlation:
            return series
        return series - self._correlation * np.concatenate([series[:1], series[:-1]])

    def _chance_of_reaching(self, values: np.ndarray) -> np.ndarray:
        size = len(self._deviations)
        counted = (size - np.searchsorted(self._deviations, values)) / (size + 1)
        # Beyond the largest deviation seen, the tail of Student's t with 3 degrees of freedom.
        unseen = 1.1 / np.maximum(values / self._sigma, 1) ** 3
        return counted + np.minimum(unseen, 1 / (size + 1))


def _sigma(series: np.ndarray, *, lag: int = 1) -> float:
    return float(np.fmax(typical(noise(series, lag=lag)), _LEAST_NOISE))


def _correlation(series: np.ndarray) -> float:
    """The correlation of noise between consecutive steps, minus what chance could give."""
    if len(series) < 8 * _LAG:
        return 0.0
    ratio = _sigma(series) / _sigma(series, lag=_LAG)
    return float(np.clip(1 - ratio**2 - 2 / series.size**0.5, 0, 0.9))


def _sorted_deviations(series: np.ndarray) -> np.ndarray:
    """The deviations from a running median, which follows any lasting change of level."""
    padded = np.pad(series, ((_WINDOW // 2, _WINDOW // 2), (0, 0)), constant_values=np.nan)
    windows = sliding_window_view(padded, _WINDOW, axis=0).reshape(-1, _WINDOW)
    deviations = series.ravel() - median(windows, axis=1)
    return np.sort(deviations[deviations == deviations])


def segment(series: np.ndarray, noise: np.ndarray) -> list[list[int]]:
    """[S,N] -> for each column, the rows at which its levels begin, and then S.

    Bayesian online change-point detection (Adams and MacKay, 2007). It keeps the likeliest few
    guesses of when the present level began, so a step takes constant time. The noise follows
    Student's t with three degrees of freedom, so that a spike is not a change.
    """
    each, new_level_density = np.arange(len(noise)), np.minimum(noise / _LEVEL_RANGE, 0.1)
    chance, level, began = np.zeros((3, len(noise), _HYPOTHESES))
    samples, likeliest = np.ones_like(chance), np.empty(series.shape, np.int64)
    for step, values in enumerate(series / noise):
        seen = values == values
        error = np.where(seen[:, None], values[:, None] - level, 0.0)
        precision = samples / (samples + 1)
        nearness = 3 / (3 + error * error * precision)
        density = _STUDENT_3_PEAK * np.sqrt(precision) * nearness * nearness
        np.multiply(
            chance, density + _OUTLIERS * new_level_density[:, None], chance, where=seen[:, None]
        )
        samples += nearness * seen[:, None]
        level += nearness * error / samples
        weakest = each[seen], chance.argmin(axis=1)[seen]  # A change at this step replaces it.
        chance[weakest] = _HAZARD * new_level_density[seen]
        level[weakest], samples[weakest], began[weakest] = values[seen], 1, step
        chance /= chance.sum(axis=1, keepdims=True) + 1e-300
        likeliest[step] = began[each, chance.argmax(axis=1)]
    return [_walk_back(column) for column in likeliest.T]


def _walk_back(began: np.ndarray) -> list[int]:
    edges = [len(began)]
    while edges[-1] > 0:
        edges.append(int(began[edges[-1] - 1]))
    return edges[::-1]
