"""An all-reduce in which the punctual ranks do half of the work while they wait for a late one."""

from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from paddle_qb.stragglers.plan.late_rank import NOBODY, after_arrival, before_arrival, sends_first


def all_reduce_around(tensor: paddle.Tensor, *, late_rank: int, group: Any = None) -> None:
    """Sums `tensor` over `group` in place, as `paddle.distributed.all_reduce` does.

    Every rank ends with the same bits. A wrong guess of who is late costs only time.

    Args:
        tensor: contiguous, and of the same shape and dtype on every rank.
        late_rank: the global rank that is expected last. Every rank must name the same one.
        group: by default, all ranks.
    """
    members = _members(group)
    _check(tensor, late_rank, members)
    if len(members) == 1 or 0 in tensor.shape:
        return
    group = group or dist.get_group()
    chunks = _chunks(tensor, len(members) - 1)
    order = (*(rank for rank in members if rank != late_rank), int(late_rank))
    for turn in _turns(order, dist.get_rank()):
        own = chunks.get(turn.received)
        addend = paddle.empty_like(own) if turn.adds and own is not None else None
        _exchange(turn, chunks.get(turn.sent), own if addend is None else addend, group)
        if own is not None and addend is not None:
            own.add_(addend)


class _Turn(NamedTuple):
    """One rank's part of a round. Chunks are NOBODY where it has nothing to send or receive."""

    sent: int
    destination: int
    received: int
    source: int
    adds: bool
    sends_first: bool


@lru_cache(maxsize=64)
def _turns(order: tuple[int, ...], rank: int) -> list[_Turn]:
    """`order` has the global ranks, with the late one last."""
    me, turns = order.index(rank), []
    for source, chunk, adds in chain(before_arrival(len(order)), after_arrival(len(order))):
        destination = next(iter((source == me).nonzero()[0].tolist()), NOBODY)
        turns.append(
            _Turn(
                sent=NOBODY if destination == NOBODY else int(chunk[destination]),
                destination=order[destination],
                received=int(chunk[me]),
                source=order[source[me]],
                adds=bool(adds[me]),
                sends_first=bool(sends_first(me, destination)),
            )
        )
    return turns


def _exchange(
    turn: _Turn, outgoing: paddle.Tensor | None, incoming: paddle.Tensor | None, group: Any
) -> None:
    both = [(dist.isend, outgoing, turn.destination), (dist.irecv, incoming, turn.source)]
    transfers = [each for each in both[:: 1 if turn.sends_first else -1] if each[1] is not None]
    if transfers and group.backend.lower() == "nccl":  # Only a batch sends and receives at once.
        tasks = dist.batch_isend_irecv([dist.P2POp(*each, group) for each in transfers])
    else:  # lazily, so that each is over before the next begins
        tasks = (start(chunk, peer, group) for start, chunk, peer in transfers)
    for task in tasks:
        task.wait()


def _chunks(tensor: paddle.Tensor, count: int) -> dict[int, paddle.Tensor]:
    """Views of nearly equal size. Empty ones are left out, on every rank alike."""
    flat = tensor.detach().reshape([-1])
    assert flat.data_ptr() == tensor.data_ptr()
    edges = pairwise(flat.shape[0] * index // count for index in range(count + 1))
    return {index: flat._slice(*edge) for index, edge in enumerate(edges) if edge[0] < edge[1]}


def _members(group: Any) -> list[int]:
    if group is not None:
        return list(group.ranks)
    if dist.get_world_size() > 1 and not dist.is_initialized():
        raise ValueError("call paddle.distributed.init_parallel_env() or fleet.init() first")
    return list(range(dist.get_world_size()))


def _check(tensor: paddle.Tensor, late_rank: int, members: list[int]) -> None:
    """Before any transfer, so that a refused tensor is as it was."""
    if not isinstance(tensor, paddle.Tensor):
        raise ValueError(f"tensor must be a paddle.Tensor, not {type(tensor).__name__}")
    if dist.get_rank() not in members:
        raise ValueError(f"rank {dist.get_rank()} is not in the group of ranks {members}")
    if late_rank not in members:
        raise ValueError(f"late_rank must be one of the global ranks {members}, not {late_rank!r}")
    if not tensor.is_contiguous():
        raise ValueError("the sum is made in place, so the tensor must be contiguous")
    is_half = tensor.dtype in (paddle.float16, paddle.bfloat16)
    if tensor.dtype == paddle.bool or (is_half and tensor.place.is_cpu_place()):
        raise ValueError(f"Paddle cannot sum {tensor.dtype} on {tensor.place}: cast it first")
