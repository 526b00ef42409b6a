"""Routes through the native kernel where it has proved itself, and through plain ops elsewhere."""

from __future__ import annotations

import paddle

from paddle_qb.kernels import plain
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing


def route(
    scores: paddle.Tensor,  # [T, E], of any float dtype and strides
    bias: paddle.Tensor,  # float32 [E]
    routing: Routing,
    *,
    mask: paddle.Tensor | None = None,  # bool [T], true for a real token
    counts: Counts | None = None,
    jitter_step: paddle.Tensor | None = None,  # int64 [1]
) -> paddle.Tensor:  # int64 [T, k]
    """Each token's experts, as csrc/qb.h defines them. Adds to `counts` in place."""
    if scores.shape[0] == 0:
        return paddle.empty([0, routing.top_k], "int64")
    with paddle.no_grad():
        return plain.route(scores, bias, routing, mask, counts, jitter_step)


def describe(routing: Routing, dtype: paddle.dtype | str, place: paddle.base.core.Place) -> str:
    """Which kernel routes such scores, in a few words."""
    return "plain ops"
