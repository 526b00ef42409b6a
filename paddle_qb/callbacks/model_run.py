"""What the balancing callback remembers of one model from step to step."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddle.distributed.communication.group import Group

from paddle_qb.balance import agreement, faults
from paddle_qb.balance.ep_loads import MicroBatchLoads, sum_in_group
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.stats import ExpertParallel, StepRecord, StepStats
from paddle_qb.balance.update.step import Updater
from paddle_qb.parallel.groups import expert_parallel_group, token_groups

# Log steps alone would give a short run too few micro-batches to fit a placement. So its first
# steps keep theirs too, on the device, until the next log step.
_EARLY_STEPS = 50
_MOST_STEPS_HELD = 9


class Settings(NamedTuple):
    group: Group | None
    log_every: int
    expert_parallel: int | None
    max_rerouted: float | None


class EarlySteps:
    """The first steps between log steps, as stats that have micro-batches.

    Attributes:
        ready: for the run log, the steps whose loads the last update completed.
    """

    def __init__(self) -> None:
        self.ready: list[tuple[int, StepStats]] = []
        self._held: deque[tuple[int, StepStats, MicroBatchLoads]] = deque(maxlen=_MOST_STEPS_HELD)
        self._steps = 0

    def begin_step(self) -> bool:
        """Whether the step is early. It counts calls, because all ranks agree on those."""
        self.ready, self._steps = [], self._steps + 1
        return self._steps <= _EARLY_STEPS

    def hold(self, step: int, stats: StepStats, loads: MicroBatchLoads) -> None:
        self._held.append((step, stats, loads))

    def release(self) -> list[MicroBatchLoads]:
        """Make the held steps `ready`. The caller sums their loads, if there is an EP group."""
        held = [self._held.popleft() for _ in range(len(self._held))]
        self.ready = [(step, stats) for step, stats, _ in held]
        return [loads for _, _, loads in held]


class ModelRun:
    """Numbers, checks and reviews the steps of one set of routed layers.

    A run is identified by its layers and not by their model, since a slice such as
    `model.layers[1:]` is a new model at every step.
    """

    def __init__(
        self, layers: Mapping[str, RoutedLayer], settings: Settings, last_step: int | None
    ) -> None:
        self.layers = layers
        self.updater = Updater(layers, settings.group)
        self.early = EarlySteps()
        self.last_step = last_step
        self.reviewed_step = 0
        self._settings = settings
        self._record: StepRecord | None = None
        self._watch = faults.FaultWatch(layers)
        self._ranks_agree = False
        for layer in self.updater.places:  # with the shadows
            layer.counter.has_callback = True

    def is_of(self, layers: Mapping[str, RoutedLayer]) -> bool:
        return list(self.layers.items()) == list(layers.items())

    def shares_layers_with(self, other: ModelRun) -> bool:
        return self is other or not set(self.layers.values()).isdisjoint(other.layers.values())

    def next_step(self, *, is_needed: bool) -> int:
        """The next step's number. Continuing from a checkpoint takes one read from the device."""
        if self.last_step is not None:
            return self.last_step + 1
        if not is_needed and self._expert_parallel()[0].ranks == 1:
            return 1
        estimators = filter(None, (layer.estimator for layer in self.layers.values()))
        return 1 + max((each.state["steps"].item() for each in estimators), default=0)

    def is_log_step(self, step: int) -> bool:
        """Whether a multiple of `log_every` has been reached, even if the steps skipped it."""
        last, every = self.last_step, self._settings.log_every
        before = step - 1 if last is None or last >= step else last
        return step // every > before // every

    def check_start(self, step: int) -> bool:
        """Check layers that are new or were loaded. Returns whether there were any."""
        if not self._ranks_agree:
            self._require_agreement(step)
        unchecked = {name: each for name, each in self.layers.items() if each.needs_check}
        for name, layer in unchecked.items():
            faults.check_start(name, layer)
        return bool(unchecked)

    def update(
        self,
        step: int,
        *,
        skipped: bool | paddle.Tensor,
        frozen: bool,
        is_log_step: bool,
        has_log: bool,
    ) -> StepStats:
        layers, (expert_parallel, group) = self.layers, self._expert_parallel()
        micro_batches = None
        # Under EP, another rank may have a log though this one has none.
        is_early = self.early.begin_step() and (has_log or group is not None)
        if is_log_step or is_early:
            micro_batches = MicroBatchLoads([each.counter for each in layers.values()])
        cap = self._settings.max_rerouted or 1.0
        outputs = self.updater.step(skipped=skipped, frozen=frozen, max_rerouted=cap)
        warn = functools.partial(faults.warn_of_faults, layers)
        record = StepRecord(outputs, self.updater.places, warn)
        self.last_step, self._record = step, record
        self._watch.note_step(frozen=frozen)
        stats = StepStats(layers, record, micro_batches, expert_parallel)
        if micro_batches and not is_log_step:
            self.early.hold(step, stats, micro_batches)
            if group is None:  # There is no sum to wait for.
                self.early.release()
            return StepStats(layers, record, None, expert_parallel)
        if micro_batches and group is not None:
            # If only one rank has loaded a checkpoint, its log steps differ. This raises on every
            # rank that would otherwise wait for it.
            agreement.require_one_bias(layers, record)
            sum_in_group(group, [*self.early.release(), micro_batches])
        return stats

    def review(self) -> str | None:
        """Read the last step from the device. Returns a fault that must stop the job, if any."""
        self.reviewed_step = self.last_step or 0
        if not self._record:
            return None
        agreement.require_one_bias(self.layers, self._record)
        return self._watch.review(self._record)

    def note_load(self) -> None:
        """Warn now of any fault from before the load, and reset the fault counts."""
        if self._record:
            self._record.read("summary")
        self.updater.forget()
        self._watch = faults.FaultWatch(self.layers)
        self.last_step = self._record = None

    def _expert_parallel(self) -> tuple[ExpertParallel, Group | None]:
        layers, assumed = self.layers.values(), self._settings.expert_parallel
        group = next((each.expert_group for each in layers if each.expert_group), None)
        group = group or expert_parallel_group()
        if group is None:
            return ExpertParallel(assumed or 1, is_assumed=assumed is not None), None
        if assumed not in (None, group.nranks):
            raise ValueError(
                f"expert_parallel={assumed}, but this job's EP group has {group.nranks} ranks: "
                "leave the option out"
            )
        return ExpertParallel(group.nranks, is_assumed=False), group

    def _require_agreement(self, step: int) -> None:
        settings: dict[str, Any] = {"max_rerouted": self._settings.max_rerouted}
        if self._expert_parallel()[1]:  # whose ranks must have the same log steps
            settings |= {"log_every": self._settings.log_every, "the step": step}
        # TP ranks hold the same routers, whether or not they are summed over.
        peers = token_groups(sequence_parallel=True, group=self._settings.group)
        agreement.require_agreement(self.layers, settings, [each.group for each in peers])
        self.updater.groups()
        self._ranks_agree = True
