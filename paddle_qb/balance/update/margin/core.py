"""The core of `margin`: a quantile, a gain, a jump and a drift.

An expert's histogram holds how far each token is from changing its choice. Tokens that chose the
expert are below zero, and the others are above. The bins are logarithmic, so they are finest near
zero, where the answer is.
"""

from typing import NamedTuple

import numpy as np

from paddle_qb.balance.update.rule import Evidence, State, mean, total
from paddle_qb.kernels.routing import MARGIN_BINS, MARGIN_FIRST_KEY, MARGIN_KEY_SHIFT

_SIDE = MARGIN_BINS // 2
CHOSEN_BY_A_TIE, _PASSED_OVER_BY_A_TIE, LAST_BIN = _SIDE - 1, _SIDE, MARGIN_BINS - 1
_UPPER_KEYS = np.arange(1, _SIDE + 1, dtype=np.int32) + MARGIN_FIRST_KEY
_UPPER_EDGES = (_UPPER_KEYS << MARGIN_KEY_SHIFT).view(np.float32).astype(np.float64)
EDGES = np.concatenate([-_UPPER_EDGES[::-1], [0], _UPPER_EDGES])  # of the bins

NOISE_GAIN = 1 / 32  # Noise takes the gain no lower than this.
LEAST_GAIN = 2.0**-12  # The tie guard and the control halve the gain no further than this.
DRIFT_MEMORY = 0.85  # A little shorter than the optimizer's momentum, which causes drift.
_GAIN_RATE = 0.25
_DISAGREEMENT_WEIGHT = 2.0
_JUMP = 3.0  # An error this many times the recent ones is not noise.
# Stored above 1 so that the next step's gain is 1 as well, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0
_ERROR_MEMORY = 0.9
_TINY = 1e-30


class Step(NamedTuple):
    """A new bias, with the gain and the drift that go with it."""

    bias: np.ndarray
    gain: float
    drift: np.ndarray

    @classmethod
    def without_drift(cls, bias: np.ndarray, gain: float) -> "Step":
        return cls(bias, gain, np.zeros_like(bias))


class Needs(NamedTuple):
    """What the histograms say of each expert by itself."""

    error: np.ndarray  # load / fair share - 1
    change: np.ndarray  # the change that would balance it, or 0 if the histogram cannot say
    typical: float  # the changes' mean size
    is_limited: bool  # whether any change was cut to the limit

    def of_busiest(self, is_so: np.ndarray) -> bool:
        return bool(is_so[self.error == self.error.max()].any())


class Trend(NamedTuple):
    """How this step compares with the recent ones."""

    length: float  # of the error
    recent_length: float
    agreement: float  # the cosine between this change and one against the last error

    @property
    def jumps(self) -> bool:
        return self.length > _JUMP * self.recent_length


def needs_of(state: State, evidence: Evidence) -> Needs:
    bins, experts = evidence.position.bin, len(state.bias)
    low, high = EDGES[bins], EDGES[bins + 1]
    change = low + evidence.position.fraction(evidence.fair_share) * (high - low)
    change = change * (1 - 1 / experts)  # The other experts move the opposite way.
    # One wild batch must not throw the bias further than the next can bring it back.
    limit = 1 + np.ptp(state.bias)
    # A tie does not say how far to move.
    is_tied = (bins == CHOSEN_BY_A_TIE) | (bins == _PASSED_OVER_BY_A_TIE)
    change = np.where(_is_reachable(evidence) & ~is_tied, change.clip(-limit, limit), 0)
    error = evidence.load / evidence.fair_share - 1
    return Needs(error, change, mean(abs(change)), abs(change).max() >= limit)


def without_common_change(change: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Removes the change that the reachable experts share.

    If one expert is unreachable, all others are overloaded, and their biases would fall for ever.
    """
    reachable = _is_reachable(evidence)
    return np.where(reachable, change - total(change) / max(reachable.sum(), 1), 0)


def trend_of(
    change: np.ndarray, error: np.ndarray, last_error: np.ndarray, fair_share: float
) -> Trend:
    # An error that sampling noise alone could cause says little.
    noise = len(error) / fair_share
    length, recent = (np.sqrt(total(each * each) + noise) for each in (error, last_error))
    # The change stands in for this step's error, so errors that a bias cannot fix do not raise
    # the gain.
    return Trend(length, recent, -total(change * last_error) / (_length(change) * recent + _TINY))


def step(state: State, change: np.ndarray, needs: Needs, trend: Trend, most_gain: float) -> Step:
    """A share of the balancing change, plus the drift; or all of that change after a jump."""
    if trend.jumps:
        return Step.without_drift(state.bias + change, _GAIN_AFTER_JUMP)
    length, recent, agreement = trend
    # The gain rises while successive errors agree, and falls when they are noise. Noise also agrees
    # by chance, more so with few experts or a few domains that move them together. It disagrees
    # just as often, so a penalty on disagreement cancels that.
    opposed = min(agreement, 0)
    chance = 1 / len(change) + _DISAGREEMENT_WEIGHT * (opposed * opposed)
    rise = _GAIN_RATE * (agreement - chance)
    gain = _clip(state.gain * (1 + rise) / (1 - rise), NOISE_GAIN, most_gain)
    # If the same error comes back at full gain, the router keeps moving one way, and the drift
    # learns that. A step cut to the limit also leaves an error, so it adds no drift.
    steadiness = min(length, recent) / max(length, recent)
    lag = max(agreement, 0) * (gain * gain * gain) * (steadiness * steadiness)
    drift = DRIFT_MEMORY * state.drift + (0 if needs.is_limited else lag) * change
    return Step(state.bias + gain * change + drift, gain, drift)


def halved(gain: float) -> float:
    return _clip(abs(gain) / 2, LEAST_GAIN, 1 / 2)


def remembered(error: np.ndarray, last_error: np.ndarray) -> np.ndarray:
    """The error, scaled up to the recent peak, so that a calm step does not cause a false jump."""
    return error * max(1, _ERROR_MEMORY * _length(last_error) / (_length(error) + _TINY))


def _is_reachable(evidence: Evidence) -> np.ndarray:
    """No bias helps an expert that scores -inf."""
    return evidence.position.bin < LAST_BIN


def _length(vector: np.ndarray) -> float:
    return np.sqrt(total(vector * vector))


def _clip(value: float, least: float, most: float) -> float:
    return min(most, max(least, value))
