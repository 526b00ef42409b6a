"""All of one rank's probes, and the gather that makes a table of their readings."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb.balance.stats import StepStats
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.stragglers.detect.corruption import Check
from paddle_qb.stragglers.detect.timings import (
    DATA,
    GC,
    OTHER_AXIS,
    OWN_PHASES,
    UNCOUNTED,
    Timings,
    gradient_axis,
    own_work_and_waits,
)
from paddle_qb.stragglers.probes import integrity, place
from paddle_qb.stragglers.probes.clocks import device_clock
from paddle_qb.stragglers.probes.collectives import CollectiveProbe
from paddle_qb.stragglers.probes.gpu import GpuProbe
from paddle_qb.stragglers.probes.passes import PassProbe
from paddle_qb.stragglers.probes.stopwatch import Stopwatch

_READINGS = ("tokens", "expert_load", "gpu_clock", "throttle")


class _Step(NamedTuple):
    number: int
    tokens: float | paddle.Tensor | None
    stats: StepStats | None


class Recorder:
    """Making one is a collective. Nothing is read from the device between gathers."""

    def __init__(self, model: paddle.nn.Layer, local_experts: Sequence[int] | None) -> None:
        self._groups = place.groups_by_axis()
        self.layout = place.gather_layout(self._groups)
        self.check_is_due = False
        self.gather_cost = math.nan
        """The seconds of the gather before the latest, on the rank that waited least in it."""
        self._gather_began = self._gather_took = math.nan
        self._model = model
        self._local_experts = local_experts
        self._steps: list[_Step] = []
        self._checksums: dict[str, int] | None = None
        self._gpu = GpuProbe(paddle.get_device())
        self.stopwatch = Stopwatch(device_clock())
        axis = gradient_axis(self.layout)
        self.passes = PassProbe(model, self.stopwatch, axis, self._after_backward)
        self._collectives = CollectiveProbe(self.stopwatch, self._groups)

    @property
    def steps_held(self) -> int:
        return len(self._steps)

    def end_step(
        self, step: int, tokens: float | paddle.Tensor | None, stats: StepStats | None
    ) -> None:
        self.stopwatch.end_step()
        self.passes.end_step()
        self._steps.append(_Step(step, tokens, stats))

    def gather(self) -> Timings:
        """A collective: every rank's steps since the last one."""
        gpu = self._gpu.read()  # first, while the GPU is still busy
        steps, self._steps = self._steps, []
        laps = self.stopwatch.take_steps()
        self._gather_began = time.perf_counter()  # Waiting for the device's own work is no cost.
        names = [*OWN_PHASES, *self._groups, OTHER_AXIS]
        mine = [
            [
                *(spent.get(name, 0 if spent else math.nan) for name in names),
                *self._work(step),
                *gpu,
                self._gather_took,
            ]
            for step, spent in zip(steps, laps, strict=True)
        ]
        *tables, took = _gather_arrays(np.array(mine, np.float32)).transpose(2, 1, 0)
        self.gather_cost = float(took.min())
        spent = dict(zip(names, tables, strict=False))
        readings = zip(_READINGS, tables[len(names) :], strict=True)
        seconds, waits = own_work_and_waits(spent, self.layout)
        return Timings(
            np.array([step.number for step in steps], np.int64),
            self.layout,
            seconds,
            data=spent[DATA],
            gc=spent[GC],
            waits=waits,
            **{name: table for name, table in readings if not np.isnan(table).all()},
        )

    def end_gather(self, *, checked: bool) -> None:
        """The verdict has arrived. A check has an interval of its own, so its time says nothing."""
        self._gather_took = math.nan if checked else time.perf_counter() - self._gather_began

    def gather_checks(self) -> dict[int, Check]:
        """A collective: every rank's check for corruption."""
        checksums, self._checksums = self._checksums, None
        if checksums is None:
            checksums = integrity.replica_checksums(self._model, self._groups)
        mine = Check(checksums, integrity.computes_right(), integrity.reduces_right())
        return dict(enumerate(from_every_rank(mine)))

    def close(self) -> None:
        self._collectives.close()
        self.passes.close()
        self.stopwatch.close()

    def _after_backward(self) -> None:
        """The one moment when replicas must agree: sharding may spread an update only later."""
        if self.check_is_due and self._checksums is None:
            phase = self.stopwatch.switch(UNCOUNTED)
            self._checksums = integrity.replica_checksums(self._model, self._groups)
            self.stopwatch.switch(phase)

    def _work(self, step: _Step) -> tuple[float, float]:
        """The tokens, and the load on this rank's experts."""
        tokens = math.nan if step.tokens is None else float(step.tokens)
        if step.stats is None or not step.stats.names:
            return tokens, math.nan
        if step.tokens is None:
            tokens = float(step.stats.local_tokens.max())
        if self._local_experts is not None:
            experts = min(map(len, step.stats.load))
            if not all(0 <= expert < experts for expert in self._local_experts):
                raise ValueError(f"local_experts must lie in [0, {experts}): {self._local_experts}")
            return tokens, sum(load[list(self._local_experts)].sum() for load in step.stats.load)
        if group := self._groups.get("ep"):
            shares = (np.array_split(load, group.nranks)[group.rank] for load in step.stats.load)
            return tokens, sum(share.sum() for share in shares)
        return tokens, math.nan


def _gather_arrays(mine: np.ndarray) -> np.ndarray:
    """[...] -> [ranks, ...]."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return mine[None]
    everyone = paddle.empty([ranks * mine.size], mine.dtype)
    dist.stream.all_gather(everyone, paddle.to_tensor(mine.ravel()))
    return everyone.numpy().reshape(ranks, *mine.shape)
