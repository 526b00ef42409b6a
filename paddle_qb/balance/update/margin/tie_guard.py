"""The part of `margin` that handles scores that tie, or nearly tie.

All such tokens go to the highest bias together, so the histograms do not show what a step will do.
"""

from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_qb.balance.update.exact import choose, most, number, total
from paddle_qb.balance.update.margin.core import CHOSEN_BY_A_TIE, Needs, Step, halved
from paddle_qb.balance.update.rule import Evidence, State

_SMALL_CHANGE = 0.25  # as a share of the typical change
# The highest gain while rounded scores tie. A full step lands on another expert's bias: a new tie.
_ROUNDED_GAIN = 0.25
_SETTLING_STEPS = 50  # Ties are reported only after this many.
_BY_CHANCE = 8  # So few tokens are no sign of a tie.


class Ties(NamedTuple):
    overload: Tensor  # [layers, experts]: whether ties gave an expert its excess tokens
    # [layers, 1]: whether ties overload more than k experts, as 16-bit scores do. A bias can part
    # those. One tie that many tokens share, such as that of ReLU's zeros, overloads at most k.
    are_rounded: Tensor
    overload_highest_bias: Tensor  # [layers, 1]


def find(bias: Tensor, needs: Needs, evidence: Evidence) -> Ties:
    overload = evidence.position.bin == CHOSEN_BY_A_TIE
    are_rounded = total(overload.astype("float64")) > evidence.routing.top_k
    # In a peaked softmax the lower scores nearly tie, and the expert with the highest bias is the
    # busiest although it needs only a small change. On smooth scores it needs one of the largest.
    lead = most(bias) - total(bias) / number(bias.shape[-1])
    is_small = -needs.change < paddle.minimum(_SMALL_CHANGE * needs.typical, lead)
    is_cause = (bias >= most(bias)) & (is_small | (overload & ~are_rounded))
    return Ties(overload, are_rounded, (most(needs.error) > 0) & needs.of_busiest(is_cause))


def parted(needs: Needs, ties: Ties, evidence: Evidence) -> Tensor:
    """Each expert's change. Too small a one would round away, so a tie's has the typical size."""
    parting = (evidence.position.fraction(evidence.fair_share) - 1) * needs.typical
    return choose(ties.are_rounded & ties.overload, parting, needs.change)


def most_gain(ties: Ties) -> Tensor:
    return choose(ties.are_rounded, _ROUNDED_GAIN, 1)


def retreat(state: State, needs: Needs) -> Step:
    """Raise the others towards the highest bias: lowering it would only pass its tokens on.

    None moves by more than the typical change, so an expert keeps a large bias that it needs.
    """
    share = paddle.minimum(most(needs.error), number(1)) / 2
    rise = paddle.minimum((most(state.bias) - state.bias) * share, needs.typical)
    return Step(state.bias + rise, halved(state.gain), number(0))


def prevent_balance(needs: Needs, gain: Tensor, evidence: Evidence) -> Tensor:
    """Whether ties keep a layer unbalanced, which the user should hear of."""
    worst = most(needs.error)
    excess = paddle.minimum(worst, number(1)) * evidence.fair_share
    # A bin with more tokens than must move holds tokens that nearly tie.
    in_one_bin = needs.of_busiest(evidence.position.inside.astype("float64") > excess + _BY_CHANCE)
    # Ties also show on probation, where a gain above -1 means that a candidate has done harm.
    does_harm = (gain < 0) & (gain > -1) & (excess[:, :1] > _BY_CHANCE)
    # MaxVio cannot pass E / k - 1, so with few experts less than 1 is unbalanced.
    highest = evidence.routing.num_experts / evidence.routing.top_k - 1
    is_unbalanced = worst > number(min(1, highest / 4))
    is_settled = (gain <= 1) & (evidence.steps >= number(_SETTLING_STEPS, "int64"))
    return (in_one_bin | does_harm) & is_unbalanced & is_settled
