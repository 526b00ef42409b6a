"""The bias at which a host that masks excluded groups with 0, not -inf, chooses as we do.

There an excluded expert beats any allowed one whose biased score is negative. Adding a constant to
the bias changes none of our choices, but a large bias loses more when it is rounded to bfloat16.
"""

import paddle
import paddle.nn.functional as F

from paddle_qb.balance.update.exact import choose, take
from paddle_qb.kernels.routing import Routing

# Keeps a score that has underflowed to zero from tying with the mask.
_CLEARANCE = 2.0**-16
# That much would round tiny scores into ties, so a bias that `margin` has dropped gets this.
_CLEARANCE_OF_NO_BIAS = 2.0**-99


def excludes_groups(routing: Routing) -> bool:
    return routing.top_groups < routing.num_groups


def lowest_needed(biases: paddle.Tensor, routing: Routing) -> paddle.Tensor:
    """`[layers, experts]` -> `[layers, 1]`: the k-th best bias of the worst choice of groups.

    Scores are not negative, so the host chooses rightly for every token if this is above zero.
    """
    best_first = biases.argsort(-1, descending=True)
    group_size = paddle.full([], routing.group_size, "int64")
    in_group = F.one_hot(paddle.floor_divide(best_first, group_size), routing.num_groups)
    # Of the n best experts, how many the poorest `top_groups` groups hold together, for each n.
    held = in_group.cumsum(1).sort(-1)[..., : routing.top_groups].sum(-1)
    enough_at = (held < routing.top_k).astype("int64").sum(-1, keepdim=True)
    return take(biases, take(best_first, enough_at))


def lift(biases: paddle.Tensor, routing: Routing) -> paddle.Tensor:
    """Raise each row of `[layers, experts]` just enough for any choice of groups, if at all."""
    has_bias = biases.abs().max(-1, keepdim=True) > 0
    clearance = choose(has_bias, _CLEARANCE, _CLEARANCE_OF_NO_BIAS).astype(biases.dtype)
    return biases + (clearance - lowest_needed(biases, routing)).clip(min=0)
