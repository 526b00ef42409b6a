"""Collectives of small Python values, for rare events. With one rank they send nothing."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_qb.parallel.groups import has_peers, hybrid_group

Value = TypeVar("Value")

_LENGTH_BYTES = 8
_FIRST_MESSAGE_BYTES = 256


def from_every_rank(value: Value, group: Group | None = None) -> list[Value]:
    """The `value` of each rank of `group`, or by default of the job, in order."""
    if not has_peers() or (group is not None and group.nranks == 1):
        return [value]
    values: list[Value] = []
    dist.all_gather_object(values, value, group)
    return values


def from_each_stage(value: Value) -> list[Value]:
    """Each stage's `value`, in order. Under pipeline parallelism every rank must call this."""
    hybrid = hybrid_group()
    if hybrid is None or hybrid.get_pipe_parallel_world_size() == 1:
        return [value]
    return from_every_rank(value, hybrid.get_pipe_parallel_group())


def from_rank_0(value: Value) -> Value:
    """Broadcast rank 0's `value`. Every rank must call this.

    A short value takes one broadcast, while Paddle's own function always takes two.
    """
    if not has_peers():
        return value
    pickled = pickle.dumps(value) if dist.get_rank() == 0 else b""
    message = len(pickled).to_bytes(_LENGTH_BYTES, "little") + pickled
    received = _broadcast(message, _FIRST_MESSAGE_BYTES)
    size = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")
    if size > _FIRST_MESSAGE_BYTES:
        received = _broadcast(message, size)
    return pickle.loads(received[_LENGTH_BYTES:size])


def on_rank_0(action: Callable[[], Value]) -> Value:
    """Run `action` on rank 0. Every rank gets its result or error, so that none is left waiting."""
    if not has_peers():
        return action()
    result: Any = None
    failure = None
    if dist.get_rank() == 0:
        try:
            result = action()
        except (ValueError, OSError) as error:
            failure = error
    result, failure = from_rank_0((result, failure))
    if failure:
        raise failure
    return result


def require_same(
    what: str, settings: Mapping[str, Any], groups: Sequence[Group | None] = (None,)
) -> None:
    """Raise the same ValueError on all ranks if their `settings` differ.

    The error names the first setting that differs. The settings are gathered over each of `groups`
    in turn; by default, over the whole job.
    """
    # Each distinct variant is kept under the lowest rank that has it.
    variants = {dist.get_rank(): dict(settings)}
    for group in groups:
        gathered = {r: v for each in from_every_rank(variants, group) for r, v in each.items()}
        variants = {}
        for rank in sorted(gathered):
            if gathered[rank] not in variants.values():
                variants[rank] = gathered[rank]
    (first, expected), *others = variants.items()
    for rank, found in others:
        for name in expected | found:
            if name not in expected or name not in found or expected[name] != found[name]:
                here, there = (repr(s[name]) if name in s else "absent" for s in (expected, found))
                raise ValueError(
                    f"{what} must be the same on every rank, but {name} is {here} on rank {first} "
                    f"and {there} on rank {rank}"
                )


def _broadcast(message: bytes, size: int) -> bytes:
    tensor = paddle.to_tensor(np.frombuffer(message[:size].ljust(size, b"\0"), np.uint8))
    dist.broadcast(tensor, src=0)
    return tensor.numpy().tobytes()
