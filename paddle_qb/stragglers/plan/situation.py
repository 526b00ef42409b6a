"""Turns a diagnosis, and assumptions about what it cannot know, into a job to plan for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_qb.placement.forecast import Forecast, TooLittleData, forecast
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis, Finding
from paddle_qb.stragglers.detect.peers import Comparison, Load
from paddle_qb.stragglers.detect.timings import ANY_AXIS, PIPELINE, RankLayout, Timings
from paddle_qb.stragglers.plan.job import Job, Memory, even_split, lower_median, replica_grid
from paddle_qb.stragglers.plan.replan import current_plan
from paddle_qb.stragglers.plan.schedule import StageTimes, one_f_one_b, predict

_LINK_CAUSES = (Cause.SLOW_LINK, Cause.LINK_JITTER, Cause.ASYMMETRIC_TOPOLOGY)
_LAYERS_A_STAGE = 8
_MICRO_BATCHES_A_REPLICA = 8
_RECENT_STEPS = 50
_MOST_REPLAYED = 256  # micro-batches; by then a pipeline is steady
_DP_AXES = ("dp", "sharding")  # They sync once a step; other axes sync in every pass.


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """The flags of `paddle-qb plan`. A value of None is measured if possible, or else guessed."""

    remaining_steps: int = 10_000
    restart_seconds: float = 600.0
    spares: int = 0
    host_trainer: bool = False
    tensor_parallel: int = 1
    micro_batches: int | None = None
    layers: Sequence[int] | None = None
    link_delays: Sequence[float] | None = None
    all_reduce_seconds: float | None = None
    max_in_flight: int | None = None
    memory: Memory | None = None


class Unevenness(NamedTuple):
    """The seconds that one kind of work adds to a step."""

    now: float = 0.0
    at_best: float = 0.0
    predicted: Forecast | str = "The loads of single experts are not known."
    """For experts: what a placement would do, or why that is unknown."""


class Situation:
    """A job as it runs at the last step measured."""

    def __init__(self, diagnosis: Diagnosis, assumptions: Assumptions, run: Path | None = None):
        timings = diagnosis.timings
        if timings is None or not (timings.seconds > 0).any():
            raise ValueError("there are no timings to plan from")
        self.diagnosis, self.timings, self.run = diagnosis, timings, run
        self.lasting = [one for one in diagnosis.findings if one.recovered_step is None]
        self._traced = diagnosis.details.get("replay", {})
        ranks = _rank_grid(timings.layout, assumptions.tensor_parallel)
        self.assumed = self._filled_in(assumptions, timings, *ranks.shape[:2])
        assert self.assumed.micro_batches and self.assumed.layers
        slowness = self._slowness()
        self.job = Job(
            ranks=ranks,
            slowness=slowness,
            hosts=dict(zip(timings.ranks.tolist(), timings.layout.hosts, strict=True)),
            stage_seconds=_healthy_work(timings, slowness)
            * len(ranks)
            / self.assumed.micro_batches,
            layers=self.assumed.layers,
            micro_batches=self.assumed.micro_batches,
            memory=assumptions.memory,
            forward_share=self._traced.get("forward_share", Job.forward_share),
            assigns_evenly=assumptions.host_trainer or self.interleaved,
        )

    @property
    def interleaved(self) -> bool:
        return self._traced.get("chunks", 1) > 1

    @cached_property
    def pass_seconds(self) -> float:
        """The part of a step that re-planning changes: forward and backward passes."""
        return current_plan(self.job).seconds

    @cached_property
    def slowest_pipeline(self) -> StageTimes:
        job = self.job
        pipelines = job.group_slowness(job.ranks) * job.stage_seconds
        work = max(pipelines, key=lambda seconds: (seconds.max(), seconds.sum()))
        forward, delays = work * job.forward_share, self.assumed.link_delays or []
        return StageTimes(forward.tolist(), (work - forward).tolist(), delays)

    @property
    def link_seconds(self) -> float:
        """What the pipeline's links add to a step."""
        times, count = self.slowest_pipeline, min(self.job.even_share, _MOST_REPLAYED)
        if not any(times.link_delays):
            return 0.0
        orders = one_f_one_b(times.stages, count)
        instant = replace(times, link_delays=[0.0] * len(times.link_delays))
        real, ideal = (predict(orders, its, overlap=False).seconds for its in (times, instant))
        return (real - ideal) * self.job.even_share / count

    @property
    def bad_nics(self) -> list[Finding]:
        return [finding for finding in self.with_cause(*_LINK_CAUSES) if finding.bad_worker]

    @property
    def nic_seconds(self) -> float:
        """What the worst bad NIC adds to a step."""
        return self.pass_seconds * (max([1, *(one.size or 1 for one in self.bad_nics)]) - 1)

    @cached_property
    def step_seconds(self) -> float:
        transfers = self.link_seconds + (self.assumed.all_reduce_seconds or 0) + self.nic_seconds
        uneven = sum(one.now for one in self.uneven.values())
        return max(self.pass_seconds + transfers + uneven, self._traced.get("traced_seconds", 0))

    @cached_property
    def uneven(self) -> dict[Cause, Unevenness]:
        if not self.with_cause(Cause.UNEVEN_TOKENS, Cause.UNEVEN_EXPERTS):
            return {}
        if "evened_seconds" in self._traced:
            lost = self._traced["replayed_seconds"] - self._traced["evened_seconds"]
            return {Cause.UNEVEN_TOKENS: Unevenness(lost)}
        loads = (load for load in Comparison(self.timings).loads if self.with_cause(load.cause))
        return {load.cause: self._unevenness(load) for load in loads}

    def _unevenness(self, load: Load) -> Unevenness:
        work = np.exp(load.work()[-_RECENT_STEPS:])
        extra = self.pass_seconds * (work / lower_median(work) - 1)
        measured = Unevenness(float(extra.max(axis=1).mean()), float(extra.mean()))
        if load.cause is Cause.UNEVEN_TOKENS or self.run is None:
            return measured
        try:
            placed = forecast(self.run, quick=True, progress=True)
        except TooLittleData as error:
            return measured._replace(predicted=str(error))
        # Each micro-batch waits for its own busiest rank, which a step's totals may not show.
        experts = self.pass_seconds * min(load.share.best, 1)
        now = max(measured.now, experts * (placed.overall_now - 1))
        return Unevenness(now, now - experts * (placed.overall_now - placed.overall_placed), placed)

    def with_cause(self, *causes: Cause) -> list[Finding]:
        return [finding for finding in self.lasting if finding.cause in causes]

    def _slowness(self) -> dict[int, float]:
        """The slowness that less work would reduce. That excludes links and garbage collection."""
        fixed = (*_LINK_CAUSES, Cause.GARBAGE_COLLECTION, Cause.CORRUPTION)
        named = (one for one in self.lasting if one.bad_worker and one.cause not in fixed)
        speeds = {rank: self.diagnosis.speed.get(rank) for one in named for rank in one.ranks}
        return {rank: 1 / speed for rank, speed in speeds.items() if speed and speed < 1}

    def _filled_in(
        self, given: Assumptions, timings: Timings, replicas: int, stages: int
    ) -> Assumptions:
        layers = given.layers or [_LAYERS_A_STAGE * stages]
        delays = given.link_delays or self._traced.get("link_delays", [0.0] * (stages - 1))
        if len(delays) != stages - 1:
            raise ValueError(f"{stages} stages have {stages - 1} link delays, not {len(delays)}")
        all_reduce = given.all_reduce_seconds
        if all_reduce is None:
            all_reduce = self._traced.get("all_reduce_seconds") or _all_reduce_seconds(timings)
        return replace(
            given,
            micro_batches=given.micro_batches
            or self._traced.get("micro_batches", _MICRO_BATCHES_A_REPLICA * replicas),
            layers=even_split(layers[0], stages) if len(layers) == 1 else layers,
            link_delays=delays,
            all_reduce_seconds=all_reduce,
            max_in_flight=given.max_in_flight or (None if given.memory else stages),
        )


