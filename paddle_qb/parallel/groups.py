"""Which ranks see different tokens."""

from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group


class TokenGroup(NamedTuple):
    name: str
    group: Group
    reason: str


def hybrid_group() -> Any:
    """Fleet's `HybridCommunicateGroup`, or None without `fleet.init`."""
    try:
        return fleet.get_hybrid_communicate_group()
    except (AttributeError, AssertionError):
        return None


def model_parallel_size() -> int:
    hybrid = hybrid_group()
    return hybrid.get_model_parallel_world_size() if hybrid else 1


def expert_parallel_group() -> Group | None:
    """None unless fleet has more than one EP rank."""
    hybrid = hybrid_group()
    has_ep = hasattr(hybrid, "get_expert_parallel_group")
    group = hybrid.get_expert_parallel_group() if has_ep else None
    return group if group is not None and group.nranks > 1 else None


def stage() -> int:
    """This rank's pipeline stage."""
    hybrid = hybrid_group()
    return hybrid.get_stage_id() if hybrid else 0


def token_groups(
    *, sequence_parallel: bool = False, group: Group | None = None
) -> list[TokenGroup]:
    """The groups to sum over, one after another, for each token to count exactly once.

    Context-parallel ranks are a slice of the sharding group, so a sum over them as well would count
    each token cp times. Expert-parallel groups regroup the same ranks, and pipeline stages hold
    other layers.
    """
    if group is not None:
        if not isinstance(group, Group):
            raise ValueError(f"group must come from fleet or dist.new_group, not be {group!r}")
        if dist.get_rank() not in group.ranks:
            raise ValueError(f"rank {dist.get_rank()} is not in group={group.ranks}")
        groups = [TokenGroup("given", group, "it was passed as group=")]
    elif dist.get_world_size() == 1:
        groups = []
    elif hybrid := hybrid_group():
        groups = _hybrid_token_groups(hybrid, sequence_parallel)
    elif dist.is_initialized():
        groups = [
            TokenGroup("world", dist.get_group(), "without fleet.init, each rank is a replica")
        ]
    else:
        raise ValueError(
            f"this job has {dist.get_world_size()} ranks but no process group: "
            "call paddle.distributed.init_parallel_env() or fleet.init() first"
        )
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
