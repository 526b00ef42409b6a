"""The default rule: move each bias by as much as would balance that expert by itself.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its bins are logarithmic, so they are finest where the answer is.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_qb.balance.update.exact import centred, choose, clip, number, total
from paddle_qb.balance.update.rule import Evidence, Proposal, State
from paddle_qb.kernels.routing import MARGIN_BINS, MARGIN_FIRST_KEY, MARGIN_KEY_SHIFT
from paddle_qb.kernels.update_abi import Status

_SIDE = MARGIN_BINS // 2
_CHOSEN_BY_A_TIE = _SIDE - 1

_GAIN_RATE = 0.35
_NOISE_GAIN = 1 / 32  # as low as noise takes the gain
_TIED_GAIN = 2.0**-10  # only ties take it below this
_LEAST_GAIN = 2.0**-30
_JUMP = 3.0  # an error this many times the recent ones is no noise
# Acts as 1, and leaves the next step whole too, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0
_ERROR_MEMORY = 0.9
_DRIFT_MEMORY = 0.85  # a little shorter than that of the optimizer's momentum, which makes drift
_NEAR_TIE = 2.0**-14  # relative to the bias's spread plus the largest change
_SETTLING_STEPS = 50
_TINY = 1e-30


class _Trend(NamedTuple):
    """How this step compares with the recent ones. Each is `[layers, 1]`."""

    length: Tensor  # of the error
    recent_length: Tensor
    agreement: Tensor  # the cosine between this change and one against the last error


def target(fair_share: Tensor) -> Tensor:
    return fair_share


def propose(state: State, evidence: Evidence) -> Proposal:
    """Each layer takes one of three steps: the usual one, a jump, or a retreat from ties."""
    error = evidence.load / evidence.fair_share - 1
    alone, change = _balancing_change(state.bias, evidence)
    trend = _trend(change, error, state.last_error, evidence.fair_share)
    bias, gain, drift = _usual_step(state, change, trend)

    jumps = (trend.length > _JUMP * trend.recent_length) & (state.gain >= _NOISE_GAIN)
    bias, gain = choose(jumps, state.bias + change, bias), choose(jumps, _GAIN_AFTER_JUMP, gain)

    overload = paddle.minimum(_most(error), number(1))
    blocked = _is_blocked(state.bias, alone, error, overload, evidence)
    bias = choose(blocked, state.bias * (1 - overload / 2), bias)
    gain = choose(blocked, clip(state.gain / 4, _LEAST_GAIN, 1 / 4), gain)
    drift = choose(blocked | jumps, 0, drift)

    new = State(centred(bias), gain, _remembered(error, state.last_error), drift)
    return Proposal(new, change, _status(error, gain, evidence))


def _balancing_change(bias: Tensor, evidence: Evidence) -> tuple[Tensor, Tensor]:
    """What each expert needs by itself, and that less what all need in common."""
    position = evidence.position
    edges, bins = _edges(str(bias.place)), position.bin.flatten()
    low, high = (paddle.gather(edges, at).reshape(bias.shape) for at in (bins, bins + 1))
    change = low + position.fraction(evidence.fair_share) * (high - low)
    change = change * number(1 - 1 / bias.shape[-1])  # the other experts move the opposite way
    # One wild batch must not throw the bias further than the next can bring it back.
    limit = 1 + _spread(bias)
    change = paddle.minimum(paddle.maximum(change, -limit), limit)

    # No bias helps an expert that scores -inf. The others are then all overloaded, and would
    # sink away from it for ever if their common change were kept.
    reachable = position.bin < MARGIN_BINS - 1
    change = choose(reachable, change, 0)
    common = total(change) / clip(total(reachable.astype("float64")), 1, math.inf)
    return change, choose(reachable, change - common, 0)


def _trend(change: Tensor, error: Tensor, last_error: Tensor, fair_share: Tensor) -> _Trend:
    # An error no longer than sampling noise alone would make it says little.
    noise = number(error.shape[-1]) / fair_share[:, :1]
    length, recent = ((_dot(each, each) + noise).sqrt() for each in (error, last_error))
    # It takes the change, since an error that no change can mend must not count as agreement.
    agreement = -_dot(change, last_error) / (_dot(change, change).sqrt() * recent + number(_TINY))
    return _Trend(length, recent, agreement)


def _usual_step(state: State, change: Tensor, trend: _Trend) -> tuple[Tensor, Tensor, Tensor]:
    """The new bias, gain and drift."""
    length, recent, agreement = trend
    # The gain rises while successive errors agree, and falls when they are noise. Chance agreement
    # is the larger the fewer experts there are. After ties, the gain creeps back.
    rise = number(_GAIN_RATE) * (agreement - number(1 / change.shape[-1]))
    floor = paddle.minimum(number(_NOISE_GAIN), 1.5 * state.gain)
    gain = paddle.minimum(paddle.maximum(state.gain * (1 + rise) / (1 - rise), floor), number(1))
    # An error that agrees with the last although the gain is whole, and that neither shrinks nor
    # grows, comes of a router that keeps moving one way.
    steadiness = paddle.minimum(length, recent) / paddle.maximum(length, recent)
    lag = clip(agreement, 0, math.inf) * (gain * gain * gain) * (steadiness * steadiness)
    drift = number(_DRIFT_MEMORY) * state.drift + lag * change
    return state.bias + gain * change + drift, gain, drift


def _is_blocked(
    bias: Tensor, alone: Tensor, error: Tensor, overload: Tensor, evidence: Evidence
) -> Tensor:
    """Whether the busiest expert has the highest bias, and can shed its tokens only as a block.

    Tokens whose lower scores tie all go to the highest bias, and lowering any other expert sends
    it more. Less bias is then the one thing that helps: with none it would have no more tokens.
    """
    near = _NEAR_TIE * (_spread(bias) + _most(alone.abs()))
    is_block = (-alone < near * overload) | (evidence.position.bin == _CHOSEN_BY_A_TIE)
    return (overload > 0) & _of_busiest(is_block & (_most(bias) - bias <= near), error)


def _remembered(error: Tensor, last_error: Tensor) -> Tensor:
    """At the recent peak's length, so that one calm step does not make the next a jump."""
    now, recent = (_dot(each, each).sqrt() for each in (error, last_error))
    return error * clip(number(_ERROR_MEMORY) * recent / (now + number(_TINY)), 1, math.inf)