def _rank_grid(layout: RankLayout, tensor_parallel: int) -> np.ndarray:
    stages = list(layout.stages().values())
    if len(sizes := {len(columns) for columns in stages}) > 1:
        raise ValueError(f"a plan needs stages of one size, not of {sorted(sizes)} ranks")
    if layout.groups.keys() - {ANY_AXIS} and (PIPELINE in layout.groups or len(stages) == 1):
        if tensor_parallel > 1:
            raise ValueError("--tensor-parallel is for a CSV: this source knows its ranks' groups")
        axes = [axis for axis in layout.groups if axis not in _DP_AXES]
        tied = [group.tolist() for axis in axes for group in layout.members(axis)]
        return layout.ranks[replica_grid(layout.stage.tolist(), tied)]
    if len(stages[0]) % tensor_parallel:
        raise ValueError(
            f"a stage's {len(stages[0])} ranks make no tensor-parallel groups of {tensor_parallel}"
        )
    # In Paddle's default order, a stage's ranks count up through each replica in turn.
    return layout.ranks[np.reshape(stages, (len(stages), -1, tensor_parallel))].swapaxes(0, 1)


def _healthy_work(timings: Timings, slowness: dict[int, float]) -> np.ndarray:
    """[stages]: the seconds of a step's own work on a healthy rank, in recent steps."""
    work = []
    for stage, columns in timings.layout.stages().items():
        pace = [slowness.get(rank, 1.0) for rank in timings.ranks[columns].tolist()]
        seconds = timings.seconds[:, columns] / pace
        recent = seconds[(seconds > 0).any(axis=1)][-_RECENT_STEPS:]
        if not len(recent):
            raise ValueError(f"stage {stage} has no timings to plan from")
        work.append(lower_median(recent[recent > 0]))
    return np.array(work)


def _all_reduce_seconds(timings: Timings) -> float | None:
    """The last rank to arrive waits for nobody, so a group's shortest wait is the transfer."""
    axes = [axis for axis in _DP_AXES if axis in timings.waits and axis in timings.layout.groups]
    total = 0.0
    for axis in axes:
        waits = timings.waits[axis][-_RECENT_STEPS:]
        shortest = np.array([waits[:, group].min(axis=1) for group in timings.layout.members(axis)])
        if (shortest > 0).any():
            total += lower_median(shortest[shortest > 0])
    return total or None
