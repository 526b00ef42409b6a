"""What one layer's future micro-batches will look like, as far as its past ones can tell.

With more experts than micro-batches, most correlations in a sample are chance, and a fit to them
gains nothing on new data. So each micro-batch is split into the part in which experts move together
beyond chance, which is kept, and the rest, which is taken to be independent Gaussian noise.
"""

import math
from typing import NamedTuple

import numpy as np

_MOST_VALUES = 1 << 16  # in all scenarios together; the search's time grows with them
_SAMPLES_THAT_THE_TREND_IS_WORTH = 16
_ASSUMED_SPREAD = 0.1  # of a load, where there is only one sample


class LoadModel(NamedTuple):
    """Loads as shares of a micro-batch's choices."""

    scenarios: np.ndarray  # [N, E], micro-batches without their noise
    weights: np.ndarray  # [N], by tokens; they sum to 1
    noise: np.ndarray  # [E], the variance around each scenario

    @property
    def mean(self) -> np.ndarray:
        return self.weights @ self.scenarios


def model_of(loads: np.ndarray) -> LoadModel:
    """From `[micro-batches, E]`, where every micro-batch has tokens."""
    count, experts = loads.shape
    totals = loads.sum(axis=1, dtype=np.float64)
    shares, weights = loads / totals[:, None], totals / totals.sum()
    mean = weights @ shares
    variance = weights @ (shares - mean) ** 2

    scale = np.sqrt(np.where(variance > 0, variance, 1) / weights[:, None])
    left, singular, right = np.linalg.svd((shares - mean) / scale, full_matrices=False)
    shared = (left * np.sqrt(_beyond_chance(singular**2, count - 1, experts))) @ right * scale
    noise = _pooled(np.maximum(variance - weights @ shared**2, 0), mean, count)
    noise += variance / count  # the error of the mean

    # At random, since evenly spaced ones could all be of one domain where domains take turns.
    kept = np.random.default_rng(0).permutation(count)[: math.ceil(_MOST_VALUES / experts)]
    shared, weights = shared[kept], weights[kept] / weights[kept].sum()
    return LoadModel(mean + shared - weights @ shared, weights, noise)


def _pooled(variance: np.ndarray, mean: np.ndarray, count: int) -> np.ndarray:
    """Few samples say little of one expert's variance, so lean on what its mean load suggests."""
    # Counting makes a variance grow as the mean, and a change of topic as its square.
    trend = mean**1.5
    total = variance.sum() if count > 1 else _ASSUMED_SPREAD**2 * (mean**2).sum()
    own = (count - 1) / (count - 1 + _SAMPLES_THAT_THE_TREND_IS_WORTH)
    return own * variance + (1 - own) * total * trend / trend.sum()


def _beyond_chance(eigenvalues: np.ndarray, samples: int, experts: int) -> np.ndarray:
    """How much of each eigenvalue of a sample's correlations, largest first, new data will show.

    This is the spiked covariance model. Noise alone gives eigenvalues up to the Marchenko-Pastur
    edge. Those above it are too large, and their directions are partly wrong, by known amounts.
    """
    real = np.zeros_like(eigenvalues)
    if samples < 2:
        return real
    ratio = experts / samples
    edge = (1 + math.sqrt(ratio)) ** 2
    spikes, before = 0, -1
    while spikes > before:
        rest = max(experts - spikes, 1) * max(samples - spikes, 1) / samples
        noise = eigenvalues[spikes:].sum() / rest + 1e-12
        spikes, before = max(int((eigenvalues > edge * noise).sum()), spikes), spikes
    excess = np.maximum(eigenvalues[:spikes] / noise, edge) - 1 - ratio
    strength = (excess + np.sqrt(np.abs(excess**2 - 4 * ratio))) / 2
    alignment = np.maximum(1 - ratio / strength**2, 0) / (1 + ratio / strength)
    real[:spikes] = noise * strength * alignment
    return real
