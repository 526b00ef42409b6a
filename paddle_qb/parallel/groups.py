"""The job's process groups (DP, sharding, TP, EP, PP), and which of them see different tokens."""

from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group

# The name of each axis in fleet's degrees, and in the names of its methods.
AXES = {
    "dp": "data",
    "sharding": "sharding",
    "mp": "model",
    "pp": "pipe",
    "sep": "sep",
    "cp": "context",
    "ep": "expert",
    "moe_sharding": "moe_sharding",
}


class TokenGroup(NamedTuple):
    name: str
    group: Group
    reason: str


def has_peers() -> bool:
    """Whether the job has other ranks. Raises if it has them but has no process group."""
    ranks = dist.get_world_size()
    if ranks > 1 and not dist.is_initialized():
        raise ValueError(
            f"this job has {ranks} ranks but no process group: "
            "call paddle.distributed.init_parallel_env() or fleet.init() first"
        )
    return ranks > 1


def hybrid_group() -> Any:
    """Fleet's `HybridCommunicateGroup`, or None without `fleet.init`."""
    try:
        return fleet.get_hybrid_communicate_group()
    except (AttributeError, AssertionError):
        return None


def model_parallel_size() -> int:
    """The TP degree, which fleet calls mp."""
    hybrid = hybrid_group()
    return hybrid.get_model_parallel_world_size() if hybrid else 1


def axis_group(axis: str) -> Group | None:
    """This rank's group on one of fleet's `AXES`. None unless the axis has several ranks."""
    getter = getattr(hybrid_group(), f"get_{AXES[axis]}_parallel_group", None)
    try:
        group = getter() if getter else None
    except AssertionError:  # Fleet asserts that the degree is above 1, for cp and sep.
        return None
    return group if group is not None and group.nranks > 1 else None


def expert_parallel_group() -> Group | None:
    """None unless fleet has more than one EP rank."""
    return axis_group("ep")


def stage() -> int:
    """This rank's pipeline stage."""
    hybrid = hybrid_group()
    return hybrid.get_stage_id() if hybrid else 0


def token_groups(
    *, sequence_parallel: bool = False, group: Group | None = None
) -> list[TokenGroup]:
    """The groups to sum over, one after another, so that each token counts exactly once.

    They are DP, sharding and sep, and also TP (fleet's mp) under sequence parallelism. CP ranks are
    part of the sharding group, so a sum over CP as well would count each token cp times. EP groups
    consist of the same ranks again, and PP stages hold other layers.
    """
    if group is not None:
        if not isinstance(group, Group):
            raise ValueError(f"group must come from fleet or dist.new_group, not be {group!r}")
        if dist.get_rank() not in group.ranks:
            raise ValueError(f"rank {dist.get_rank()} is not in group={group.ranks}")
        groups = [TokenGroup("given", group, "it was passed as group=")]
    elif not has_peers():
        groups = []
    elif hybrid := hybrid_group():
        groups = _hybrid_token_groups(hybrid, sequence_parallel)
    else:
        groups = [
            TokenGroup("world", dist.get_group(), "without fleet.init, each rank is a replica")
        ]
    return [each for each in groups if each.group.nranks > 1]


def _hybrid_token_groups(hybrid: Any, sequence_parallel: bool) -> list[TokenGroup]:
    groups = [
        TokenGroup("dp", hybrid.get_data_parallel_group(), "replicas read different samples"),
        TokenGroup(
            "sharding",
            hybrid.get_sharding_parallel_group(),
            "its ranks read different samples, or context-parallel slices of them",
        ),
    ]
    if hybrid.get_sep_parallel_world_size() > 1:
        groups.append(TokenGroup("sep", hybrid.get_sep_parallel_group(), "it splits sequences"))
    if sequence_parallel:
        reason = "the router's input is sequence-parallel"
        groups.append(TokenGroup("mp", hybrid.get_model_parallel_group(), reason))
    return groups
