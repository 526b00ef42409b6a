"""Bayesian online change-point detection (Adams and MacKay, 2007), for many series at once."""

import numpy as np

_HYPOTHESES = 12
_HAZARD = 1 / 200
"""The prior chance of a change at any step."""
_LEVEL_RANGE = 0.5
"""How widely a new level is spread beforehand, in the series' units: logarithms of time."""
_OUTLIERS = 0.02
_STUDENT_3_PEAK = 0.3676


class ChangePointFilter:
    """Keeps, for each of N series, the likeliest few guesses of when its present level began.

    Time and memory for a step are constant, since a new guess replaces the least likely one. The
    noise follows Student's t with three degrees of freedom, so that a spike is not a change.
    """

    def __init__(self, noise: np.ndarray) -> None:
        shape = (len(noise), _HYPOTHESES)
        self._noise = noise
        self._new_level_density = np.minimum(noise / _LEVEL_RANGE, 0.1)
        self._outlier_density = _OUTLIERS * self._new_level_density[:, None]
        self._series = np.arange(len(noise))
        self._chance = np.zeros(shape)
        self._level = np.zeros(shape)
        self._samples = np.ones(shape)
        self._began = np.zeros(shape, np.int64)
        self._step = 0

    def update(self, values: np.ndarray) -> np.ndarray:
        """Take one value a series, NaN if missing; return the step at which each level began."""
        scaled = values / self._noise
        seen = scaled == scaled
        error = np.where(seen[:, None], scaled[:, None] - self._level, 0.0)
        precision = self._samples / (self._samples + 1)
        nearness = 3 / (3 + error * error * precision)
        density = _STUDENT_3_PEAK * np.sqrt(precision) * nearness * nearness + self._outlier_density
        np.multiply(self._chance, density, out=self._chance, where=seen[:, None])
        self._samples += nearness * seen[:, None]
        self._level += nearness * error / self._samples
        self._guess_a_change(self._series[seen], scaled[seen])
        self._chance /= self._chance.sum(axis=1, keepdims=True) + 1e-300
        self._step += 1
        return self._began[self._series, self._chance.argmax(axis=1)]

    def _guess_a_change(self, series: np.ndarray, level: np.ndarray) -> None:
        weakest = series, self._chance.argmin(axis=1)[series]
        self._chance[weakest] = _HAZARD * self._new_level_density[series]
        self._level[weakest] = level
        self._samples[weakest] = 1
        self._began[weakest] = self._step


def segment(series: np.ndarray, noise: np.ndarray) -> list[list[int]]:
    """[S,N] -> for each column, the rows at which its levels begin, and then S."""
    tracker = ChangePointFilter(noise)
    began = np.stack([tracker.update(row) for row in series], axis=1)
    return [_walk_back(column) for column in began]


def _walk_back(began: np.ndarray) -> list[int]:
    edges = [len(began)]
    while edges[-1] > 0:
        edges.append(int(began[edges[-1] - 1]))
    return edges[::-1]
