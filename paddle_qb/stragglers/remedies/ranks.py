"""What the ranks of a running job tell one another before they change their work."""

from typing import Any, NamedTuple, TypeVar

import paddle.distributed as dist

from paddle_qb.parallel.groups import hybrid_group

T = TypeVar("T")


class Place(NamedTuple):
    stage: int
    tied_to: list[int]
    """The first rank of each group that this one meets in every micro-batch."""


def from_every_rank(value: T) -> list[T]:
    if dist.get_world_size() == 1:
        return [value]
    if not dist.is_initialized():
        raise ValueError("call paddle.distributed.init_parallel_env() or fleet.init() first")
    values: list[T] = []
    dist.all_gather_object(values, value)
    return values


def my_place() -> Place:
    hybrid = hybrid_group()
    if hybrid is None:
        return Place(0, [])
    groups: list[Any] = [hybrid.get_pipe_parallel_group(), hybrid.get_model_parallel_group()]
    for axis in ("sep", "context", "expert"):
        size = getattr(hybrid, f"get_{axis}_parallel_world_size", None)
        if size and size() > 1:
            groups.append(getattr(hybrid, f"get_{axis}_parallel_group")())
    return Place(hybrid.get_stage_id(), [min(group.ranks) for group in groups if group])
