"""All-reduce over the ranks that see different tokens."""

import itertools
from collections.abc import Sequence

import paddle
import paddle.distributed as dist

from paddle_qb.parallel.groups import TokenGroup


def sum_over(tensor: paddle.Tensor, groups: Sequence[TokenGroup]) -> None:
    """Sum a contiguous tensor in place, with one all-reduce for each group."""
    for each in groups:
        dist.all_reduce(tensor, group=each.group)


def all_reduce_coalesced(
    tensors: Sequence[paddle.Tensor], groups: Sequence[TokenGroup]
) -> list[paddle.Tensor]:
    """Sum several int64 tensors, with one all-reduce for each group.

    The inputs may be overwritten.
    """
    # float32 is inexact above 2^24, and int32 overflows.
    assert all(tensor.dtype == paddle.int64 for tensor in tensors)
    if not groups or not tensors:
        return list(tensors)
    flat = [tensor.flatten() for tensor in tensors]
    message = paddle.concat(flat) if len(flat) > 1 else flat[0]
    sum_over(message, groups)
    ends = itertools.accumulate(each.shape[0] for each in flat)
    return [
        message[end - part.shape[0] : end].reshape(tensor.shape)  # views, where split would copy
        for tensor, part, end in zip(tensors, flat, ends, strict=True)
    ]
