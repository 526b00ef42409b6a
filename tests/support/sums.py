"""Checks all_reduce_around on real ranks."""

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb.stragglers.remedies import all_reduce_around


def terms(rank, shape):
    """So large that a sum through float64 would show."""
    return np.random.default_rng(rank).integers(-(1 << 59), 1 << 59, shape)


def assert_exact(shape, *, late_rank, group=None):
    ranks = group.ranks if group else range(dist.get_world_size())
    tensor = paddle.to_tensor(terms(dist.get_rank(), shape))
    all_reduce_around(tensor, late_rank=late_rank, group=group)
    np.testing.assert_array_equal(tensor.numpy(), sum(terms(rank, shape) for rank in ranks))
