"""The core of `margin`: a quantile, a gain, a jump and a drift.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its bins are logarithmic, so they are finest where the answer is.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_qb._compat import divide
from paddle_qb.balance.update.exact import choose, clip, most, number, total
from paddle_qb.balance.update.rule import Evidence, State
from paddle_qb.kernels.routing import MARGIN_BINS, MARGIN_FIRST_KEY, MARGIN_KEY_SHIFT

_SIDE = MARGIN_BINS // 2
CHOSEN_BY_A_TIE, _PASSED_OVER_BY_A_TIE = _SIDE - 1, _SIDE

NOISE_GAIN = 1 / 32  # Noise takes the gain no lower than this.
DRIFT_MEMORY = 0.85  # A little shorter than that of the optimizer's momentum, which makes drift.
_GAIN_RATE = 0.25
_DISAGREEMENT_WEIGHT = 2.0
_LEAST_GAIN = 2.0**-12  # The tie guard and the control halve the gain no further than this.
_JUMP = 3.0  # An error this many times the recent ones is no noise.
# Stored above 1 so that the next step's gain is 1 as well, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0
_ERROR_MEMORY = 0.9
_TINY = 1e-30


class Step(NamedTuple):
    """A new bias, with the gain and the drift that go with it."""

    bias: Tensor
    gain: Tensor
    drift: Tensor

    def unless(self, condition: Tensor, other: Step) -> Step:
        """`other` in the layers where `condition [layers, 1]` holds."""
        return Step(*(choose(condition, *pair) for pair in zip(other, self, strict=True)))


class Needs(NamedTuple):
    """What the histograms say of each expert by itself."""

    error: Tensor  # load / fair share - 1
    change: Tensor  # that would balance it, or 0 where they do not say
    typical: Tensor  # [layers, 1]: the changes' mean size
    is_limited: Tensor  # [layers, 1]: whether any change was cut to the limit

    def of_busiest(self, is_so: Tensor) -> Tensor:
        return (is_so & (self.error >= most(self.error))).any(-1, keepdim=True)


class Trend(NamedTuple):
    """How this step compares with the recent ones. Each is `[layers, 1]`."""

    length: Tensor  # of the error
    recent_length: Tensor
    agreement: Tensor  # the cosine between this change and one against the last error

    @property
    def jumps(self) -> Tensor:
        return self.length > _JUMP * self.recent_length


def needs_of(state: State, evidence: Evidence) -> Needs:
    position, (_, experts) = evidence.position, state.bias.shape
    edges, bins = _edges(str(state.bias.place)), position.bin.flatten()
    low, high = (paddle.gather(edges, at).reshape(state.bias.shape) for at in (bins, bins + 1))
    change = low + position.fraction(evidence.fair_share) * (high - low)
    change = change * number(1 - 1 / experts)  # The other experts move the opposite way.
    # One wild batch must not throw the bias further than the next can bring it back.
    limit = 1 + spread(state.bias)
    change = paddle.minimum(paddle.maximum(change, -limit), limit)
    # A tie does not say how far to move.
    is_tied = (position.bin == CHOSEN_BY_A_TIE) | (position.bin == _PASSED_OVER_BY_A_TIE)
    change = choose(_is_reachable(evidence) & ~is_tied, change, 0)
    error = divide(evidence.load, evidence.fair_share) - 1
    return Needs(error, change, total(change.abs()) / number(experts), most(change.abs()) >= limit)


def without_common_change(change: Tensor, evidence: Evidence) -> Tensor:
    """Beside an unreachable expert all others are overloaded, and would sink away for ever."""
    reachable = _is_reachable(evidence)
    common = divide(total(change), clip(total(reachable.astype("float64")), 1, math.inf))
    return choose(reachable, change - common, 0)


def trend_of(change: Tensor, error: Tensor, last_error: Tensor, fair_share: Tensor) -> Trend:
    # An error no longer than sampling noise alone would make it says little.
    noise = number(error.shape[-1]) / fair_share[:, :1]
    length, recent = ((_dot(each, each) + noise).sqrt() for each in (error, last_error))
    # The change stands in for this step's error, so errors that a bias cannot fix do not raise
    # the gain.
    lengths = _dot(change, change).sqrt() * recent + number(_TINY)
    return Trend(length, recent, divide(-_dot(change, last_error), lengths))


def step(state: State, change: Tensor, needs: Needs, trend: Trend, most_gain: Tensor) -> Step:
    """A share of the balancing change, plus the drift; or all of that change after a jump."""
    length, recent, agreement = trend
    # The gain rises while successive errors agree, and falls when they are noise. Noise also agrees
    # by chance, more so with few experts or a few domains that move them together. It disagrees
    # just as often, so a penalty on disagreement cancels that.
    opposed = clip(agreement, -math.inf, 0)
    chance = number(1 / change.shape[-1]) + _DISAGREEMENT_WEIGHT * (opposed * opposed)
    rise = number(_GAIN_RATE) * (agreement - chance)
    gain = divide(state.gain * (1 + rise), 1 - rise)
    gain = paddle.minimum(clip(gain, NOISE_GAIN, math.inf), most_gain)
    # If the same error comes back at full gain, the router keeps moving one way, and the drift
    # learns that. A step cut to the limit also leaves an error, so it adds no drift.
    steadiness = divide(paddle.minimum(length, recent), paddle.maximum(length, recent))
    lag = clip(agreement, 0, math.inf) * (gain * gain * gain) * (steadiness * steadiness)
    drift = number(DRIFT_MEMORY) * state.drift + choose(needs.is_limited, 0, lag) * change
    usual = Step(state.bias + gain * change + drift, gain, drift)
    return usual.unless(trend.jumps, Step(state.bias + change, number(_GAIN_AFTER_JUMP), number(0)))


def spread(bias: Tensor) -> Tensor:
    return most(bias) - bias.min(-1, keepdim=True)


def halved(gain: Tensor) -> Tensor:
    return clip(gain.abs() / 2, _LEAST_GAIN, 1 / 2)


def remembered(error: Tensor, last_error: Tensor) -> Tensor:
    """At the recent peak's length, so that one calm step does not make the next a jump."""
    now, recent = (_dot(each, each).sqrt() for each in (error, last_error))
    return error * clip(divide(number(_ERROR_MEMORY) * recent, now + number(_TINY)), 1, math.inf)


def _is_reachable(evidence: Evidence) -> Tensor:
    """No bias helps an expert that scores -inf."""
    return evidence.position.bin < MARGIN_BINS - 1


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return total(left * right)


@functools.cache
def _edges(place: str) -> Tensor:
    """The bins' 257 edges. They are kept for each device, since an upload waits for it."""
    keys = np.arange(_SIDE + 1, dtype=np.int32) + MARGIN_FIRST_KEY
    upper = (keys[1:] << MARGIN_KEY_SHIFT).view(np.float32).astype(np.float64)
    return paddle.to_tensor(np.concatenate([-upper[::-1], [0.0], upper]))
