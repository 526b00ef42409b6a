"""Rebuilding whole sequences from the shares of the context-parallel ranks."""

from collections.abc import Sequence

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_qb._compat import as_function_of
from paddle_qb.kernels.tensor_checks import contiguous
from paddle_qb.parallel.fleet_defaults import cp_group
from paddle_qb.parallel.layouts import ChunkLayout, Chunks, starts
from paddle_qb.parallel.packing import PackingPlan, layout_of, row_counts, tokens_first
from paddle_qb.parallel.row_moves import (
    RowMove,
    from_carrier,
    moved_axis,
    needs_gradient,
    split,
    to_carrier,
)

# Collectives lack int16 and the 8-bit floats, so narrow types are sent as these.
_COLLECTIVE_DTYPES = {1: paddle.uint8, 2: paddle.float16}


def unpack(
    values: paddle.Tensor | Sequence[paddle.Tensor],
    plan: PackingPlan,
    *,
    group: Group | None = None,
    sum_gradients: bool = False,
    flat: bool = False,
    axis: int = 0,
) -> list[paddle.Tensor] | paddle.Tensor:
    """The inverse of `pack`: each sequence as `[length, ...]`, without padding.

    Args:
        values: a list of every rank's `[rows, ...]`, or only this rank's tensor. The other
            shares are then gathered over `group`, by default fleet's context-parallel group.
        sum_gradients: set this if the group's ranks compute different losses from the result. By
            default they compute the same loss, and each keeps the gradient of its own rows.
        flat: return one tensor that holds the sequences end to end.
        axis: the token axis, of `values` and of the result.
    """
    if not isinstance(plan, PackingPlan):
        raise ValueError(f"plan must be the `plan` of a pack, not {type(plan).__name__}")
    layout = layout_of(plan)
    is_own_share = isinstance(values, paddle.Tensor)
    shares = tokens_first([values] if is_own_share else values, axis, "values")
    rows = layout.total // plan.cp_size
    for size in row_counts(shares, "values"):
        if size != rows:
            raise ValueError(f"values have {size} rows, but the plan gives each rank {rows}")
    if is_own_share and plan.cp_size > 1:
        shares = [_all_gather(shares[0], _checked_group(group, plan), sum_gradients)]
    elif len(shares) != plan.cp_size:
        raise ValueError(f"values holds {len(shares)} ranks' shares, but cp_size={plan.cp_size}")
    tokens = _restoring_move(layout)(shares)
    if flat:
        return moved_axis(tokens, 0, axis)
    return [moved_axis(each, 0, axis) for each in split(tokens, layout.lengths.tolist())]


def _restoring_move(layout: ChunkLayout) -> RowMove:
    by_rank = [layout.chunks(rank) for rank in range(layout.cp_size)]
    chunks = Chunks(*map(np.concatenate, zip(*by_rank, strict=True)))
    order = np.lexsort([chunks.first, chunks.sequence])
    count = chunks.tokens(layout.lengths)[order]
    return RowMove(starts(chunks.rows)[order], count, np.zeros_like(count), layout.total)


def _checked_group(group: Group | None, plan: PackingPlan) -> Group:
    group = group or cp_group()
    if group is None:
        raise ValueError(
            f"cp_size={plan.cp_size}, but fleet has no context-parallel group: "
            "pass group=, or a list of every rank's values"
        )
    if (group.rank, group.nranks) != (plan.cp_rank, plan.cp_size):
        raise ValueError(
            f"the plan is for rank {plan.cp_rank} of {plan.cp_size}, "
            f"but this is rank {group.rank} of {group.nranks} in the group"
        )
    return group


def _all_gather(share: paddle.Tensor, group: Group, sum_gradients: bool) -> paddle.Tensor:
    rows, *trailing = share.shape
    if 0 in share.shape:
        return paddle.empty([group.nranks * rows, *trailing], share.dtype)
    shares: list[paddle.Tensor] = []
    dist.all_gather(shares, to_carrier(contiguous(share), _COLLECTIVE_DTYPES), group=group)
    gathered = from_carrier(paddle.concat(shares), share.dtype)

    def own_rows_of(gradient: paddle.Tensor) -> paddle.Tensor:
        if not gradient.is_leaf:
            raise ValueError("gathering has no second derivative, which create_graph=True needs")
        if sum_gradients:
            dist.all_reduce(gradient, group=group)
        return split(gradient.detach(), [rows] * group.nranks)[group.rank]

    return as_function_of(share, gathered, own_rows_of) if needs_gradient(share) else gathered
