"""Rearranging the rows of tensors, with gradients.

No row is used twice, so the gradient is the opposite move: it adds nothing up, is deterministic,
and needs no kernel that some dtypes lack.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import paddle

from paddle_qb.parallel.layouts import ranges, starts

Place: TypeAlias = paddle.base.core.Place

# Paddle cannot gather all narrow floats, so their bits go as integers. Only views of the same width
# are safe: 3.0 crashes on a wider one, and 3.3 misplaces the start of a slice.
_CARRIERS = {1: paddle.uint8, 2: paddle.int16}


class RowMove:
    """Its result is, for each i, `count[i]` rows from `start[i]` on and `padding[i]` padded rows.

    The source is `source_rows` long: one tensor, or several as if they were joined.
    """

    def __init__(
        self, start: np.ndarray, count: np.ndarray, padding: np.ndarray, source_rows: int
    ) -> None:
        self._start, self._count, self._padding = start, count, padding
        self._source_rows = source_rows
        self._target = starts(count + padding)
        self._rows = int(count.sum() + padding.sum())
        self._uploads: dict[str, tuple[paddle.Tensor, paddle.Tensor]] = {}

    def __call__(self, pieces: Sequence[paddle.Tensor], pad_value: float = 0) -> paddle.Tensor:
        if paddle.is_grad_enabled() and not all(piece.stop_gradient for piece in pieces):
            return _MoveRows.apply(self, pad_value, *pieces)
        return self.without_gradient(pieces, pad_value)

    @cached_property
    def padded_rows(self) -> np.ndarray:
        return ranges(self._target + self._count, self._padding)

    @cached_property
    def inverse(self) -> RowMove:
        """Puts the rows back, and pads those that this move left behind."""
        used = np.flatnonzero(self._count)
        order = used[self._start[used].argsort()]
        # A first run of no rows carries the padding that precedes the first real one.
        start, count, target = (
            np.r_[0, each[order]] for each in (self._start, self._count, self._target)
        )
        gaps = np.r_[start[1:], self._source_rows] - start - count
        return RowMove(target, count, gaps, self._rows)

    def without_gradient(self, pieces: Sequence[paddle.Tensor], pad_value: float) -> paddle.Tensor:
        like = pieces[0]
        shape = [self._rows, *like.shape[1:]]
        if not self._count.any() or 0 in shape:
            return _full(shape, pad_value, like)
        pieces = [piece if piece.is_contiguous() else piece.contiguous() for piece in pieces]
        on_host = like.place.is_cpu_place()
        moved = self._copy(pieces, shape) if on_host and len(pieces) > 1 else self._gather(pieces)
        if on_host:
            self._pad_on_host(moved, pad_value)
        elif len(self.padded_rows):
            pad = _full([len(self.padded_rows), *shape[1:]], pad_value, like)
            paddle.index_put_(_bits(moved), (self._upload(like.place)[1],), _bits(pad))
        return moved

    def _gather(self, pieces: Sequence[paddle.Tensor]) -> paddle.Tensor:
        filled = [_bits(piece) for piece in pieces if piece.shape[0]]
        source = filled[0] if len(filled) == 1 else paddle.concat(filled)
        return viewed_as(pieces[0].dtype, paddle.gather(source, self._upload(source.place)[0]))

    def _upload(self, place: Place) -> tuple[paddle.Tensor, paddle.Tensor]:
        if str(place) not in self._uploads:
            index = ranges(self._start, self._count + self._padding)
            index[self.padded_rows] = 0
            self._uploads[str(place)] = upload(index, place), upload(self.padded_rows, place)
        return self._uploads[str(place)]

    def _copy(self, pieces: Sequence[paddle.Tensor], shape: list[int]) -> paddle.Tensor:
        """In host memory, joining all ranks' rows would cost far more than copying this rank's."""
        sizes = [piece.shape[0] for piece in pieces]
        filled = [piece for piece, size in zip(pieces, sizes, strict=True) if size]
        stops = np.cumsum([0, *filter(None, sizes)])
        used = self._count > 0
        start, count = self._start[used], self._count[used]
        piece = stops.searchsorted(start, side="right") - 1
        assert (start >= 0).all() and (start + count <= stops[piece + 1]).all()

        # `paddle.empty` would make it on the current device.
        moved = paddle._C_ops.empty(shape, filled[0].dtype, paddle.CPUPlace())
        addresses = np.array([each.data_ptr() for each in filled])
        sources = addresses[piece] + (start - stops[piece]) * _row_bytes(moved)
        _write_rows(moved, self._target[used], count, sources)
        return moved

    def _pad_on_host(self, moved: paddle.Tensor, pad_value: float) -> None:
        """There, `index_put_` would take longer than the gather."""
        if (padded := self._padding > 0).any():
            pad = _full([int(self._padding.max()), *moved.shape[1:]], pad_value, moved)
            first = (self._target + self._count)[padded]
            _write_rows(moved, first, self._padding[padded], np.full_like(first, pad.data_ptr()))


class _MoveRows(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, move: RowMove, pad_value: float, *pieces: paddle.Tensor) -> paddle.Tensor:
        ctx.move, ctx.sizes = move, [len(piece) for piece in pieces]
        ctx.is_constant = [piece.stop_gradient for piece in pieces]
        return move.without_gradient(pieces, pad_value)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        parts = split(ctx.move.inverse.without_gradient([gradient], 0), ctx.sizes)
        pairs = zip(parts, ctx.is_constant, strict=True)
        return tuple(None if is_constant else part for part, is_constant in pairs)


def split(rows: paddle.Tensor, sizes: list[int]) -> list[paddle.Tensor]:
    """`paddle.split`, for every dtype and for empty parts."""
    if not rows.stop_gradient:
        return list(_Split.apply(rows, sizes))
    stops = np.cumsum(sizes).tolist()
    return [
        rows[stop - size : stop] if size and rows.size else _full([size, *rows.shape[1:]], 0, rows)
        for size, stop in zip(sizes, stops, strict=True)
    ]


class _Split(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, rows: paddle.Tensor, sizes: list[int]) -> tuple[paddle.Tensor, ...]:
        count = np.array(sizes)
        ctx.join = RowMove(starts(count), count, 0 * count, len(rows))
        return tuple(split(rows.detach(), sizes))

    @staticmethod
    def backward(ctx: Any, *gradients: paddle.Tensor) -> paddle.Tensor:
        return ctx.join.without_gradient(gradients, 0)


def viewed_as(dtype: paddle.dtype, tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def upload(array: np.ndarray, place: Place) -> paddle.Tensor:
    return paddle.to_tensor(array, place=place)


def on(place: Place, tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


def _bits(rows: paddle.Tensor) -> paddle.Tensor:
    return viewed_as(_CARRIERS.get(rows.element_size(), rows.dtype), rows.detach())


def _row_bytes(rows: paddle.Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.element_size()


def _full(shape: list[int], value: float, like: paddle.Tensor) -> paddle.Tensor:
    return on(like.place, paddle.full(shape, value, like.dtype))


def _write_rows(
    rows: paddle.Tensor, first: np.ndarray, count: np.ndarray, sources: np.ndarray
) -> None:
    """Copy `count[i]` rows from the address `sources[i]` to row `first[i]` on."""
    width = _row_bytes(rows)
    targets, sizes = rows.data_ptr() + first * width, count * width
    for run in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*run)
