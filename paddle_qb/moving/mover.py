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
    first: int  # the index in `flat` of the expert's first value; negative if another rank has it

    def held(self, start: int, stop: int) -> tuple[paddle.Tensor, int, int] | None:
        """A view of this rank's part of the expert's values `start:stop`, and that part's range."""
        if self.flat is None:
            return None
        start, stop = max(start, -self.first), min(stop, self.flat.shape[0] - self.first)
        if start >= stop:
            return None
        return slice_view(self.flat, self.first + start, self.first + stop), start, stop


class SlotArray(NamedTuple):
    """One tensor of every expert on this rank: a weight, or an optimizer state of that weight."""

    slots: Sequence[Slot]
    size: int  # the number of values of one expert
    dtype: paddle.dtype
    split_over: Group | None = None  # the ranks that each hold a part of the values

    @property
    def bytes_of_an_expert(self) -> int:
        return self.size * paddle.empty([0], self.dtype).element_size()


class Route(NamedTuple):
    """Pairs of slots, which are numbered across the whole EP group."""

    sources: np.ndarray
    targets: np.ndarray


def move(
    arrays: Sequence[SlotArray],
    before: np.ndarray,
    after: np.ndarray,
    group: Group,
    piece_bytes: int,
) -> None:
    """`before` and `after` hold the expert in each slot, rank by rank."""
    targets = np.flatnonzero(before != after)
    route = Route(np.argsort(before)[after[targets]], targets)
    for array in arrays:
        carry(array, array, route, group, piece_bytes)


def carry(
    source: SlotArray,
    target: SlotArray,
    route: Route,
    group: Group,
    piece_bytes: int,
    add: bool = False,
) -> None:
    """Every rank must call this, in the EP group and in any group that splits the array.

    Args:
        piece_bytes: the size of each of the two buffers that it takes.
        add: add the values to the target's, in place of overwriting those.
    """
    if not len(route.targets):
        return
    senders, taken = np.divmod(route.sources, len(source.slots))
    receivers, given = np.divmod(route.targets, len(target.slots))
    order = np.lexsort((senders, receivers))  # Within a message, both sides keep the route's order.
    leaving, arriving = (order[ranks[order] == group.rank] for ranks in (senders, receivers))
    sent = np.bincount(receivers[leaving], minlength=group.nranks)
    received = np.bincount(senders[arriving], minlength=group.nranks)
    most = max(np.bincount(senders).max(), np.bincount(receivers).max())  # the same on all ranks
    width = max(piece_bytes * source.size // (int(most) * source.bytes_of_an_expert), 1)
    for start in range(0, source.size, width):
        stop = min(start + width, source.size)
        outgoing, rows = _packed(source, taken[leaving], start, stop), stop - start
        incoming = paddle.empty([len(arriving) * rows], source.dtype)
        dist.alltoall_single(
            incoming, outgoing, (sent * rows).tolist(), (received * rows).tolist(), group=group
        )
        _unpack(incoming, target, given[arriving], start, stop, add)


def _packed(array: SlotArray, slots: np.ndarray, start: int, stop: int) -> paddle.Tensor:
    """The values `start:stop` of these slots, concatenated."""
    packed = paddle.zeros([len(slots) * (stop - start)], array.dtype)
    for row, slot in enumerate(slots.tolist()):
        if held := array.slots[slot].held(start, stop):
            values, begin, end = held
            at = row * (stop - start) - start
            _copy(values, slice_view(packed, at + begin, at + end))
    # Each value is on one rank and zero on the others, so the sum is exact.
    if array.split_over is not None and len(slots):
        dist.all_reduce(packed, group=array.split_over)
    return packed


def _unpack(
    packed: paddle.Tensor, array: SlotArray, slots: np.ndarray, start: int, stop: int, add: bool
) -> None:
    """Writes in place, since weights and states are views of the optimizer's flat buffers."""
    for row, slot in enumerate(slots.tolist()):
        if held := array.slots[slot].held(start, stop):
            values, begin, end = held
            at = row * (stop - start) - start
            arrived = slice_view(packed, at + begin, at + end)
            if add:
                values.add_(arrived)
            else:
                _copy(arrived, values)


def _copy(source: paddle.Tensor, target: paddle.Tensor) -> None:
    """It waits for the device only where an optimizer keeps its state in the CPU's memory."""
    target.copy_(source, source.place.is_gpu_place() != target.place.is_gpu_place())
