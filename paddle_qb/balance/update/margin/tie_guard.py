"""The part of `margin` that handles scores that tie, or nearly tie.

All such tokens go to the highest bias together, so the histograms do not show what a step will do.
"""

from typing import NamedTuple

import numpy as np

from paddle_qb.balance.update.margin.core import CHOSEN_BY_A_TIE, Needs, Step, halved
from paddle_qb.balance.update.rule import Evidence, State, mean

_SMALL_CHANGE = 0.25  # as a share of the typical change
# The highest gain while rounded scores tie. A full step would land on another expert's bias, and so
# cause a new tie.
_ROUNDED_GAIN = 0.25
_SETTLING_STEPS = 50  # Ties are reported only after this many.
_BY_CHANCE = 8  # This few tokens are not a sign of a tie.


class Ties(NamedTuple):
    overload: np.ndarray  # [experts]: whether ties gave an expert its excess tokens
    # Whether ties overload more than k experts, as 16-bit scores do. A bias can break those ties. A
    # single tie that many tokens share, such as ReLU's zeros, overloads at most k experts.
    are_rounded: bool
    overload_highest_bias: bool

    @property
    def most_gain(self) -> float:
        return _ROUNDED_GAIN if self.are_rounded else 1


def find(bias: np.ndarray, needs: Needs, evidence: Evidence) -> Ties:
    overload = evidence.position.bin == CHOSEN_BY_A_TIE
    are_rounded = overload.sum() > evidence.routing.top_k
    # In a peaked softmax the lower scores nearly tie, and the expert with the highest bias is the
    # busiest although it needs only a small change. On smooth scores it needs one of the largest.
    is_small = -needs.change < min(_SMALL_CHANGE * needs.typical, bias.max() - mean(bias))
    is_cause = (bias == bias.max()) & (is_small if are_rounded else is_small | overload)
    return Ties(overload, are_rounded, needs.error.max() > 0 and needs.of_busiest(is_cause))


def parted(needs: Needs, ties: Ties, evidence: Evidence) -> np.ndarray:
    """Each expert's change. Tied experts get a typical-sized one, as a small one rounds away."""
    if not ties.are_rounded:
        return needs.change
    parting = (evidence.position.fraction(evidence.fair_share) - 1) * needs.typical
    return np.where(ties.overload, parting, needs.change)


def retreat(state: State, needs: Needs) -> Step:
    """Raise the others towards the highest bias: lowering it would only pass its tokens on.

    No bias moves by more than the typical change, so an expert keeps a large bias that it needs.
    """
    share = min(needs.error.max(), 1) / 2
    rise = np.minimum((state.bias.max() - state.bias) * share, needs.typical)
    return Step.without_drift(state.bias + rise, halved(state.gain))


def prevent_balance(needs: Needs, gain: float, evidence: Evidence) -> bool:
    """Whether ties keep a layer unbalanced, so that the user needs a warning."""
    worst = needs.error.max()
    excess = min(worst, 1) * evidence.fair_share
    # A bin with more tokens than must move holds tokens that nearly tie.
    in_one_bin = needs.of_busiest(evidence.position.inside > excess + _BY_CHANCE)
    # Ties also show on probation, where a gain above -1 means that a candidate has done harm.
    does_harm = -1 < gain < 0 and excess[0] > _BY_CHANCE
    # MaxVio cannot exceed E / k - 1, so with few experts a value below 1 can be unbalanced.
    highest = evidence.routing.num_experts / evidence.routing.top_k - 1
    is_unbalanced = worst > min(1, highest / 4)
    is_settled = gain <= 1 and evidence.steps >= _SETTLING_STEPS
    return (in_one_bin or does_harm) and is_unbalanced and is_settled
