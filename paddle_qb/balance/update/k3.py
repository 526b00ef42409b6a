"""The published rule of Kimi K3, as PaddleFleet computes it.

An expert's histogram holds, for each token, the bias at which it would reach that token's cutoff.
The new bias is the one that wins it a fair share of them.
"""

import paddle

from paddle_qb.balance.update.exact import centred, choose, number, total
from paddle_qb.balance.update.rule import Evidence, Proposal, State

# How far an expert beyond the histogram's end may lead all the others.
_MAX_LEAD = 4.0


def target(fair_share: paddle.Tensor) -> paddle.Tensor:
    return paddle.maximum(fair_share, number(1, "int64"))


def propose(state: State, evidence: Evidence) -> Proposal:
    position, bins = evidence.position, evidence.routing.num_bins
    low, high = evidence.bin_range.split(2, axis=-1)
    place = position.bin.astype("float64") + position.fraction(evidence.target)
    bias = _hold_back(low + place * (high - low) / number(bins), position.bin == bins - 1)
    # PaddleFleet rounds to float32 before it takes the mean away.
    bias = _rounded(bias)
    bias = _rounded(bias - _rounded(total(bias) / number(bias.shape[-1])))
    zeros, one = paddle.zeros_like(bias), paddle.ones_like(state.gain)
    return Proposal(State(bias, one, zeros, zeros), centred(bias - state.bias), one - one)


def _hold_back(bias: paddle.Tensor, out_of_range: paddle.Tensor) -> paddle.Tensor:
    """Under the rule alone an expert that scores -inf climbs by one each step, for ever."""
    leader = choose(out_of_range, bias.min(-1, keepdim=True), bias).max(-1, keepdim=True)
    return paddle.minimum(bias, leader + _MAX_LEAD)


def _rounded(values: paddle.Tensor) -> paddle.Tensor:
    return values.astype("float32").astype("float64")
