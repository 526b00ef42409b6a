"""The callback that finds stragglers while a job trains."""

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_qb.balance.discovery import routed_layers
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.integrations import trainer
from paddle_qb.parallel.objects import from_rank_0, on_rank_0, require_same
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.detect.timings import DATA
from paddle_qb.stragglers.online import SHORTEST_INTERVAL, OnlineAnalysis
from paddle_qb.stragglers.probes.recorder import Recorder, TrainingProgress

Listener = Callable[[int, Diagnosis], object]


class StragglerCallback(TrainerHooks):
    """Give it to a Trainer, or call `step` in your own loop. Every rank must run it.

    Args:
        log_dir: keep the timings in this run folder, for `paddle-qb stragglers` and `report`.
        balancing: the balancing callback, whose stats give each rank's tokens and expert load.
            In a Trainer, it is found automatically.
        local_experts: the experts that live on this rank, if fleet's `ep` group does not say.
        every: the steps between two gathers, each of which waits for the device. By default, as
            few as keep their cost near 0.15% of the time.
        check_every: the steps between two checks for silent data corruption (SDC); None for none.

    Attributes:
        diagnosis: the findings that still last and each rank's speed, as of the last gather. It is
            the same on every rank.
    """

    def __init__(
        self,
        *,
        log_dir: str | Path | None = None,
        balancing: QuantileBalancingCallback | None = None,
        local_experts: Sequence[int] | None = None,
        every: int | None = None,
        check_every: int | None = 500,
    ) -> None:
        for name, steps in (("every", every), ("check_every", check_every)):
            if steps is not None and not (isinstance(steps, int) and steps >= 1):
                raise ValueError(f"{name} must be a whole number of steps or None, not {steps!r}")
        if local_experts is not None and not _are_experts(local_experts):
            raise ValueError(f"local_experts must be a list of expert ids, not {local_experts!r}")
        self.diagnosis = Diagnosis()
        self.progress: TrainingProgress | None = None  # for the remedies
        self._analysis = OnlineAnalysis(log_dir)
        self._balancing = balancing
        self._local_experts = local_experts
        self._every = every
        self._interval = every or SHORTEST_INTERVAL
        self._check_every = check_every
        self._listeners: list[Listener] = []
        self._recorder: Recorder | None = None
        self._step = 0
        self._batch_tokens: int | None = None

    def step(
        self,
        model: paddle.nn.Layer,
        *,
        step: int | None = None,
        tokens: float | paddle.Tensor | None = None,
    ) -> Diagnosis | None:
        """Call it last in each step. It returns the new `diagnosis` if it gathered, or else None.

        The first call only starts the probes.

        Args:
            step: this step's number. By default it counts from 1, so pass it if you may resume.
            tokens: how many this rank worked on in the step.
        """
        self._step = self._step + 1 if step is None else step
        recorder, gathered = self._recorder, False
        if recorder is None:
            settings = {"every": self._every, "check_every": self._check_every, "step": self._step}
            require_same("StragglerCallback's settings", settings)
            self._check_local_experts(model)
            on_rank_0(lambda: self._analysis.open_log(self._step))
            recorder = self._recorder = Recorder(model, self._local_experts)
            self.progress = recorder.progress
        else:
            if dist.get_rank() == 0:
                self._analysis.open_log(self._step)
            stats = self._balancing.stats if self._balancing else None
            recorder.end_step(self._step, tokens, stats)
            requested = recorder.progress.check_requested
            check = recorder.check_is_due = self._is_check(self._step, requested)
            if gathered := check or requested or recorder.steps_held >= self._interval:
                self._gather(recorder, check=check)
                for listener in self._listeners:
                    listener(self._step, self.diagnosis)
                recorder.stopwatch.restart()
        recorder.check_is_due = self._is_check(self._step + 1, recorder.progress.check_requested)
        return self.diagnosis if gathered else None

    def subscribe(self, listener: Listener) -> None:
        """Call `listener(step, diagnosis)` after each gather of `step`. It may run collectives."""
        self._listeners.append(listener)

    def close(self) -> None:
        """Gather the last steps and remove the probes. A Trainer does this when training ends."""
        recorder, self._recorder, self.progress = self._recorder, None, None
        if recorder is not None:
            recorder.close()
            failing = sys.exc_info()[0] is not None  # Then the other ranks may never gather.
            if recorder.steps_held and not failing:
                self._gather(recorder, check=False)
        self._analysis.close()

    def on_train_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        if self._balancing is None and (caller := trainer.calling_trainer()):
            for callback in trainer.callbacks_of(caller.trainer):
                if isinstance(callback, QuantileBalancingCallback):
                    self._balancing = callback
        if "model" in kwargs:
            self._check_local_experts(kwargs["model"])

    def on_load_data_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        if self._recorder:
            self._recorder.passes.begin_forward()
        inputs = kwargs.get("inputs")
        if isinstance(inputs, Mapping) and hasattr(inputs.get("input_ids"), "shape"):
            self._batch_tokens = (self._batch_tokens or 0) + math.prod(inputs["input_ids"].shape)

    def on_substep_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        if self._recorder:
            self._recorder.stopwatch.switch(DATA)

    def on_step_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        tokens, self._batch_tokens = self._batch_tokens, None
        self.step(kwargs["model"], step=getattr(state, "global_step", None), tokens=tokens)

    def on_log(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        """Logging, saving and evaluating come between two steps, and belong to neither."""
        if self._recorder and self._batch_tokens is None:
            self._recorder.stopwatch.restart()

    on_save = on_save_hf = on_evaluate = on_log

    def on_train_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        self.close()

    def _check_local_experts(self, model: paddle.nn.Layer) -> None:
        if self._balancing and self._local_experts is not None:
            for name, layer in routed_layers(model).items():
                if max(self._local_experts, default=0) >= (count := layer.routing.num_experts):
                    raise ValueError(
                        f"local_experts must lie in [0, {count}) for {name}: {self._local_experts}"
                    )

    def _is_check(self, step: int, requested: bool) -> bool:
        return self._check_every is not None and (requested or step % self._check_every == 0)

    def _gather(self, recorder: Recorder, *, check: bool) -> None:
        """Rank 0 analyses for all ranks, since different CPUs could round differently."""
        timings = recorder.gather()
        checks = recorder.gather_checks() if check else {}
        analysis = self._analysis
        if dist.get_rank() == 0:
            analysis.update(timings, checks, recorder.gather_cost)
        changed = None if analysis.diagnosis == self.diagnosis else analysis.diagnosis
        interval, changed = from_rank_0((analysis.interval, changed))
        recorder.end_gather(checked=check)
        self._interval = self._every or interval
        self.diagnosis = changed or self.diagnosis


def _are_experts(ids: Any) -> bool:
    """Accepts a list, range, set, array or tensor. An iterator could be read only once."""
    try:
        return len(ids) == 0 or min(map(operator.index, ids)) >= 0
    except TypeError:
        return False
