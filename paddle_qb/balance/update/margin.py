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

from paddle_qb._compat import divide
from paddle_qb.balance.update.exact import centred, choose, clip, number, total
from paddle_qb.balance.update.rule import Evidence, Proposal, State
from paddle_qb.kernels.routing import MARGIN_BINS, MARGIN_FIRST_KEY, MARGIN_KEY_SHIFT
from paddle_qb.kernels.update_abi import Status

_SIDE = MARGIN_BINS // 2
_CHOSEN_BY_A_TIE, _PASSED_OVER_BY_A_TIE = _SIDE - 1, _SIDE

_GAIN_RATE = 0.25
_DISAGREEMENT_WEIGHT = 2.0
_NOISE_GAIN = 1 / 32  # as low as noise takes the gain
# The same with one group a token, while a step's typical change exceeds the whole bias. That change
# can be far too large: the histograms do not see that lowering an expert can lose its group the
# token. Other routers keep the higher floor, from which they follow a new skew twice as fast.
_SMALL_BIAS_GAIN = 2.0**-9
_TIED_GAIN = 2.0**-12  # only retreats take it below this
_LEAST_GAIN = 2.0**-20
_LEAST_RECOVERY = 1.25  # below its floor, each usual step multiplies the gain by at least this
# The highest gain while rounded scores tie. A full step lands on another expert's bias: a new tie.
_ROUNDED_GAIN = 0.25
_JUMP = 3.0  # an error this many times the recent ones is no noise
# Stored above 1 so that the next step's gain is 1 as well, which undoes an outlier batch.
_GAIN_AFTER_JUMP = 2.0
_ERROR_MEMORY = 0.9
_DRIFT_MEMORY = 0.85  # a little shorter than that of the optimizer's momentum, which makes drift
_SMALL_CHANGE = 0.25  # as a share of the typical change
_NEAR_TOP = 1 / 16  # of an expert's own change: a bias this near the highest acts as the highest
_SETTLING_STEPS = 50
_FEW_TOKENS = 8  # for each expert in a step
_TINY = 1e-30


class _Needs(NamedTuple):
    """What the histograms say of each expert by itself."""

    change: Tensor  # that would balance it, or 0 where they do not say
    typical: Tensor  # [layers, 1]: the changes' mean size
    is_limited: Tensor  # [layers, 1]: whether any change was cut to the limit
    by_a_tie: Tensor  # whether ties gave it its excess tokens
    # [layers, 1]: whether ties overload more than k experts, as 16-bit scores do. A bias can part
    # those. One tie that many tokens share, such as that of ReLU's zeros, overloads at most k.
    is_rounded: Tensor


class _Trend(NamedTuple):
    """How this step compares with the recent ones. Each is `[layers, 1]`."""

    length: Tensor  # of the error
    recent_length: Tensor
    agreement: Tensor  # the cosine between this change and one against the last error


def target(fair_share: Tensor) -> Tensor:
    return fair_share


def propose(state: State, evidence: Evidence) -> Proposal:
    """Each layer takes one of three steps: the usual one, a jump, or a retreat towards no bias."""
    error = divide(evidence.load, evidence.fair_share) - 1
    needs = _needs(state.bias, evidence)
    change = _balancing_change(needs, evidence)
    trend = _trend(change, error, state.last_error, evidence.fair_share)
    bias, gain, drift = _usual_step(state, change, trend, needs, evidence.routing.in_one_group)

    jumps = trend.length > _JUMP * trend.recent_length
    bias, gain = choose(jumps, state.bias + change, bias), choose(jumps, _GAIN_AFTER_JUMP, gain)

    retreats = _is_overloaded_by_its_bias(state.bias, needs, error)
    bias = choose(retreats, _retreat(state.bias, needs, error), bias)
    gain = choose(retreats, clip(state.gain / 2, _LEAST_GAIN, 1 / 2), gain)
    drift = choose(retreats | jumps, 0, drift)

    new = State(centred(bias), gain, _remembered(error, state.last_error), drift)
    return Proposal(new, change, _status(error, gain, evidence))


def _needs(bias: Tensor, evidence: Evidence) -> _Needs:
    position, experts = evidence.position, bias.shape[-1]
    edges, bins = _edges(str(bias.place)), position.bin.flatten()
    low, high = (paddle.gather(edges, at).reshape(bias.shape) for at in (bins, bins + 1))
    change = low + position.fraction(evidence.fair_share) * (high - low)
    change = change * number(1 - 1 / experts)  # the other experts move the opposite way
    # One wild batch must not throw the bias further than the next can bring it back.
    limit = 1 + _spread(bias)
    change = paddle.minimum(paddle.maximum(change, -limit), limit)

    by_a_tie = position.bin == _CHOSEN_BY_A_TIE
    is_tied = by_a_tie | (position.bin == _PASSED_OVER_BY_A_TIE)
    change = choose(_is_reachable(evidence) & ~is_tied, change, 0)
    is_rounded = total(by_a_tie.astype("float64")) > evidence.routing.top_k
    typical, is_limited = total(change.abs()) / number(experts), _most(change.abs()) >= limit
    return _Needs(change, typical, is_limited, by_a_tie, is_rounded)


def _is_reachable(evidence: Evidence) -> Tensor:
    """No bias helps an expert that scores -inf."""
    return evidence.position.bin < MARGIN_BINS - 1


