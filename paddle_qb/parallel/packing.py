"""This context-parallel rank's share of a packed (THD) batch."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np
import paddle

from paddle_qb._arguments import is_integer
from paddle_qb._compat import same_place
from paddle_qb.parallel.fleet_defaults import cp_size_and_rank
from paddle_qb.parallel.groups import model_parallel_size
from paddle_qb.parallel.layouts import ChunkLayout, ranges, starts
from paddle_qb.parallel.row_moves import RowMove, from_numpy, moved_axis

Array: TypeAlias = paddle.Tensor | np.ndarray
Sequences: TypeAlias = Sequence[Array] | Array
Lengths: TypeAlias = Sequence[int] | np.ndarray | paddle.Tensor

_AXIS_HINT = ". If the tokens lie on another axis, name it with axis="
# A tokenizer gives `[1, length]`. M-RoPE has 3 rows of position ids, or 4 with the text positions.
_ROWS_OF_IDS = (1, 3, 4)
# -1 in uint8 sets every bit, which is how replay marks a token without a route.
_PAD_RANGES = {paddle.bool: (0, 1), paddle.uint8: (-1, 255)} | {
    getattr(paddle, f"int{bits}"): (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for bits in (8, 16, 32, 64)
}


def pack(
    sequences: Sequences,
    *,
    cp_size: int | None = None,
    cp_rank: int | None = None,
    tp_size: int | None = None,
    layout: str = "zigzag",
    pad_value: float = 0,
    multiple: int = 1,
    shift: bool = False,
    lengths: Lengths | None = None,
    axis: int | None = None,
) -> Packed:
    """Return this rank's share of `sequences`.

    `sequences` is a list of `[length, ...]` tensors, or one tensor that is cut at `lengths`. The
    options are those of `PackingPlan` and `PackingPlan.pack`. The batch's other tensors can use the
    result's `plan`. By default the tokens are on axis 0. If the shapes suggest another axis, `axis`
    or `lengths` is required.
    """
    if lengths is None and isinstance(sequences, Array):
        raise ValueError("sequences is one tensor: pass a list of them, or lengths= as well")
    # With `lengths`, a wrong axis is detected later, because the sizes do not match.
    is_confirmed = axis is not None or lengths is not None
    axis = 0 if axis is None else axis
    pieces, rows = _pieces_and_rows(sequences, axis)
    if not is_confirmed:
        _refuse_if_tokens_may_be_elsewhere(pieces[0], rows)
    plan = PackingPlan(
        rows if lengths is None else lengths,
        cp_size=cp_size,
        cp_rank=cp_rank,
        tp_size=tp_size,
        layout=layout,
        multiple=multiple,
    )
    return plan._cut(pieces, plan._sequence_sizes(rows, allow_short=False), pad_value, shift, axis)


class PackingPlan:
    """How sequences of these lengths are padded and cut. One plan serves all tensors of a batch.

    How sequences of these lengths are padded and cut, for all tensors of a batch.
    """

    def __init__(
        self,
        lengths: Lengths,
        *,
        cp_size: int | None = None,
        cp_rank: int | None = None,
        tp_size: int | None = None,
        layout: str = "zigzag",
        multiple: int = 1,
    ) -> None:
        self.cp_size, self.cp_rank = cp_size_and_rank(cp_size, cp_rank)
        tp_size = model_parallel_size() if tp_size is None else tp_size
        self._layout = ChunkLayout(layout, _as_lengths(lengths), self.cp_size, tp_size, multiple)
        self._chunks = self._layout.chunks(self.cp_rank)
        self._moves: dict[tuple[bytes, bool], RowMove] = {}

    def pack(
        self,
        sequences: Sequences,
        *,
        pad_value: float = 0,
        shift: bool = False,
        allow_short: bool = False,
        axis: int = 0,
    ) -> Packed:
        """Cut a list of `[length, ...]` tensors or NumPy arrays, or one that holds them end to end.

        Args:
            shift: for labels. Each token gets the next token's row, and the last token of each
                sequence is masked.
            allow_short: a sequence may lack its last row, as the routes of a rollout do.
            axis: the token axis of `sequences` and of `values`. It is 1 for M-RoPE's `[3, length]`.
        """
        pieces, rows = _pieces_and_rows(sequences, axis)
        return self._cut(pieces, self._sequence_sizes(rows, allow_short), pad_value, shift, axis)

    def _cut(
        self,
        pieces: Sequence[paddle.Tensor],
        sizes: np.ndarray,
        pad_value: float,
        shift: bool,
        axis: int,
    ) -> Packed:
        move = self._move(sizes, bool(shift))
        values = move(pieces, _as_pad_value(pad_value, pieces[0].dtype))
        return Packed(moved_axis(values, 0, axis), self, move)

    def _sequence_sizes(self, given: np.ndarray, allow_short: bool) -> np.ndarray:
        lengths = self._layout.lengths
        shortest = (lengths - 1).clip(0) if allow_short else lengths
        if len(given) == len(lengths):
            if (misfits := (given < shortest) | (given > lengths)).any():
                n = misfits.argmax()
                raise ValueError(
                    f"sequence {n} has {given[n]} rows, but length {lengths[n]}{_AXIS_HINT}"
                )
            return given
        if len(given) > 1:
            raise ValueError(f"there are {len(given)} sequences, but {len(lengths)} lengths")
        if given[0] not in (lengths.sum(), shortest.sum()):
            raise ValueError(
                f"sequences has {given[0]} rows, but lengths sum to {lengths.sum()}{_AXIS_HINT}"
            )
        return lengths if given[0] == lengths.sum() else shortest

    def _move(self, sizes: np.ndarray, shift: bool) -> RowMove:
        key = sizes.tobytes(), shift
        if key not in self._moves:
            chunks = self._chunks
            start = starts(sizes)[chunks.sequence] + chunks.first + shift
            count = chunks.tokens(sizes - shift)
            self._moves[key] = RowMove(start, count, chunks.rows - count, int(sizes.sum()))
        return self._moves[key]

    def _position_ids(self) -> np.ndarray:
        positions = ranges(self._chunks.first, self._chunks.rows)
        positions[self._move(self._layout.lengths, False).padded_rows] = 0
        return positions


@dataclass(frozen=True, eq=False)
class Packed:
    """One rank's share. Every tensor but `values` is made on first use, on the same device."""

    values: paddle.Tensor  # [rows, ...] or as `axis` says, with as many rows on every rank
    plan: PackingPlan
    _move: RowMove = field(repr=False)

    @cached_property
    def mask(self) -> paddle.Tensor:
        """bool `[rows]`: true for a real token, false for padding."""
        mask = np.ones(self._move.rows, bool)
        mask[self._move.padded_rows] = False
        return from_numpy(mask, self.values.place)

    @cached_property
    def position_ids(self) -> paddle.Tensor:
        """int64 `[rows]`: each token's place in its sequence; 0 for padding."""
        return from_numpy(self.plan._position_ids(), self.values.place)

    @cached_property
    def cu_seqlens(self) -> paddle.Tensor:
        """int32 `[sequences + 1]`: the running sum of the lengths, over all ranks."""
        return self._running_sum(self.plan._layout.lengths)

    @cached_property
    def cu_seqlens_padded(self) -> paddle.Tensor:
        """As `cu_seqlens`, with the padding."""
        return self._running_sum(self.plan._layout.padded)

    def _running_sum(self, lengths: np.ndarray) -> paddle.Tensor:
        return from_numpy(np.append(0, lengths.cumsum()).astype("int32"), self.values.place)


