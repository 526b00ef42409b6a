"""This rank's groups, and every rank's stage, host and groups."""

import contextlib
import socket
from typing import Any

import numpy as np
import paddle.distributed as dist

from paddle_qb.parallel.groups import has_peers, hybrid_group, stage
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.stragglers.detect.timings import PIPELINE, RankLayout

LOCKSTEP_AXES = ("mp", "sep", "cp", "ep")
"""The axes whose groups run collectives inside every pass."""

_GETTERS = {
    "dp": "get_data_parallel_group",
    "sharding": "get_sharding_parallel_group",
    "mp": "get_model_parallel_group",
    PIPELINE: "get_pipe_parallel_group",
    "sep": "get_sep_parallel_group",
    "cp": "get_context_parallel_group",
    "ep": "get_expert_parallel_group",
    "moe_sharding": "get_moe_sharding_parallel_group",
}


def groups_by_axis() -> dict[str, Any]:
    """This rank's groups that have several ranks. Without `fleet.init`, all form one DP group."""
    if not has_peers():
        return {}
    if (hybrid := hybrid_group()) is None:
        return {"dp": dist.get_group()}
    groups = {}
    for axis, getter in _GETTERS.items():
        with contextlib.suppress(AttributeError, AssertionError):  # Fleet lacks that axis.
            groups[axis] = getattr(hybrid, getter)()
    return {axis: group for axis, group in groups.items() if group and group.nranks > 1}


def gather_layout(groups: dict[str, Any]) -> RankLayout:
    """Gather every rank's stage, host and groups. Every rank must call this."""
    mine = stage(), socket.gethostname(), {axis: min(group.ranks) for axis, group in groups.items()}
    stages, hosts, labels = zip(*from_every_rank(mine), strict=True)
    by_axis = {axis: np.array([each[axis] for each in labels]) for axis in groups}
    return RankLayout(np.arange(len(hosts)), np.array(stages), hosts, by_axis)


def members_on(layout: RankLayout, axes: tuple[str, ...]) -> list[np.ndarray]:
    """The ranks of every group on those of `axes` that the job has."""
    return [group for axis in axes if axis in layout.groups for group in layout.members(axis)]
