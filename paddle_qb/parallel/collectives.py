"""Sums across the ranks that see different tokens."""

import math
from collections.abc import Sequence

import paddle
import paddle.distributed as dist

from paddle_qb.parallel.groups import TokenGroup


def sum_over(tensor: paddle.Tensor, groups: Sequence[TokenGroup]) -> None:
    """Sum a contiguous tensor in place, with one all-reduce for each group."""
    for each in groups:
        dist.all_reduce(tensor, group=each.group)


def sum_together(
    tensors: Sequence[paddle.Tensor], groups: Sequence[TokenGroup]
) -> list[paddle.Tensor]:
    """The sums of several int64 tensors, which travel as one message."""
    # float32 is inexact above 2^24, and int32 overflows.
    assert all(tensor.dtype == paddle.int64 for tensor in tensors)
    if not groups:
        return list(tensors)
    message = paddle.concat([tensor.flatten() for tensor in tensors])
    sum_over(message, groups)
    parts = message.split([math.prod(tensor.shape) for tensor in tensors])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