def _balancing_change(needs: _Needs, evidence: Evidence) -> Tensor:
    """What each expert needs, less what all need in common."""
    # A tie has no width, and too small a change would round away, so it takes the others' size.
    parting = (evidence.position.fraction(evidence.fair_share) - 1) * needs.typical
    change = choose(needs.is_rounded & needs.by_a_tie, parting, needs.change)
    # Beside an unreachable expert the others are all overloaded, and would sink away from it for
    # ever if their common change were kept.
    reachable = _is_reachable(evidence)
    common = divide(total(change), clip(total(reachable.astype("float64")), 1, math.inf))
    return choose(reachable, change - common, 0)


def _trend(change: Tensor, error: Tensor, last_error: Tensor, fair_share: Tensor) -> _Trend:
    # An error no longer than sampling noise alone would make it says little.
    noise = number(error.shape[-1]) / fair_share[:, :1]
    length, recent = ((_dot(each, each) + noise).sqrt() for each in (error, last_error))
    # The change stands in for this step's error, so an error that no bias can mend never agrees.
    lengths = _dot(change, change).sqrt() * recent + number(_TINY)
    return _Trend(length, recent, divide(-_dot(change, last_error), lengths))


def _usual_step(
    state: State, change: Tensor, trend: _Trend, needs: _Needs, in_one_group: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The new bias, gain and drift."""
    length, recent, agreement = trend
    # The gain rises while successive errors agree, and falls when they are noise. Noise also agrees
    # by chance, more so with few experts or a few domains that move them together. It disagrees
    # just as often, so a penalty on disagreement cancels that.
    opposed = clip(agreement, -math.inf, 0)
    chance = number(1 / change.shape[-1]) + _DISAGREEMENT_WEIGHT * (opposed * opposed)
    rise = number(_GAIN_RATE) * (agreement - chance)
    floor = number(_NOISE_GAIN)
    if in_one_group:
        floor = choose(needs.typical > _spread(state.bias), _SMALL_BIAS_GAIN, floor)
    floor = paddle.minimum(floor, _LEAST_RECOVERY * state.gain)
    ceiling = choose(needs.is_rounded, _ROUNDED_GAIN, 1)
    gain = divide(state.gain * (1 + rise), 1 - rise)
    gain = paddle.minimum(paddle.maximum(gain, floor), ceiling)
    # If the same error comes back at full gain, the router keeps moving one way, and the drift
    # learns that. A step cut to the limit also leaves an error, so it adds no drift.
    steadiness = divide(paddle.minimum(length, recent), paddle.maximum(length, recent))
    lag = clip(agreement, 0, math.inf) * (gain * gain * gain) * (steadiness * steadiness)
    drift = number(_DRIFT_MEMORY) * state.drift + choose(needs.is_limited, 0, lag) * change
    return state.bias + gain * change + drift, gain, drift


def _is_overloaded_by_its_bias(bias: Tensor, needs: _Needs, error: Tensor) -> Tensor:
    """Whether the busiest expert has about the highest bias, and yet needs only a small change.

    Tokens whose lower scores are nearly equal, as in a peaked softmax, all go to the highest bias.
    Lowering that expert only hands them to the next, and the noise of each step sends it more.
    On smooth scores this is rare: there the busiest expert needs one of the largest changes.
    """
    lead = _most(bias) - total(bias) / number(bias.shape[-1])
    is_small = -needs.change < paddle.minimum(_SMALL_CHANGE * needs.typical, lead)
    is_near_top = bias - _NEAR_TOP * needs.change >= _most(bias)
    is_cause = is_near_top & (is_small | (needs.by_a_tie & ~needs.is_rounded))
    return (_most(error) > 0) & _of_busiest(is_cause, error)


def _retreat(bias: Tensor, needs: _Needs, error: Tensor) -> Tensor:
    """Closer to the highest bias. The limit keeps a large bias that an expert really needs."""
    share = paddle.minimum(_most(error), number(1)) / 2
    return bias + paddle.minimum((_most(bias) - bias) * share, needs.typical)


def _remembered(error: Tensor, last_error: Tensor) -> Tensor:
    """At the recent peak's length, so that one calm step does not make the next a jump."""
    now, recent = (_dot(each, each).sqrt() for each in (error, last_error))
    return error * clip(divide(number(_ERROR_MEMORY) * recent, now + number(_TINY)), 1, math.inf)


def _status(error: Tensor, gain: Tensor, evidence: Evidence) -> Tensor:
    position, fair_share = evidence.position, evidence.fair_share
    overload = paddle.minimum(_most(error), number(1)) * fair_share
    # A bin with more tokens than must move, beyond a few by chance, holds tokens that nearly tie.
    in_one_bin = position.inside.astype("float64") > overload + 8
    # MaxVio cannot pass E / k - 1, so with few experts less than 1 is unbalanced.
    highest = error.shape[-1] / evidence.routing.top_k - 1
    is_unbalanced = _most(error) > number(min(1, highest / 4))
    is_lump = _of_busiest(in_one_bin, error) & is_unbalanced & (gain <= 1)
    settled = evidence.steps >= number(_SETTLING_STEPS, "int64")
    status = choose((gain < _TIED_GAIN) | (settled & is_lump), Status.TIED, Status.FINE)
    status = choose(settled & (fair_share[:, :1] < _FEW_TOKENS), Status.FEW_TOKENS, status)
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
