"""A model of one layer's future micro-batches, estimated from its past ones.

With more experts than micro-batches, most correlations in a sample are chance, and fitting them
does not help on new data. So we split each micro-batch in two. We keep the part in which experts
move together beyond chance, and treat the rest as independent Gaussian noise.
"""

import math
from typing import NamedTuple

import numpy as np

_MOST_VALUES = 1 << 16  # in all scenarios together; the search's time grows with them
_SAMPLES_THAT_THE_TREND_IS_WORTH = 16
# Counting noise makes the variance grow as the mean, and a change of topic as the mean squared.
_POWER_OF_THE_TREND = 1.5

# Totals do not show how loads vary. These are round figures from DeepSeek-V3 under several
# workloads; the first three are standard deviations, as shares of a load.
_JITTER = 0.015  # of each expert, while the workload stays
_SHIFT = 0.3  # of each expert, when it changes
_SHIFT_OF_GROUPS = 0.1
_FLATTENING = 0.15  # how far a change takes each load towards the mean expert's


class LoadModel(NamedTuple):
    """Loads as shares of a micro-batch's choices."""

    scenarios: np.ndarray  # [N, E], micro-batches without their noise
    weights: np.ndarray  # [N], by tokens; they sum to 1
    noise: np.ndarray  # [N, E], the variance around each scenario; [1, E] if it is the same
    samples: int

    @property
    def is_assumed(self) -> bool:
        """Whether there were only totals, so that the scenarios were not measured."""
        return self.samples == 1

    @property
    def mean(self) -> np.ndarray:
        return self.weights @ self.scenarios


def model_of(loads: np.ndarray, num_groups: int = 1) -> LoadModel:
    """From `[micro-batches, E]`, where every micro-batch has tokens."""
    count, experts = loads.shape
    totals = loads.sum(axis=1, dtype=np.float64)
    shares, weights = loads / totals[:, None], totals / totals.sum()
    mean = weights @ shares
    if count == 1:
        return _model_of_totals(mean, num_groups)
    variance = weights @ (shares - mean) ** 2

    scale = np.sqrt(np.where(variance > 0, variance, 1) / weights[:, None])
    shared = _moving_together((shares - mean) / scale) * scale
    noise = _pooled(np.maximum(variance - weights @ shared**2, 0), mean, count)
    noise += variance / count  # the error of the mean
    # Choose at random: if domains alternate, evenly spaced samples could all be from one domain.
    kept = np.random.default_rng(0).permutation(count)[: math.ceil(_MOST_VALUES / experts)]
    shared, weights = shared[kept], weights[kept] / weights[kept].sum()
    return LoadModel(mean + shared - weights @ shared, weights, noise[None], count)


def _moving_together(deviations: np.ndarray) -> np.ndarray:
    """The part of `[micro-batches, E]` that is beyond chance. This is a shrunk SVD, but quicker."""
    count, experts = deviations.shape
    tall = deviations if count >= experts else deviations.T
    eigenvalues, directions = np.linalg.eigh(tall.T @ tall)
    eigenvalues, directions = np.maximum(eigenvalues[::-1], 0), directions[:, ::-1]
    real = _beyond_chance(eigenvalues, count - 1, experts)
    kept = np.flatnonzero((real > 0) & (eigenvalues > 0))
    directions = directions[:, kept]
    shared = (tall @ directions * np.sqrt(real[kept] / eigenvalues[kept])) @ directions.T
    return shared if count >= experts else shared.T


def _model_of_totals(mean: np.ndarray, num_groups: int) -> LoadModel:
    """A model from totals alone. We assume that the workload is as likely to change as to stay.

    In a change, every expert's load moves independently, and each group in turn rises or falls.
    """
    flatter = (1 - _FLATTENING) * mean + _FLATTENING / len(mean)
    steps = _SHIFT_OF_GROUPS * math.sqrt(num_groups) * np.eye(num_groups)
    factors = np.exp(np.vstack([steps, -steps])).repeat(len(mean) // num_groups, axis=1)
    shifted = flatter * factors / (factors @ flatter)[:, None]
    count = len(shifted)
    variance = _trend(flatter) * (flatter**2).sum()
    return LoadModel(
        scenarios=np.vstack([mean, shifted - shifted.mean(axis=0) + flatter]),
        weights=np.array([count] + [1] * count) / (2 * count),
        noise=np.array([_JITTER] + [_SHIFT] * count)[:, None] ** 2 * variance,
        samples=1,
    )


def _pooled(variance: np.ndarray, mean: np.ndarray, count: int) -> np.ndarray:
    """Blend each expert's variance with what its mean load suggests, as few samples are noisy."""
    own = (count - 1) / (count - 1 + _SAMPLES_THAT_THE_TREND_IS_WORTH)
    return own * variance + (1 - own) * variance.sum() * _trend(mean)


def _trend(mean: np.ndarray) -> np.ndarray:
    """Each expert's likely share of the variance of all."""
    return mean**_POWER_OF_THE_TREND / (mean**_POWER_OF_THE_TREND).sum()


def _beyond_chance(eigenvalues: np.ndarray, samples: int, experts: int) -> np.ndarray:
    """The part of each eigenvalue of a sample's correlations (largest first) that new data shows.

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
