"""The default rule: move each bias by as much as would balance that expert by itself.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its bins are logarithmic, so they are finest where the answer is.
"""

import functools
from typing import NamedTuple

import numpy as np
import paddle

from paddle_qb.balance.update.quantile import Position
from paddle_qb.balance.update.rule import Evidence, Proposal, State
from paddle_qb.kernels.routing import MARGIN_BINS

_SIDE = MARGIN_BINS // 2  # 32 octaves of 4 bins
_FIRST_KEY = (127 - 20) << 2  # exponent and two mantissa bits of 2^-20; finer bins stall on ties

_MIN_GAIN = 0.1
_GAIN_RATE = 0.7
_JUMP = 3.0  # an error this many times the last one is no noise
# Acts as 1, and leaves the next step whole too, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0
_DRIFT_MEMORY = 0.85  # a little shorter than that of the optimizer's momentum, which makes drift
_TINY = 1e-30


class _Trend(NamedTuple):
    """How this step compares with the last. Each is `[layers, 1]`."""

    now: paddle.Tensor  # the length of the error
    before: paddle.Tensor
    agreement: paddle.Tensor  # the cosine between this change and one against the last error


def target(fair_share: paddle.Tensor) -> paddle.Tensor:
    return fair_share


def propose(state: State, evidence: Evidence) -> Proposal:
    bias, gain, last_error, drift = state
    position, load, fair_share = evidence.position, evidence.load, evidence.fair_share
    error = load / fair_share - 1

    change = _balancing_change(bias, position, fair_share)
    trend = _trend(change, error, last_error)
    gain = _adapt(gain, trend)
    drift = _DRIFT_MEMORY * drift + _lag(gain, trend) * change
    bias = bias + gain.clip(max=1) * change + drift
    bias = bias - bias.mean(-1, keepdim=True)
    return Proposal(State(bias, gain, error, drift), change, paddle.zeros_like(gain))


def _trend(change: paddle.Tensor, error: paddle.Tensor, last_error: paddle.Tensor) -> _Trend:
    now, before = _length(error), _length(last_error)
    # An error that no change can mend, as where tokens tie, must not count as agreement.
    agreement = -_dot(change, last_error) / (_length(change) * before + _TINY)
    return _Trend(now, before, agreement)


def _adapt(gain: paddle.Tensor, trend: _Trend) -> paddle.Tensor:
    """The gain rises while successive errors agree, and falls when they are noise."""
    gain = (gain * (_GAIN_RATE * trend.agreement).exp()).clip(_MIN_GAIN, 1)
    jumped, is_first = trend.now > _JUMP * trend.before, trend.before == 0
    gain = paddle.where(jumped, paddle.full_like(gain, _GAIN_AFTER_JUMP), gain)
    return paddle.where(is_first, paddle.ones_like(gain), gain)


def _lag(gain: paddle.Tensor, trend: _Trend) -> paddle.Tensor:
    """From 0 to 1: how surely the error comes of a router that keeps moving one way.

    It then agrees with the last, although the gain is whole, and neither shrinks nor jumps.
    """
    now, before, agreement = trend
    steadiness = paddle.minimum(now, before) / (paddle.maximum(now, before) + _TINY)
    return agreement.clip(min=0) * gain.clip(max=1) ** 3 * steadiness**2


def _balancing_change(
    bias: paddle.Tensor, position: Position, fair_share: paddle.Tensor
) -> paddle.Tensor:
    edges, bins = _edges(str(bias.place)), position.bin.flatten()
    low, high = (paddle.gather(edges, at).reshape(bias.shape) for at in (bins, bins + 1))
    change = low + position.fraction(fair_share) * (high - low)
    change = change * (1 - 1 / bias.shape[-1])  # the other experts move the opposite way
    # One wild batch must not throw the bias further than the next can bring it back.
    limit = 1 + bias.max(-1, keepdim=True) - bias.min(-1, keepdim=True)
    change = paddle.maximum(paddle.minimum(change, limit), -limit)

    # No bias helps an expert that scores -inf. The others are then all overloaded, and would
    # sink away from it for ever if their common change were kept.
    reachable = (position.bin < MARGIN_BINS - 1).astype("float64")
    common = _dot(change, reachable) / _dot(reachable, reachable).clip(min=1)
    return (change - common) * reachable


def _dot(left: paddle.Tensor, right: paddle.Tensor) -> paddle.Tensor:
    return (left * right).sum(-1, keepdim=True)


def _length(vectors: paddle.Tensor) -> paddle.Tensor:
    return _dot(vectors, vectors).sqrt()


@functools.cache
def _edges(place: str) -> paddle.Tensor:
    """The bins' 257 edges. They are kept for each device, since an upload waits for it."""
    keys = np.arange(_SIDE + 1, dtype=np.int32) + _FIRST_KEY
    upper = (keys[1:] << 21).view(np.float32).astype(np.float64)
    return paddle.to_tensor(np.concatenate([-upper[::-1], [0.0], upper]))
