"""Small Python values across pipeline stages, for what happens rarely."""

from typing import TypeVar

import paddle.distributed as dist

from paddle_qb.parallel.groups import hybrid_group

Value = TypeVar("Value")


def from_each_stage(value: Value) -> list[Value]:
    """Each stage's `value`, in order. Under pipeline parallelism every rank must call this."""
    hybrid = hybrid_group()
    if hybrid is None or hybrid.get_pipe_parallel_world_size() == 1:
        return [value]
    values: list[Value] = []
    dist.all_gather_object(values, value, group=hybrid.get_pipe_parallel_group())
    return values


def from_rank_0(value: Value) -> Value:
    """Every rank must call this."""
    values = [value]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]
