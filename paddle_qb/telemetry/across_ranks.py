"""Metrics reduced over the ranks, with one gather of objects: two collectives."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_qb._compat import custom_group_id
from paddle_qb.parallel.groups import hybrid_group, token_groups
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.telemetry.reduce import (
    Metric,
    as_metrics,
    check_alike,
    check_reductions,
    reduce_gathered,
)

_FIRST_GROUP_ID = 1 << 20  # far above those that Paddle hands out


class _RankMetrics(NamedTuple):
    """What a rank sends. An error is sent too, since raising it would leave the others waiting."""

    metrics: dict[str, Metric]
    reductions: dict[str, str]
    error: str | None = None


def reduce_metrics(
    metrics: Mapping[str, Any],
    reductions: Mapping[str, str] | None = None,
    group: Group | None = None,
) -> dict[str, float]:
    """`reduce_gathered` over `group`, or by default over the ranks that hold different tokens.

    Every rank of the group, or by default of this pipeline stage, must call it. All get the same
    result, or the same ValueError.
    """
    groups = [each.group for each in token_groups(group=group)]
    if not groups:
        return reduce_gathered([metrics], reductions)
    peers = _span(groups)
    holding = _group_holding(peers, groups)
    gathered = from_every_rank(_own_metrics(metrics, reductions or {}), holding)
    by_rank = dict(zip(holding.ranks, gathered, strict=True))
    _check_agreement(by_rank)
    return reduce_gathered([by_rank[peer].metrics for peer in peers], reductions)


def _own_metrics(metrics: Mapping[str, Any], reductions: Mapping[str, str]) -> _RankMetrics:
    try:
        check_reductions(reductions)
        return _RankMetrics(as_metrics(metrics), dict(reductions))
    except ValueError as error:
        return _RankMetrics({}, {}, str(error))


def _check_agreement(by_rank: Mapping[int, _RankMetrics]) -> None:
    for rank, sent in by_rank.items():
        if sent.error:
            raise ValueError(f"on rank {rank}, {sent.error}")
    check_alike({rank: sent.metrics for rank, sent in by_rank.items()})
    disputed = [
        key
        for key in next(iter(by_rank.values())).metrics
        if len({sent.reductions.get(key, "mean") for sent in by_rank.values()}) > 1
    ]
    if disputed:
        raise ValueError(f"the reductions of {disputed} differ between ranks")


def _span(groups: list[Group]) -> tuple[int, ...]:
    """The ranks that these groups span together. Ranks form a grid, so the offsets add up."""
    me = dist.get_rank()
    ranks = [me]
    for group in groups:
        ranks = [rank + other - me for rank in ranks for other in group.ranks]
    return tuple(sorted(ranks))


def _group_holding(peers: tuple[int, ...], groups: list[Group]) -> Group:
    """One group with all of `peers`, and with no rank of another pipeline stage."""
    if len(groups) == 1:
        return groups[0]
    hybrid = hybrid_group()
    if hybrid.get_pipe_parallel_world_size() == 1:
        return dist.get_group()
    if hybrid.get_sharding_parallel_world_size() == 1:
        return hybrid.get_dp_sep_parallel_group()
    return _own_group(peers)


@functools.cache
def _own_group(ranks: tuple[int, ...]) -> Group:
    """Under PP fleet has no group over sharding and another axis, so this makes one.

    Often only the last stage has metrics. So the group gets its own id: taking Paddle's next id
    would make this stage's ids differ from the other stages' for every later group.
    """
    with custom_group_id(_FIRST_GROUP_ID + ranks[0]):
        return dist.new_group(list(ranks))
