"""All of one rank's probes, and the gather that makes a table of their readings.

A probe must never stop a job. If one fails, it warns and its reading is unknown, but its rank still
joins every collective.
"""

import atexit
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb.balance.stats import StepStats
from paddle_qb.log import warn_on_error
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.stragglers.detect.corruption import SdcCheck
from paddle_qb.stragglers.detect.timings import (
    DATA,
    GC,
    OTHER_AXIS,
    OWN_PHASES,
    UNCOUNTED,
    RankLayout,
    Timings,
    gradient_axis,
    own_work_and_waits,
)
from paddle_qb.stragglers.probes import sdc
from paddle_qb.stragglers.probes.collective_timing import CollectiveProbe
from paddle_qb.stragglers.probes.gpu_clock import GpuProbe
from paddle_qb.stragglers.probes.layout import gather_layout, groups_by_axis
from paddle_qb.stragglers.probes.pass_timing import PassProbe, hook_first_leaf
from paddle_qb.stragglers.probes.stopwatch import Stopwatch

_READINGS = ("tokens", "expert_load", "gpu_clock", "throttle")


@dataclass
class TrainingProgress:
    """What remedies can read and request, from the first step until the callback closes."""

    model: paddle.nn.Layer
    layout: RankLayout
    stopwatch: Stopwatch
    step: int = 0
    """The last step that ended."""
    check_requested: bool = False
    """If set on all ranks, each step ends in a gather and, if enabled, an SDC check."""
    on_close: ExitStack = field(default_factory=ExitStack)

    @property
    def is_waiting(self) -> bool:
        """Whether the training thread is inside a collective or a transfer."""
        return self.stopwatch.phase not in (*OWN_PHASES, UNCOUNTED)

    def tick_in_evaluation(self) -> None:
        """Keep the heartbeat going in evaluation, which ends no step and may bypass the wrapper."""
        with warn_on_error("a heartbeat in evaluation"):
            self.on_close.callback(hook_first_leaf(self.model, self.stopwatch.tick).remove)


class _Step(NamedTuple):
    number: int
    tokens: float | paddle.Tensor | None
    stats: StepStats | None


class Recorder:
    """One rank's probes. Creating it is a collective. It reads the device only in a gather."""

    def __init__(self, model: paddle.nn.Layer, local_experts: Sequence[int] | None) -> None:
        self._groups = groups_by_axis()
        self._layout = gather_layout(self._groups)
        self.check_is_due = False
        self.gather_cost = math.nan
        """The seconds that the previous gather took, on the rank that waited least in it."""
        self._gather_began = self._gather_took = math.nan
        self._local_experts = local_experts
        self._steps: list[_Step] = []
        self._checksums: dict[str, int] | None = None
        self._gpu = GpuProbe(paddle.get_device())
        self.stopwatch = Stopwatch()
        axis = gradient_axis(self._layout)
        self.passes = PassProbe(model, self.stopwatch, axis, self._sum_weights_if_due)
        self.progress = TrainingProgress(model, self._layout, self.stopwatch)
        for probe in (self.stopwatch, self.passes, CollectiveProbe(self.stopwatch, self._groups)):
            self.progress.on_close.callback(probe.close)
        # A hook or thread that outlives the interpreter keeps the job's store from shutting down,
        # and its server crashes the process if a peer leaves just then.
        atexit.register(self.close)

    @property
    def steps_held(self) -> int:
        return len(self._steps)

    def end_step(
        self, step: int, tokens: float | paddle.Tensor | None, stats: StepStats | None
    ) -> None:
        self.progress.step = step
        self.stopwatch.end_step()
        self.passes.end_step()
        self._steps.append(_Step(step, tokens, stats))

    def gather(self) -> Timings:
        """Gather every rank's steps since the last gather. Every rank must call this."""
        gpu = self._gpu.read()  # first, while the GPU is still busy
        steps, self._steps = self._steps, []
        timed = self.stopwatch.take_steps()
        # The wait for the device above is not part of the gather's cost.
        self._gather_began = time.perf_counter()
        names = [*OWN_PHASES, *self._groups, OTHER_AXIS]
        mine = [
            [
                *(spent.get(name, 0 if spent else math.nan) for name in names),
                *self._work(step),
                *gpu,
                self._gather_took,
            ]
            for step, spent in zip(steps, timed, strict=True)
        ]
        *tables, took = _gather_arrays(np.array(mine, np.float32)).transpose(2, 1, 0)
        self.gather_cost = float(took.min())
        spent = dict(zip(names, tables, strict=False))
        readings = zip(_READINGS, tables[len(names) :], strict=True)
        seconds, waits = own_work_and_waits(spent, self._layout)
        return Timings(
            np.array([step.number for step in steps], np.int64),
            self._layout,
            seconds,
            data=spent[DATA],
            gc=spent[GC],
            waits=waits,
            **{name: table for name, table in readings if not np.isnan(table).all()},
        )

    def end_gather(self, *, checked: bool) -> None:
        """Record the gather's cost, unless it included an SDC check, which has its own interval."""
        self._gather_took = math.nan if checked else time.perf_counter() - self._gather_began

    def gather_checks(self) -> dict[int, SdcCheck]:
        """Gather every rank's SDC check (a collective). A test that cannot run counts as passed."""
        self._sum_weights_if_due()
        checksums, self._checksums = self._checksums or {}, None
        computed_right = reduced_right = True
        with warn_on_error("the SDC check of a matrix product"):
            computed_right = sdc.computes_right()
        with warn_on_error("the SDC check of an all-reduce"):
            reduced_right = sdc.reduces_right()
        return dict(enumerate(from_every_rank(SdcCheck(checksums, computed_right, reduced_right))))

    def close(self) -> None:
        atexit.unregister(self.close)
        with warn_on_error("removing the probes"):
            self.progress.on_close.close()

    def _sum_weights_if_due(self) -> None:
        """Checksum the weights if a check is due.

        The best time is after backward, when replicas must agree. Sharding may share an update
        late.
        """
        if self.check_is_due and self._checksums is None:
            phase, self._checksums = self.stopwatch.switch(UNCOUNTED), {}
            with warn_on_error("the SDC check of the weights"):
                self._checksums = sdc.replica_checksums(self.progress.model, self._groups)
            self.stopwatch.switch(phase)

    def _work(self, step: _Step) -> tuple[float, float]:
        """The tokens, and the load on this rank's experts."""
        tokens = load = math.nan
        stats = step.stats if step.stats is not None and step.stats.names else None
        with warn_on_error("counting the tokens"):
            if step.tokens is not None:
                tokens = float(step.tokens)
            elif stats:
                tokens = float(stats.local_tokens.max())
        with warn_on_error("counting the load of local_experts"):
            if stats and self._local_experts is not None:
                load = sum(layer[list(self._local_experts)].sum() for layer in stats.load)
            elif stats and (ep := self._groups.get("ep")):
                pairs = zip(stats.load, stats.slots, strict=True)
                by_slot = (layer if slots is None else layer[slots] for layer, slots in pairs)
                load = sum(np.array_split(layer, ep.nranks)[ep.rank].sum() for layer in by_slot)
        return tokens, load


def _gather_arrays(mine: np.ndarray) -> np.ndarray:
    """[...] -> [ranks, ...], in one collective."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return mine[None]
    everyone = paddle.empty([ranks * mine.size], mine.dtype)
    dist.stream.all_gather(everyone, paddle.to_tensor(mine.ravel()))
    return everyone.numpy().reshape(ranks, *mine.shape)
