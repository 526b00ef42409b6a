"""Carries experts' tensors from slot to slot, in place and in bounded pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_qb._compat import slice_view


class Slot(NamedTuple):
    """Where one expert's values of a tensor are on this rank."""

    flat: paddle.Tensor | None  # None if this rank holds none of them
    first: int  # the place in `flat` of the expert's first value; negative if that is elsewhere

    def held(self, start: int, stop: int) -> tuple[paddle.Tensor, int, int] | None:
        """A view of those of the expert's values `start:stop` that are here, and their range."""
        if self.flat is None:
            return None
        start, stop = max(start, -self.first), min(stop, self.flat.shape[0] - self.first)
        if start >= stop:
            return None
        return slice_view(self.flat, self.first + start, self.first + stop), start, stop


class SlotArray(NamedTuple):
    """One tensor of every expert on this rank: a weight, or one of the optimizer's states of it."""

    slots: Sequence[Slot]
    size: int  # of one expert's values
    dtype: paddle.dtype
    split_over: Group | None = None  # the ranks that each hold a part of the values

    @property
    def bytes_of_an_expert(self) -> int:
        return self.size * paddle.empty([0], self.dtype).element_size()


def move(
    arrays: Sequence[SlotArray],
    before: np.ndarray,
    after: np.ndarray,
    group: Group,
    piece_bytes: int,
) -> None:
    """Every rank of the EP group must call this, and of each group that an array is split over.

    Args:
        before, after: `[slots]`, the expert in each slot, rank by rank.
        piece_bytes: the size of each of the two buffers that it takes.
    """
    size = len(before) // group.nranks
    targets = np.flatnonzero(before != after)
    sources = np.argsort(before)[after[targets]]
    if not len(targets):
        return
    # Both lists go by target, and within a message both sides keep that order.
    leaving = sources // size == group.rank
    arriving = np.flatnonzero(targets // size == group.rank)
    arriving = arriving[np.argsort(sources[arriving] // size, kind="stable")]
    sent = np.bincount(targets[leaving] // size, minlength=group.nranks)
    received = np.bincount(sources[arriving] // size, minlength=group.nranks)
    most = int(np.bincount(targets // size).max())  # so that all ranks cut the same pieces
    for array in arrays:
        width = max(piece_bytes * array.size // (most * array.bytes_of_an_expert), 1)
        for start in range(0, array.size, width):
            stop = min(start + width, array.size)
            outgoing = _packed(array, sources[leaving] % size, start, stop)
            incoming = paddle.empty_like(outgoing)
            rows = stop - start
            dist.alltoall_single(
                incoming, outgoing, (sent * rows).tolist(), (received * rows).tolist(), group=group
            )
            _unpack(incoming, array, targets[arriving] % size, start, stop)


def _packed(array: SlotArray, slots: np.ndarray, start: int, stop: int) -> paddle.Tensor:
    """These slots' values `start:stop`, end to end."""
    packed = paddle.zeros([len(slots) * (stop - start)], array.dtype)
    for row, slot in enumerate(slots.tolist()):
        if held := array.slots[slot].held(start, stop):
            values, begin, end = held
            at = row * (stop - start) - start
            slice_view(packed, at + begin, at + end).copy_(values, True)
    # Each value is on one rank and zero on the others, so the sum is exact.
    if array.split_over is not None and len(slots):
        dist.all_reduce(packed, group=array.split_over)
    return packed


def _unpack(
    packed: paddle.Tensor, array: SlotArray, slots: np.ndarray, start: int, stop: int
) -> None:
    """In place, since weights and their states are views of the optimizer's flat buffers."""
    for row, slot in enumerate(slots.tolist()):
        if held := array.slots[slot].held(start, stop):
            values, begin, end = held
            at = row * (stop - start) - start
            values.copy_(slice_view(packed, at + begin, at + end), True)
