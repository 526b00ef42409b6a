"""The default rule: move each bias by as much as would balance that expert by itself.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its bins are logarithmic, so they are finest where the answer is.
"""

import functools
from typing import NamedTuple

import numpy as np
import paddle

from paddle_qb.balance.quantile import Position
from paddle_qb.kernels.routing import MARGIN_BINS

_SIDE = MARGIN_BINS // 2  # 32 octaves of 4 bins
_FIRST_KEY = (127 - 20) << 2  # exponent and two mantissa bits of 2^-20; finer bins stall on ties

_MIN_GAIN = 0.1
_GAIN_RATE = 0.7
_JUMP = 3.0  # an error this many times the last one is no noise
# Acts as 1, and leaves the next step whole too, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0


class State(NamedTuple):
    """What is saved of each layer."""

    bias: paddle.Tensor  # [layers, experts]
    gain: paddle.Tensor  # [layers, 1]
    last_error: paddle.Tensor  # [layers, experts]: load / fair share - 1


def new_state(state: State, position: Position, coarse_counts: paddle.Tensor, top_k: int) -> State:
    """One update, from the global `coarse_counts [layers, experts, coarse bins]`."""
    bias, gain, last_error = (tensor.astype("float64") for tensor in state)
    layers, experts = bias.shape
    load, rest = (
        coarse_counts.reshape([layers, experts, 2, -1]).sum(-1).astype("float64").unbind(-1)
    )
    fair_share = (load + rest).clip(min=1) * top_k / experts
    error = load / fair_share - 1

    gain = _adapt(gain, error, last_error)
    bias = bias + gain.clip(max=1) * _balancing_change(bias, position, fair_share)
    bias = bias - bias.mean(-1, keepdim=True)
    return State(*(tensor.astype("float32") for tensor in (bias, gain, error)))


def _adapt(gain: paddle.Tensor, error: paddle.Tensor, last_error: paddle.Tensor) -> paddle.Tensor:
    """The gain rises while successive errors agree, and falls when they are noise."""
    now, before = (_dot(each, each).sqrt() for each in (error, last_error))
    agreement = _dot(error, last_error) / (now * before + 1e-30)
    gain = (gain * (_GAIN_RATE * agreement).exp()).clip(_MIN_GAIN, 1)
    gain = paddle.where(now > _JUMP * before, paddle.full_like(gain, _GAIN_AFTER_JUMP), gain)
    is_first = before == 0
    return paddle.where(is_first, paddle.ones_like(gain), gain)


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


@functools.cache
def _edges(place: str) -> paddle.Tensor:
    """The bins' 257 edges. They are kept for each device, since an upload waits for it."""
    keys = np.arange(_SIDE + 1, dtype=np.int32) + _FIRST_KEY
    upper = (keys[1:] << 21).view(np.float32).astype(np.float64)
    return paddle.to_tensor(np.concatenate([-upper[::-1], [0.0], upper]))
