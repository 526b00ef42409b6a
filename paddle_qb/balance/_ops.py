"""Paddle operations in the form that never waits for the device."""

import math

import paddle


def take(values: paddle.Tensor, indices: paddle.Tensor) -> paddle.Tensor:
    """`take_along_axis` on the last axis, whose own check of the indices is a host sync."""
    rows = math.prod(indices.shape[:-1])
    starts = paddle.arange(rows, dtype="int64").reshape([*indices.shape[:-1], 1])
    places = starts * paddle.full([], values.shape[-1], "int64") + indices
    return paddle.gather(values.flatten(), places.flatten()).reshape(indices.shape)


def flags(values: list[bool]) -> paddle.Tensor:
    """int64 `[len(values), 1]`, made on the device, since an upload waits for it."""
    no, yes = paddle.zeros([1], "int64"), paddle.ones([1], "int64")
    return paddle.stack([yes if value else no for value in values])
