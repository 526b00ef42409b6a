"""Re-plans a running job: slow replicas get fewer of the global batch's micro-batches."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle.distributed as dist

from paddle_qb._compat import PipelineEngine
from paddle_qb.parallel.objects import from_every_rank, on_rank_0
from paddle_qb.stragglers.detect.timings import PIPELINE, RankLayout
from paddle_qb.stragglers.plan.job import Job, Memory, lower_median, replica_grid
from paddle_qb.stragglers.plan.replan import Plan, rearrange, reassign
from paddle_qb.stragglers.probes.layout import (
    LOCKSTEP_AXES,
    gather_layout,
    groups_by_axis,
    members_on,
)

_NOISE = 1.05  # ranks within this ratio of their peers count as equal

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
    """Splits the global batch by speed. Every rank calls it, between two steps.

    Args:
        seconds: this rank's own time for one micro-batch, forward and backward, without waiting.
        micro_batches: how many the global batch has, over all replicas.
        pipeline: what `fleet.distributed_model` made of a `PipelineLayer`. It is set to run this
            share and to weigh its own loss, so that `loss_weight` is not needed.
        layers: the layers that each stage has now. If given, `Share.after_restart` is planned.
        memory_limit: a rank's memory, which that plan must not exceed.
        layer_memory: a layer's weights, gradients and optimizer state, in the same unit.
        activation_memory: what a layer keeps of one micro-batch.
    """
    memory = Memory.if_given(memory_limit, layer_memory, activation_memory)
    engine = None if pipeline is None else _engine(pipeline)
    layout = gather_layout(groups_by_axis())
    job = _job(from_every_rank((float(seconds), micro_batches)), layout, layers, memory)
    # Machines may round differently, and replicas that disagreed would skip or repeat samples.
    now, after_restart = on_rank_0(
        lambda: (reassign(job), None if layers is None else rearrange(job))
    )
    replica = int(np.argwhere(job.ranks == dist.get_rank())[0, 0])
    first = sum(now.micro_batches[:replica])
    share = Share(
        micro_batches=range(first, first + now.micro_batches[replica]),
        loss_weight=job.replicas / micro_batches,  # gradients are averaged over the replicas
        now=now,
        after_restart=after_restart,
    )
    if engine:
        _apply(share, engine)
    return share


def _job(
    reports: list[tuple[float, int]],
    layout: RankLayout,
    layers: Sequence[int] | None,
    memory: Memory | None,
) -> Job:
    """Every rank checks every report, so that all raise together and none is left waiting."""
    total = reports[0][1]
    for rank, (own, count) in enumerate(reports):
        if not 0 < own < math.inf:
            raise ValueError(f"seconds must be positive, but rank {rank} gave {own}")
        if not isinstance(count, numbers.Integral) or count != total:
            raise ValueError(
                "micro_batches is the global batch's count, one whole number for all ranks, but "
                f"rank {rank} gave {count!r}" + (f" and rank 0 gave {total}" if rank else "")
            )
    tied = [group.tolist() for group in members_on(layout, (PIPELINE, *LOCKSTEP_AXES))]
    ranks = replica_grid(layout.stage.tolist(), tied)
    seconds = np.array([own for own, _ in reports])[ranks]
    usual = np.array([lower_median(seconds[:, stage]) for stage in range(ranks.shape[1])])
    ratios = zip(ranks.ravel().tolist(), (seconds / usual[:, None]).ravel().tolist(), strict=True)
    return Job(
        ranks=ranks,
        slowness={rank: ratio for rank, ratio in ratios if not 1 / _NOISE < ratio < _NOISE},
        hosts=dict(enumerate(map(str, layout.hosts))),
        stage_seconds=usual,
        layers=[1] * len(usual) if layers is None else list(layers),
        micro_batches=total,
        memory=memory,
    )


def _engine(pipeline: Any) -> PipelineEngine:
    if not hasattr(pipeline, "forward_backward_pipeline"):
        raise ValueError(
            "pipeline must be what fleet.distributed_model returns for a PipelineLayer, "
            f"not a {type(pipeline).__name__}"
        )
    engine = PipelineEngine(pipeline)
    if engine.is_interleaved:
        raise ValueError("micro-batches cannot be reassigned in an interleaved pipeline")
    if option := next(filter(engine.is_on, _NEEDS_EVEN_SHARES), None):
        raise ValueError(f"micro-batches cannot be reassigned while pp_configs.{option} is on")
    return engine


def _apply(share: Share, engine: PipelineEngine) -> None:
    count = engine.pipeline.accumulate_steps = len(share.micro_batches)
    for name in ("forward_hooks", "backward_hooks"):
        if hooks := getattr(engine.pipeline, name, None):
            hooks.set_hooks_capacity(count)
    # The engine divides by its own count, which would give a short share too much weight.
    weight = count * share.loss_weight
    engine.map_losses(lambda old: _Weighted(old.loss if type(old) is _Weighted else old, weight))


@dataclass(frozen=True)
class _Weighted:
    loss: Callable[..., Any]
    weight: float

    def __call__(self, *arguments: Any) -> Any:
        return self.loss(*arguments) * self.weight
