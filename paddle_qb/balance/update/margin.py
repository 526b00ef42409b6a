"""The default rule: move each bias by as much as would balance that expert by itself.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its bins are logarithmic, so they are finest where the answer is.
"""

import functools

import numpy as np
import paddle

from paddle_qb.balance.update.exact import centred, choose, clip, number, total
from paddle_qb.balance.update.rule import Evidence, Proposal, State
from paddle_qb.kernels.routing import MARGIN_BINS, MARGIN_FIRST_KEY, MARGIN_KEY_SHIFT

_SIDE = MARGIN_BINS // 2

_MIN_GAIN = 0.1
_GAIN_RATE = 0.7
_JUMP = 3.0  # an error this many times the last one is no noise
# Acts as 1, and leaves the next step whole too, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0
_DRIFT_MEMORY = 0.85  # a little shorter than that of the optimizer's momentum, which makes drift
_TINY = 1e-30


def target(fair_share: paddle.Tensor) -> paddle.Tensor:
    return fair_share


def propose(state: State, evidence: Evidence) -> Proposal:
    bias, gain, last_error, drift = state
    position, load, fair_share = evidence.position, evidence.load, evidence.fair_share
    n = number
    limit = 1 + bias.max(-1, keepdim=True) - bias.min(-1, keepdim=True)
    edges, bins = _edges(str(bias.place)), position.bin.flatten()
    low, high = (paddle.gather(edges, at).reshape(bias.shape) for at in (bins, bins + 1))
    change = (low + position.fraction(fair_share) * (high - low)) * n(1 - 1 / bias.shape[-1])
    change = paddle.minimum(paddle.maximum(change, -limit), limit)
    reachable = (position.bin < MARGIN_BINS - 1).astype("float64")
    change = (change - total(change * reachable) / total(reachable).clip(min=1)) * reachable
    error = load / fair_share - 1
    now, before = total(error * error).sqrt(), total(last_error * last_error).sqrt()
    agreement = -total(change * last_error) / (total(change * change).sqrt() * before + n(_TINY))
    rate = n(0.7) * agreement
    gain = clip(gain * ((2 + rate) / (2 - rate)), 0.1, 1)
    gain = choose(before > 0, choose(now > 3 * before, 2, gain), 1)
    whole = clip(gain, 0, 1)
    steady = paddle.minimum(now, before) / (paddle.maximum(now, before) + n(_TINY))
    lag = agreement.clip(min=0) * whole * whole * whole * steady * steady
    drift = n(0.85) * drift + lag * change
    bias = centred(bias + whole * change + drift)
    return Proposal(State(bias, gain, error, drift), change, paddle.zeros_like(gain))


@functools.cache
def _edges(place: str) -> paddle.Tensor:
    """The bins' 257 edges. They are kept for each device, since an upload waits for it."""
    keys = np.arange(_SIDE + 1, dtype=np.int32) + MARGIN_FIRST_KEY
    upper = (keys[1:] << MARGIN_KEY_SHIFT).view(np.float32).astype(np.float64)
    return paddle.to_tensor(np.concatenate([-upper[::-1], [0.0], upper]))
