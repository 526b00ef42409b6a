"""An all-reduce in which the other ranks do half of the work while they wait for a late one."""

import contextlib
import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb._compat import slice_view
from paddle_qb.parallel.groups import has_peers
from paddle_qb.stragglers.plan.late_rank import NOBODY, after_arrival, before_arrival, turns
from paddle_qb.stragglers.remedies.ballot import Ballot


def all_reduce_around(tensor: paddle.Tensor, *, late_rank: int, group: Any = None) -> None:
    """Sums `tensor` over `group` in place, as `paddle.distributed.all_reduce` does.

    Every rank ends with the same bits. A wrong guess of who is late costs only time.

    Args:
        tensor: contiguous, and of the same shape and dtype on every rank.
        late_rank: the global rank that is expected last. Every rank must name the same one.
        group: by default, all ranks.

    Raises:
        ValueError: on every rank, if they differ in `late_rank`, or in the tensor's size or dtype.
            The tensor may then hold a partial sum.
    """
    members = list((group or dist.get_group()).ranks) if group or has_peers() else [0]
    rank = dist.get_rank()
    if rank not in members:
        raise ValueError(f"rank {rank} is not in the group of ranks {members}")
    if len(members) == 1:
        _check(tensor, late_rank, members)
        return
    group = group or dist.get_group()
    try:
        _check(tensor, late_rank, members)
    except ValueError:
        _stand_by(Ballot.refusing(members), len(members), group)
        raise
    size, late_rank = math.prod(tensor.shape), int(late_rank)
    ballot = Ballot(members, late_rank, f"{size:,} values of {tensor.dtype}")
    order = (*(member for member in members if member != late_rank), late_rank)
    parts, rounds_before = _parts(order, rank), len(order) - 2
    flat = tensor.detach().reshape([-1]) if size else paddle.empty([0], tensor.dtype)
    chunks = _chunks(flat, len(order) - 1)
    # A rank waits for a vote only when it is about to wait for that rank's data anyway.
    if ballot.agrees(order[:-1]):
        _reduce(chunks, parts[:rounds_before], group)
    else:
        _stand_by(ballot, len(members), group)
    ballot.require_agreement()
    _reduce(chunks, parts[rounds_before:], group)
    if size and flat.data_ptr() != tensor.data_ptr():  # Paddle has no flat view of a scalar.
        tensor.detach().copy_(flat.reshape(tensor.shape), True)


def _stand_by(ballot: Ballot, ranks: int, group: Any) -> None:
    """If the others have begun without this rank, count their turns, as gloo requires."""
    if punctual := ballot.agreed_without_me():
        rank = dist.get_rank()
        _reduce({}, _parts((*punctual, rank), rank)[: ranks - 2], group)


class _Transfer(NamedTuple):
    start: Callable[..., Any]
    peer: int
    chunk: int
    turn: int
    adds: bool = False


class _Part(NamedTuple):
    """One rank's part of a round: a send, a receive, both or neither."""

    transfers: list[_Transfer]
    turns: int


@lru_cache(maxsize=64)
def _parts(order: tuple[int, ...], rank: int) -> list[_Part]:
    """`order` has the global ranks, with the late one last."""
    me, parts = order.index(rank), []
    rounds = [*before_arrival(len(order)), *after_arrival(len(order))]
    all_turns = turns(np.stack([round_.source for round_ in rounds]))
    for (source, chunk, adds), turn in zip(rounds, all_turns, strict=True):
        mine = [
            _Transfer(dist.isend, order[to], int(chunk[to]), int(turn[to]))
            for to in np.flatnonzero(source == me)
        ]
        if source[me] != NOBODY:
            peer = order[source[me]]
            mine.append(_Transfer(dist.irecv, peer, int(chunk[me]), int(turn[me]), bool(adds[me])))
        parts.append(_Part(mine, int(turn.max()) + 1))
    return parts


def _reduce(chunks: dict[int, paddle.Tensor], parts: list[_Part], group: Any) -> None:
    exchange = _at_once if dist.get_backend(group) == "NCCL" else _in_turns
    for part in parts:
        buffers = {one: chunks[one.chunk] for one in part.transfers if one.chunk in chunks}
        sums = {one: own for one, own in buffers.items() if one.adds}
        buffers |= {one: paddle.empty_like(own) for one, own in sums.items()}
        exchange(buffers, part.turns, group)
        for one, own in sums.items():
            own.add_(buffers[one])


def _at_once(buffers: dict[_Transfer, paddle.Tensor], _: int, group: Any) -> None:
    batch = [dist.P2POp(one.start, buffer, one.peer, group) for one, buffer in buffers.items()]
    for task in dist.batch_isend_irecv(batch) if batch else []:
        task.wait()


def _in_turns(buffers: dict[_Transfer, paddle.Tensor], turns: int, group: Any) -> None:
    by_turn = {one.turn: one for one in buffers}
    for turn in range(turns):
        if one := by_turn.get(turn):
            one.start(buffers[one], one.peer, group).wait()
        elif dist.get_backend(group) == "GLOO":
            _skip_turn(group)


def _skip_turn(group: Any) -> None:
    """Paddle's gloo pairs a send with a receive by how many calls each rank has made on the group.

    An empty all-reduce counts as a call, but gloo refuses it before it involves any other rank.
    """
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(paddle.empty([0], "float32"), group=group)


def _chunks(flat: paddle.Tensor, count: int) -> dict[int, paddle.Tensor]:
    """Views of nearly equal size. Every rank leaves out the same empty ones."""
    edges = pairwise(flat.shape[0] * index // count for index in range(count + 1))
    return {index: slice_view(flat, a, b) for index, (a, b) in enumerate(edges) if a < b}


def _check(tensor: paddle.Tensor, late_rank: int, members: list[int]) -> None:
    """Check the arguments before any transfer, so that a refused tensor stays unchanged."""
    if not isinstance(tensor, paddle.Tensor):
        raise ValueError(f"tensor must be a paddle.Tensor, not {type(tensor).__name__}")
    if late_rank not in members:
        raise ValueError(f"late_rank must be one of the global ranks {members}, not {late_rank!r}")
    if not tensor.is_contiguous():
        raise ValueError("the sum is made in place, so the tensor must be contiguous")
    is_half = tensor.dtype in (paddle.float16, paddle.bfloat16)
    if tensor.dtype == paddle.bool or (is_half and tensor.place.is_cpu_place()):
        raise ValueError(f"Paddle cannot sum {tensor.dtype} on {tensor.place}: cast it first")
