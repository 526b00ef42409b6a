"""How likely it is that noise alone made a stretch of steps look slow."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paddle_qb.stragglers.detect import robust

FALSE_ALARMS = 0.002
"""The chance, for a whole job, that the tests allow noise to pass as a finding."""

_MOST_SAMPLES = 30_000
_WINDOW = 13
_LAG = 6
_LEAST_NOISE = 0.002


class NoiseModel:
    """The noise of a table [S,N] as it really is: its tails are counted, not assumed."""

    def __init__(self, series: np.ndarray) -> None:
        sample = series[:, :: max(1, series.size // _MOST_SAMPLES)][:_MOST_SAMPLES]
        self._correlation = _correlation(sample)
        shocks = self._shocks(sample)
        self._sigma = _sigma(shocks)
        self._deviations = _sorted_deviations(shocks)
        self._enough_surprise = np.log(series.size / FALSE_ALARMS)

    def rules_out_chance(self, excess: np.ndarray) -> bool:
        """Whether most of these values lie further above zero than noise would put them.

        This is the Berk-Jones test, kept to the lower half so that a few spikes prove nothing.
        """
        ordered = np.sort(self._shocks(excess[excess == excess]))
        count = len(ordered)
        lower_half = ordered[: (count + 1) // 2]
        reached = 1 - np.arange(len(lower_half)) / count
        expected = self._chance_of_reaching(lower_half)
        surprise = np.where(reached > expected, robust.divergence(reached, expected), 0.0)
        return bool(count * surprise.max() > self._enough_surprise * (1 + self._correlation**2))

    def _shocks(self, series: np.ndarray) -> np.ndarray:
        """What is new in each step: one slow wander must not count as many witnesses."""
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
    return float(np.fmax(robust.typical(robust.noise(series, lag=lag)), _LEAST_NOISE))


def _correlation(series: np.ndarray) -> float:
    """Of one step's noise with the next's, less what so few samples could show by chance."""
    if len(series) < 8 * _LAG:
        return 0.0
    ratio = _sigma(series) / _sigma(series, lag=_LAG)
    return float(np.clip(1 - ratio**2 - 2 / series.size**0.5, 0, 0.9))


def _sorted_deviations(series: np.ndarray) -> np.ndarray:
    """From a running median, which follows any change of level that lasts."""
    padded = np.pad(series, ((_WINDOW // 2, _WINDOW // 2), (0, 0)), constant_values=np.nan)
    windows = sliding_window_view(padded, _WINDOW, axis=0).reshape(-1, _WINDOW)
    deviations = series.ravel() - robust.median(windows, axis=1)
    return np.sort(deviations[deviations == deviations])
