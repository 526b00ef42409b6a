"""Fits the work to the ranks' speeds, after Malleus (SIGMOD 2025).

Paddle syncs gradients stage by stage, so all replicas share one split of the layers and one
tensor-parallel degree. Within that, slow ranks are grouped together, groups are placed, layers are
split and micro-batches are dealt.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from paddle_qb.stragglers.plan.deal import deal, pipeline_seconds
from paddle_qb.stragglers.plan.job import Job, even_split
from paddle_qb.stragglers.plan.layout import best_layout, max_layers

_WORTHWHILE = 0.995  # ranks and layers move only for more than this


@dataclass(frozen=True, eq=False)
class Plan:
    """Who does what, and the predicted seconds of a step's forward and backward passes."""

    ranks: np.ndarray
    """[replicas, stages, tensor-parallel ranks]: which of today's ranks takes each place."""
    layers: list[int]
    """[stages]."""
    micro_batches: list[int]
    """[replicas]."""
    seconds: float

    def seg_method(self, *, leading: int = 0) -> list[int]:
        """`PipelineLayer`'s argument, if `leading` entries such as an embedding precede the layers.

        The last stage also takes whatever follows them.
        """
        return [0, *(leading + start for start in itertools.accumulate(self.layers[:-1]))]


def as_it_is(job: Job) -> Plan:
    stage_seconds = job.group_slowness(job.ranks) * job.stage_seconds
    seconds = pipeline_seconds(stage_seconds, job.even_share, job.forward_share)[:, -1].max()
    return Plan(
        job.ranks, list(job.layers), even_split(job.micro_batches, job.replicas), float(seconds)
    )


def redeal(job: Job) -> Plan:
    """The best without a restart: only micro-batches move."""
    return _dealt(job, job.ranks, np.array(job.layers))


def rearrange(job: Job) -> Plan:
    """The best found with a restart. Ranks and layers stay put unless moving them pays."""
    options = [redeal(job)] if (job.layers <= max_layers(job)).all() else []
    layout = best_layout(job, job.group_slowness(job.ranks), move_groups=False)
    options.append(_dealt(job, job.ranks, layout.layers))
    if job.slowness:
        groups = _regrouped(job)
        layout = best_layout(job, job.group_slowness(groups), move_groups=True)
        options.append(_dealt(job, _placed(job, groups, layout.pace), layout.layers))
    best = options[0]
    for option in options[1:]:
        if option.seconds < best.seconds * _WORTHWHILE:
            best = option
    return best


def _dealt(job: Job, ranks: np.ndarray, layers: np.ndarray) -> Plan:
    pace = job.group_slowness(ranks)
    most = job.most_for_one(pace)
    seconds = pipeline_seconds(pace * job.seconds_with(layers), most, job.forward_share)
    counts = deal(seconds, job.micro_batches)
    slowest = seconds[np.arange(job.replicas), counts - 1].max()
    return Plan(ranks, layers.tolist(), counts.tolist(), float(slowest))


def _regrouped(job: Job) -> np.ndarray:
    """Within each host, ranks sorted by speed: no other grouping makes any group quicker."""
    groups = job.ranks.reshape(-1, job.ranks.shape[2]).copy()
    by_host = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        host, *others = {job.hosts.get(rank) for rank in group}
        if host is not None and not others:
            by_host[host].append(index)
    for indices in by_host.values():
        members = groups[indices].ravel().tolist()
        members.sort(key=lambda rank: job.slowness.get(rank, 1.0))
        regrouped = np.sort(np.reshape(members, (len(indices), -1)), axis=1)
        if job.group_slowness(regrouped).sum() < job.group_slowness(groups[indices]).sum():
            groups[indices] = regrouped
    return groups.reshape(job.ranks.shape)


def _placed(job: Job, groups: np.ndarray, wanted_pace: np.ndarray) -> np.ndarray:
    """The groups, moved so that each place has its wanted pace. Those that can, stay."""
    pace = job.group_slowness(groups)
    wanted = np.empty_like(pace)
    wanted[np.argsort(pace.sum(axis=1))] = wanted_pace[np.argsort(wanted_pace.sum(axis=1))]
    moving = np.flatnonzero(pace != wanted)
    sources = moving[np.argsort(pace.ravel()[moving])]
    targets = moving[np.argsort(wanted.ravel()[moving])]
    placed = groups.reshape(pace.size, -1).copy()
    placed[targets] = placed[sources]
    return placed.reshape(groups.shape)