def _status(error: Tensor, gain: Tensor, evidence: Evidence) -> Tensor:
    position, fair_share = evidence.position, evidence.fair_share
    in_one_bin = position.inside.astype("float64") > fair_share / 2 + 8
    is_lump = _of_busiest(in_one_bin, error) & (_most(error) > 1) & (gain <= 1)
    settled = evidence.steps >= number(_SETTLING_STEPS, "int64")
    status = choose((gain < _TIED_GAIN) | (settled & is_lump), Status.TIED, Status.FINE)
    status = choose(settled & (fair_share[:, :1] < 1), Status.FEW_TOKENS, status)
    return choose(_of_busiest(position.bin == 0, error), Status.OUT_OF_RANGE, status)


def _of_busiest(is_so: Tensor, error: Tensor) -> Tensor:
    return (is_so & (error >= _most(error))).any(-1, keepdim=True)


def _most(values: Tensor) -> Tensor:
    return values.max(-1, keepdim=True)


def _spread(bias: Tensor) -> Tensor:
    return _most(bias) - bias.min(-1, keepdim=True)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return total(left * right)


@functools.cache
def _edges(place: str) -> Tensor:
    """The bins' 257 edges. They are kept for each device, since an upload waits for it."""
    keys = np.arange(_SIDE + 1, dtype=np.int32) + MARGIN_FIRST_KEY
    upper = (keys[1:] << MARGIN_KEY_SHIFT).view(np.float32).astype(np.float64)
    return paddle.to_tensor(np.concatenate([-upper[::-1], [0.0], upper]))
