"""Re-plans a running job: slow replicas get fewer of the global batch's micro-batches."""

import math
import numbers
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle.distributed as dist

from paddle_qb.parallel.groups import hybrid_group
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.stragglers.plan.job import Job, Memory, lower_median, replica_grid
from paddle_qb.stragglers.plan.replan import Plan, rearrange, reassign

_NOISE = 1.05  # ranks so close to their peers count as equal

# These count a fixed number of backward passes, or divide every gradient by it afterwards.
_NEEDS_EVEN_SHARES = ("dp_comm_overlap", "sharding_comm_overlap", "delay_scale_loss")


@dataclass(frozen=True)
class Share:
    """This rank's part of each step from now on."""

    micro_batches: range
    """Which of the global batch's micro-batches its replica runs."""
    loss_weight: float
    """What to multiply each micro-batch's loss by, in place of 1 / accumulation steps."""
    now: Plan
    after_restart: Plan | None
    """With layers and ranks moved as well; None unless `layers` was given."""


def replan(
    seconds: float,
    *,
    micro_batches: int,
    pipeline: Any = None,
    layers: Sequence[int] | None = None,
    memory_limit: float | None = None,
    layer_memory: float | None = None,
    activation_memory: float = 0.0,
) -> Share:
    """Deals the global batch by speed. Every rank calls it, between two steps.

    Args:
        seconds: this rank's own time for one micro-batch, forward and backward, without waiting.
        micro_batches: how many the global batch has, over all replicas.
        pipeline: what `fleet.distributed_model` made of a `PipelineLayer`. It is set to run this
            share and to weigh its own loss, so that `loss_weight` is not needed.
        layers: how many each stage has now. Asks for `Share.after_restart`.
        memory_limit: a rank's memory, which that plan keeps to.
        layer_memory: a layer's weights, gradients and optimizer state, in the same unit.
        activation_memory: what a layer keeps of one micro-batch.
    """
    memory = Memory.if_given(memory_limit, layer_memory, activation_memory)
    if pipeline is not None:
        _check(pipeline)
    reports = from_every_rank(
        _Report(float(seconds), micro_batches, socket.gethostname(), my_place())
    )
    job = _job(reports, layers, memory)
    # Machines may round differently, and replicas that disagreed would skip or repeat samples.
    # Their plans for a restart must agree too. All make one, so that all raise if none fits.
    plans = (reassign(job), None if layers is None else rearrange(job))
    agreed = from_every_rank(plans if dist.get_rank() == 0 else None)[0]
    assert agreed is not None
    now, after_restart = agreed
    replica = int(np.argwhere(job.ranks == dist.get_rank())[0, 0])
    first = sum(now.micro_batches[:replica])
    share = Share(
        micro_batches=range(first, first + now.micro_batches[replica]),
        loss_weight=job.replicas / micro_batches,  # gradients are averaged over the replicas
        now=now,
        after_restart=after_restart,
    )
    if pipeline is not None:
        _give(pipeline, share)
    return share


class Place(NamedTuple):
    stage: int
    tied_to: list[int]
    """The first rank of each group that this one meets in every micro-batch."""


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


class _Report(NamedTuple):
    seconds: float
    micro_batches: int
    host: str
    place: Place


def _job(reports: list[_Report], layers: Sequence[int] | None, memory: Memory | None) -> Job:
    """Every rank checks every report, so that all raise together and none is left waiting."""
    for rank, report in enumerate(reports):
        if not 0 < report.seconds < math.inf:
            raise ValueError(f"seconds must be positive, but rank {rank} gave {report.seconds}")
        if not isinstance(report.micro_batches, numbers.Integral):
            raise ValueError(
                "micro_batches is the global batch's count, one whole number, but "
                f"rank {rank} gave {report.micro_batches!r}"
            )
        if report.micro_batches != reports[0].micro_batches:
            raise ValueError(
                f"micro_batches is the global batch's count, but rank 0 gave "
                f"{reports[0].micro_batches} and rank {rank} gave {report.micro_batches}"
            )
    tied = [(rank, other) for rank, report in enumerate(reports) for other in report.place.tied_to]
    ranks = replica_grid([report.place.stage for report in reports], tied)
    seconds = np.array([report.seconds for report in reports])[ranks]
    usual = np.array([lower_median(seconds[:, stage]) for stage in range(ranks.shape[1])])
    ratios = zip(ranks.ravel().tolist(), (seconds / usual[:, None]).ravel().tolist(), strict=True)
    return Job(
        ranks=ranks,
        slowness={rank: ratio for rank, ratio in ratios if not 1 / _NOISE < ratio < _NOISE},
        hosts={rank: report.host for rank, report in enumerate(reports)},
        stage_seconds=usual,
        layers=[1] * len(usual) if layers is None else list(layers),
        micro_batches=reports[0].micro_batches,
        memory=memory,
    )


def _check(pipeline: Any) -> None:
    if not hasattr(pipeline, "forward_backward_pipeline"):
        raise ValueError(
            "pipeline must be what fleet.distributed_model returns for a PipelineLayer, "
            f"not a {type(pipeline).__name__}"
        )
    if pipeline._layers.get_num_virtual_stages() > 1:
        raise ValueError("micro-batches cannot be re-dealt in an interleaved pipeline")
    for option in _NEEDS_EVEN_SHARES:
        if getattr(pipeline, f"_{option}"):
            raise ValueError(f"micro-batches cannot be re-dealt while pp_configs.{option} is on")


def _give(pipeline: Any, share: Share) -> None:
    count = pipeline.accumulate_steps = len(share.micro_batches)
    for name in ("forward_hooks", "backward_hooks"):
        if hooks := getattr(pipeline, name, None):
            hooks.set_hooks_capacity(count)
    # The engine divides by its own count, which would give a short share too much say.
    layer, weight = pipeline._layers, count * share.loss_weight
    plain = [each.loss if isinstance(each, _Weighted) else each for each in layer._loss_fn]
    layer._loss_fn = [None if loss is None else _Weighted(loss, weight) for loss in plain]


@dataclass(frozen=True)
class _Weighted:
    loss: Callable[..., Any]
    weight: float

    def __call__(self, *arguments: Any) -> Any:
        return self.loss(*arguments) * self.weight
