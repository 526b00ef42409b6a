"""Shifts the bias so that a framework that masks excluded groups with 0 chooses as we do.

We mask with -inf. With a mask of 0, an excluded expert beats any allowed expert whose biased score
is negative. Adding a constant to the bias changes none of our choices, but a large bias loses more
precision when it is rounded to bfloat16.
"""

import bisect

import numpy as np

from paddle_qb.kernels.routing import Routing

# Keeps a score that has underflowed to zero from tying with the mask.
_CLEARANCE = np.float32(2.0**-16)
# `_CLEARANCE` would round tiny scores into ties, so a bias that `margin` has dropped gets this.
_CLEARANCE_OF_NO_BIAS = np.float32(2.0**-99)


def excludes_groups(routing: Routing) -> bool:
    return routing.top_groups < routing.num_groups


def lowest_needed(bias: np.ndarray, routing: Routing) -> np.float32:
    """The k-th best value of `bias [experts]` in the worst choice of groups.

    Scores are not negative, so if this is above zero, the framework routes every token correctly.
    """

    def poorest_groups_hold(least: np.float32) -> int:
        held = (bias >= least).reshape(routing.num_groups, -1).sum(1)
        return np.sort(held)[: routing.top_groups].sum()

    best_first = -np.sort(-bias)
    enough_at = bisect.bisect_left(best_first, routing.top_k, key=poorest_groups_hold)
    return best_first[min(enough_at, len(bias) - 1)]  # With NaN, there may never be enough.


def lift(bias: np.ndarray, routing: Routing) -> np.ndarray:
    """Raise a float32 bias just enough for any choice of groups, if at all."""
    clearance = _CLEARANCE if bias.any() else _CLEARANCE_OF_NO_BIAS
    return bias + max(clearance - lowest_needed(bias, routing), np.float32(0))
