"""Rearranging the rows of tensors, with gradients.

No row is used twice, so the gradient is simply the inverse move. That move sums nothing, is
deterministic, and needs only kernels that every dtype has.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import paddle

from paddle_qb import _compat
from paddle_qb.kernels.tensor_checks import contiguous
from paddle_qb.parallel import cpu_rows
from paddle_qb.parallel.layouts import ranges, starts

# Paddle cannot gather some 8-bit and 16-bit floats, so we view their bits as integers. Only views
# of the same width are safe: Paddle 3.0 crashes on a wider one, and 3.3 gets a slice's start wrong.
_CARRIERS = {1: paddle.uint8, 2: paddle.int16}


class RowMove:
    """For each i, take `count[i]` rows from `start[i]` on, then add `padding[i]` rows of padding.

    The source has `source_rows` rows. It is one tensor, or several that count as concatenated.
    """

    def __init__(
        self, start: np.ndarray, count: np.ndarray, padding: np.ndarray, source_rows: int
    ) -> None:
        self._start, self._count, self._padding = start, count, padding
        self._source_rows = source_rows
        self._target = starts(count + padding)
        self.rows = int(count.sum() + padding.sum())
        self._uploads: dict[str, tuple[paddle.Tensor, paddle.Tensor]] = {}

    def __call__(self, pieces: Sequence[paddle.Tensor], pad_value: float = 0) -> paddle.Tensor:
        if not any(map(needs_gradient, pieces)):
            return self.without_gradient(pieces, pad_value)
        source = _joined(pieces)
        moved = self.without_gradient([source.detach()], pad_value)
        return _compat.as_function_of(source, moved, lambda gradient: self.inverse([gradient]))

    @cached_property
    def padded_rows(self) -> np.ndarray:
        return ranges(self._target + self._count, self._padding)

    @cached_property
    def inverse(self) -> RowMove:
        """The move that puts the rows back. Rows that this move did not take become padding."""
        used = np.flatnonzero(self._count)
        order = used[self._start[used].argsort()]
        # An empty first run holds the padding that comes before the first real run.
        start, count, target = (
            np.r_[0, each[order]] for each in (self._start, self._count, self._target)
        )
        gaps = np.r_[start[1:], self._source_rows] - start - count
        return RowMove(target, count, gaps, self.rows)

    def without_gradient(self, pieces: Sequence[paddle.Tensor], pad_value: float) -> paddle.Tensor:
        like = pieces[0]
        shape = [self.rows, *like.shape[1:]]
        if not self._count.any() or 0 in shape:
            return _full(shape, pad_value, like)
        pieces = [contiguous(piece) for piece in pieces]
        if like.place.is_cpu_place() and like.is_dense():
            return self._on_cpu(pieces, shape, pad_value)
        return self._on_device(pieces, shape, pad_value)

    @cached_property
    def _source_of_rows(self) -> np.ndarray:
        index = ranges(self._start, self._count + self._padding)
        index[self.padded_rows] = 0
        return index

    def _on_device(
        self, pieces: Sequence[paddle.Tensor], shape: list[int], pad_value: float
    ) -> paddle.Tensor:
        like, place = pieces[0], pieces[0].place
        if str(place) not in self._uploads:
            self._uploads[str(place)] = (
                from_numpy(self._source_of_rows, place),
                from_numpy(self.padded_rows, place),
            )
        index, padded_rows = self._uploads[str(place)]
        filled = [to_carrier(piece, _CARRIERS) for piece in pieces if piece.shape[0]]
        moved = paddle.gather(filled[0] if len(filled) == 1 else paddle.concat(filled), index)
        if len(self.padded_rows):
            pad = _full([len(self.padded_rows), *shape[1:]], pad_value, like)
            paddle.index_put_(moved, (padded_rows,), to_carrier(pad, _CARRIERS))
        return from_carrier(moved, like.dtype)

    def _on_cpu(
        self, pieces: Sequence[paddle.Tensor], shape: list[int], pad_value: float
    ) -> paddle.Tensor:
        # `paddle.empty` and `paddle.full` would make these on the current device.
        dtype, cpu = pieces[0].dtype, paddle.CPUPlace()
        moved = _compat.empty(shape, dtype, cpu)
        rows = cpu_rows.view(moved)
        if len(pieces) == 1:
            # Under its default mode, `take` writes to a buffer first.
            cpu_rows.view(pieces[0]).take(self._source_of_rows, out=rows, mode="clip")
        else:
            cpu_rows.copy_runs(pieces, self._start, self._count, rows, self._target)
        if len(self.padded_rows):
            pad = _compat.full([1, *shape[1:]], pad_value, dtype, cpu)
            rows[self.padded_rows] = cpu_rows.view(pad)
        return moved


def needs_gradient(tensor: paddle.Tensor) -> bool:
    return not tensor.stop_gradient and paddle.is_grad_enabled()


def _joined(pieces: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Concatenate with gradients. Empty pieces are skipped, since older Paddle cannot join them."""
    filled = [piece for piece in pieces if piece.shape[0]] or [next(filter(needs_gradient, pieces))]
    first = filled[0]
    if len(filled) == 1:
        return first
    with _compat.amp_off():
        if first.dtype == paddle.bfloat16 and first.place.is_cpu_place():  # concat has no gradient
            return paddle.concat([piece.astype("float32") for piece in filled]).astype(first.dtype)
        return paddle.concat(filled)


def split(rows: paddle.Tensor, sizes: list[int]) -> list[paddle.Tensor]:
    """`paddle.split`, for every dtype and for empty parts."""
    stops, (_, *trailing) = np.cumsum(sizes).tolist(), rows.shape
    if needs_gradient(rows) and 0 not in rows.shape:
        # With slices, each part's gradient would be as large as all the rows.
        with _compat.amp_off():
            parts = iter(paddle.split(rows, [size for size in sizes if size]))
            return [next(parts) if size else rows[:0] for size in sizes]
    return [
        rows[stop - size : stop] if size and all(trailing) else _full([size, *trailing], 0, rows)
        for size, stop in zip(sizes, stops, strict=True)
    ]


def moved_axis(tensor: paddle.Tensor, source: int, target: int) -> paddle.Tensor:
    return tensor if source == target else paddle.moveaxis(tensor, source, target)


def to_carrier(tensor: paddle.Tensor, carriers: dict[int, paddle.dtype]) -> paddle.Tensor:
    """`tensor` in the dtype that `carriers` gives for its width in bytes, without its gradient."""
    tensor = tensor.detach()
    carrier = carriers.get(tensor.element_size(), tensor.dtype)
    if carrier == tensor.dtype:
        return tensor
    # Without the stride kernels there are no views, but float32 holds every narrow value.
    return tensor.view(carrier) if _has_views() else tensor.astype("float32")


def from_carrier(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    if tensor.dtype == dtype:
        return tensor
    return tensor.view(dtype) if _has_views() else tensor.astype(dtype)


def _has_views() -> bool:
    (is_on,) = paddle.get_flags("FLAGS_use_stride_kernel").values()
    return bool(is_on)


def from_numpy(array: np.ndarray, place: _compat.Place | None = None) -> paddle.Tensor:
    """Make a tensor.

    Unsigned integers are widened, since Paddle has only uint8, and reads uint16 as bfloat16.
    """
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
    return paddle.to_tensor(array.astype(dtype, copy=False), place=place)


def _full(shape: list[int], value: float, like: paddle.Tensor) -> paddle.Tensor:
    return _compat.to_device(paddle.full(shape, value, like.dtype), like.place)