def layout_of(plan: PackingPlan) -> ChunkLayout:
    return plan._layout


def _pieces_and_rows(sequences: Sequences, axis: int) -> tuple[list[paddle.Tensor], np.ndarray]:
    pieces = tokens_first(
        [sequences] if isinstance(sequences, Array) else sequences, axis, "sequences"
    )
    return pieces, row_counts(pieces, "sequences")


def _refuse_if_tokens_may_be_elsewhere(first: paddle.Tensor, rows: np.ndarray) -> None:
    """If all sequences have the same shape, no other check would detect a wrong axis."""
    count, *trailing = first.shape
    if count in _ROWS_OF_IDS and (rows == count).all() and trailing:
        raise ValueError(
            f"sequences of shape {list(first.shape)} may have length {count}, or hold their tokens "
            "on another axis, as M-RoPE's position ids and a tokenizer's output do: name the token "
            "axis with axis=, or give lengths="
        )


def tokens_first(arrays: Sequence[Array], axis: int, name: str) -> list[paddle.Tensor]:
    """Convert each array to a tensor, and move `axis` to the front."""
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ValueError(f"{name} must be a list of at least one tensor")
    if not is_integer(axis):
        raise ValueError(f"axis must be an integer, not {axis!r}")
    tensors = []
    for n, array in enumerate(arrays):
        if isinstance(array, np.ndarray) and array.dtype.kind in "biufc":
            array = from_numpy(array)
        elif not isinstance(array, paddle.Tensor):
            kind = (
                f"an array of {array.dtype}"
                if isinstance(array, np.ndarray)
                else type(array).__name__
            )
            raise ValueError(
                f"{name}[{n}] must be a paddle.Tensor or a NumPy array of numbers, not {kind}"
            )
        axes = array.ndim
        if not -axes <= axis < axes:
            raise ValueError(
                f"{name}[{n}] has {axes or 'no'} axes, so axis {axis} cannot hold its tokens"
            )
        tensors.append(moved_axis(array, axis, 0))
    return tensors


def row_counts(tensors: Sequence[paddle.Tensor], name: str) -> np.ndarray:
    """The number of rows of each tensor. Raises if the tensors differ in any other way."""
    sizes, first = [], None
    for n, tensor in enumerate(tensors):
        shape, place = tensor.shape, tensor.place
        form = shape[1:], tensor.dtype  # dtypes compare far faster inside a tuple
        first_form, first_place = first = first or (form, place)
        if form != first_form or not same_place(place, first_place):
            raise ValueError(
                f"{name}[{n}] is {_describe(tensor)}, but {name}[0] is {_describe(tensors[0])}: "
                f"only the token axis, shown first, may differ{_AXIS_HINT}"
            )
        sizes.append(shape[0])
    return np.array(sizes, np.int64)


def _describe(tensor: paddle.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.place}"


def _as_lengths(lengths: Lengths) -> np.ndarray:
    array = np.asarray(lengths)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError("lengths must be a list of at least one integer")
    if array.min() < 0 or array.max() >= 2**31:
        raise ValueError(f"lengths must be from 0 to 2^31 - 1, not {array.min()} to {array.max()}")
    return array.astype(np.int64)


def _as_pad_value(value: float, dtype: paddle.dtype) -> float:
    if not isinstance(value, numbers.Real | np.bool_):
        raise ValueError(f"pad_value must be a number, not {value!r}")
    if dtype not in _PAD_RANGES:
        return float(value)
    least, most = _PAD_RANGES[dtype]
    if not least <= value <= most or value != int(value):
        raise ValueError(f"pad_value={value} does not fit in {dtype}")
    return int(value) % 256 if dtype == paddle.uint8 else int(value)
