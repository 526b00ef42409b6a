"""float64 operations that round alike on every device, and so as the kernels do."""

import paddle


def number(value: float, dtype: str = "float64") -> paddle.Tensor:
    """Paddle would take a Python number through float32, or divide by its reciprocal."""
    return paddle.full([], value, dtype)


def total(values: paddle.Tensor) -> paddle.Tensor:
    """The sum over the last axis, kept, in a fixed order: halves are added until one is left."""
    *leading, size = values.shape
    width = 1 << (size - 1).bit_length()
    if width > size:
        values = paddle.concat([values, paddle.zeros([*leading, width - size], values.dtype)], -1)
    while values.shape[-1] > 1:
        values = paddle.add(*values.split(2, -1))
    return values


def most(values: paddle.Tensor) -> paddle.Tensor:
    return values.max(-1, keepdim=True)


def centred(values: paddle.Tensor) -> paddle.Tensor:
    return values - total(values) / number(values.shape[-1])


def clip(values: paddle.Tensor, least: float, most: float) -> paddle.Tensor:
    return paddle.minimum(paddle.maximum(values, number(least)), number(most))


def choose(
    condition: paddle.Tensor, if_so: paddle.Tensor | float, if_not: paddle.Tensor | float
) -> paddle.Tensor:
    """`where`, with numbers and broadcasting."""
    yes, no = (
        each if isinstance(each, paddle.Tensor) else number(each) for each in (if_so, if_not)
    )
    shape = paddle.broadcast_shape(condition.shape, paddle.broadcast_shape(yes.shape, no.shape))
    return paddle.where(condition.expand(shape), yes.expand(shape), no.expand(shape))


def take(values: paddle.Tensor, indices: paddle.Tensor) -> paddle.Tensor:
    """`take_along_axis` on the last axis, whose check of the indices is a sync in Paddle 3.0."""
    rows = values.reshape([-1, values.shape[-1]])
    return paddle.index_sample(rows, indices.reshape([len(rows), -1])).reshape(indices.shape)
