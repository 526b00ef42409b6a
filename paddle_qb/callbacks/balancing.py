"""The callback that sets each bias after the optimizer's step."""

from __future__ import annotations

import gc
import numbers
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_qb._arguments import as_switch, is_integer
from paddle_qb._compat import found_overflow, untraced
from paddle_qb.balance.agreement import raising_on_every_stage, require_routers_of_one_stage
from paddle_qb.balance.discovery import Model, roots_of
from paddle_qb.balance.stats import StepStats
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.callbacks.model_run import ModelRun, Settings
from paddle_qb.callbacks.placing import Placing
from paddle_qb.integrations import estimator_state, inherited_numbering, trainer
from paddle_qb.integrations.checkpoint_files import CheckpointFiles, write_files
from paddle_qb.integrations.describing import record_of
from paddle_qb.integrations.export import keep_routes_in_exports
from paddle_qb.integrations.reported_metrics import ReportedMetrics
from paddle_qb.integrations.routers import Routers
from paddle_qb.parallel.groups import hybrid_group
from paddle_qb.parallel.objects import from_each_stage
from paddle_qb.telemetry.balance_log import BalanceLog

# Faults show only when a step is read from the device. So even without a run log, one log step is
# read in each interval of this many steps.
_STEPS_BETWEEN_REVIEWS = 100


class QuantileBalancingCallback(TrainerHooks):
    """Give it to a Trainer, or call `step` in your own loop. Every rank must run it.

    Args:
        group: sum the counts over this group alone, whatever fleet's layout.
        freeze_at_step: update the biases in this many steps, and leave them alone from then on.
        log_dir: keep a run log in this folder, for `paddle-qb report`.
        log_every: the steps between two log steps. Those measure `stats.rank_peak` and write the
            log, and so wait for the device.
        expert_parallel: measure `stats.rank_peak` as if on this many EP ranks, where fleet has no
            EP group.
        max_rerouted: shorten each update so that it changes at most about this share of a
            layer's choices.
        report_layers: give a Trainer's reporters each layer's values too, not only the worst.
        place: move experts between the EP ranks as the job runs. No route changes.
        place_every: the steps between two refits of that placement. The default adapts.
        spare: give each rank this many slots in each layer for copies of busy experts.
    """

    def __init__(
        self,
        *,
        group: Group | None = None,
        freeze_at_step: int | None = None,
        log_dir: str | Path | None = None,
        log_every: int = 10,
        expert_parallel: int | None = None,
        max_rerouted: float | None = None,
        report_layers: bool = False,
        place: bool = False,
        place_every: int | None = None,
        spare: int = 0,
    ) -> None:
        if freeze_at_step is not None and not _is_at_least(0, freeze_at_step):
            raise ValueError(f"freeze_at_step must be a number from 0 up, not {freeze_at_step!r}")
        if not _is_at_least(1, log_every):
            raise ValueError(f"log_every must be a number from 1 up, not {log_every!r}")
        if expert_parallel is not None and not (
            is_integer(expert_parallel) and expert_parallel > 0
        ):
            raise ValueError(f"expert_parallel must be a positive integer, not {expert_parallel!r}")
        if max_rerouted is not None and not _is_share(max_rerouted):
            raise ValueError(f"max_rerouted must be above 0 and at most 1, not {max_rerouted!r}")
        self.stats: StepStats | None = None
        self._settings = Settings(group, log_every, expert_parallel, max_rerouted)
        self._freeze_at_step = freeze_at_step
        self._log_dir = log_dir
        self._log: BalanceLog | None = None
        self._logged: _Logged | None = None
        self._source = ""  # the folder or hub name that the weights came from, if known
        each_layer = as_switch("report_layers", report_layers)
        self._reported = ReportedMetrics(each_layer, read_every=_STEPS_BETWEEN_REVIEWS)
        self._models: weakref.WeakKeyDictionary[Any, tuple[Routers, ModelRun]]
        self._models = weakref.WeakKeyDictionary()
        self._latest: ModelRun | None = None
        self._files = CheckpointFiles()
        self._placing = Placing(place, place_every, spare)
        self._has_begun = False
        self._calls = self._calls_at_meeting = 0
        self._fault: str | None = None  # this stage's fault, until the other stages know of it

    def step(
        self,
        model: Model,
        scaler: Any = None,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        optimizer: Any = None,
    ) -> StepStats:
        """Update every bias. Call it after `optimizer.step()` or `scaler.step(optimizer)`.

        Args:
            scaler: the `GradScaler`, so that a step skipped for overflow leaves the biases alone.
            step: this step's number, from 1. By default it goes on from the model's checkpoint,
                or for attached routers from `load_state`. Routers left as they are keep no number.
            metrics: numbers or tensors for the run log, such as `{"loss": loss}`.
            optimizer: needed for `place`, since its state moves with the experts.
        """
        return self._update(model, scaler, step, metrics=metrics, optimizer=optimizer)

    def return_gradients(self) -> None:
        """Under `spare`, call it after a step's last backward pass. A Trainer does so by itself."""
        self._placing.return_gradients()

    def save_state(self, model: Model, folder: str | Path) -> None:
        """Save what attached routers keep besides their bias. A Trainer does this by itself."""
        write_files(Path(folder), self._state_files(model, is_asked_for=True))

    def load_state(self, model: Model, folder: str | Path) -> None:
        """Load what `save_state` saved, if anything, after the model's own checkpoint."""
        routers, run = self._find(model)
        estimator_state.load(routers.unsaved_estimators(), Path(folder))
        inherited_numbering.at_start(model, Path(folder))
        self._source = str(folder)
        self._placing.resume(Path(folder))
        routers.begin_training()
        self._fault = None
        for each in self._every_run():  # `step` may be given a wrapper of this model
            if each.shares_layers_with(run):
                each.note_load()

    def close(self) -> None:
        """Write the rest of the run log, and send moved experts home, as a Trainer does."""
        self._placing.close()
        self._close_log()
        self._files.write_waiting()
        self._review()
        self._raise_fault()

    def flush(self) -> None:
        """Write what the run log holds, and keep it open: call it when you save a checkpoint."""
        if self._log:
            self._log.flush()

    def on_train_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        caller, (routers, run) = trainer.calling_trainer(), self._find(kwargs["model"])
        if caller and self in trainer.callbacks_of(caller.trainer):
            if any(layer.estimator for layer in run.layers.values()):
                trainer.refuse_other_writers(caller.trainer, self)
            trainer.put_first(caller.trainer, self)
        finished = getattr(state, "global_step", 0)
        is_frozen = getattr(args, "freeze_training", False) or self._is_past_freeze(finished + 1)
        routers.follow_optimizer(kwargs.get("optimizer"))
        routers.begin_training()
        routers.follow_job(is_frozen=is_frozen)
        run.note_load()
        loaded = None
        if args is not None and (finished > 0 or (caller and caller.resume_from_checkpoint)):
            loaded = trainer.resumed_folder(caller, args, state)
        if loaded and finished > 0:  # Otherwise a new job begins, from those weights.
            estimator_state.load(routers.unsaved_estimators(), loaded)
        built_from = getattr(args, "model_name_or_path", None)
        inherited_numbering.at_start(kwargs["model"], loaded, built_from)
        if caller:
            inherited_numbering.add_to_saved_models(caller.trainer)
        self._source = str(loaded or built_from or "")
        for layer in run.layers.values():
            layer.counts_evaluation = False
        self._begin(kwargs["model"], routers, run, finished + 1)  # to fail before the first step
        calling_trainer = caller.trainer if caller else None
        self._placing.begin(kwargs["model"], run.layers, kwargs.get("optimizer"), calling_trainer)
        self._placing.resume(loaded)

    def on_epoch_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        # The best model is loaded after the last epoch.
        if getattr(args, "load_best_model_at_end", False):
            self._placing.go_home()

    def on_optimizer_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        if kwargs.get("model") is None:  # PaddleFleet's callback allows this
            return
        finished = getattr(state, "global_step", None)
        step = None if finished is None else finished + 1
        every = getattr(args, "logging_steps", 0)
        stats = self._update(
            kwargs["model"],
            kwargs.get("scaler"),
            step,
            frozen=getattr(args, "freeze_training", False),
            optimizer=kwargs.get("optimizer"),
            trainer_logs=step is not None and every >= 1 and step % every == 0,
        )
        if step is not None:
            self._reported.add(step, stats)
        self._files.write_waiting()

    def on_log(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs") or {}
        if self._log and state is not None:
            self._log.record_metrics(state.global_step, trainer.learning_metrics(logs))
        if "loss" in logs and self.stats is not None:
            logs.update(self._reported.take(self.stats) | self._placing.take_metrics())
            self._review()
            self._raise_fault_on_every_stage()

    def on_save(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        files = self._state_files(kwargs["model"], is_asked_for=False)
        self._files.add(trainer.checkpoint_folder(args, state), files)
        self.flush()

    def on_train_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        self._close_log()
        self._review()
        self._raise_fault_on_every_stage()
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy looks its models up again."""
        return vars(self) | {"_models": None, "_logged": None, "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _models=weakref.WeakKeyDictionary())

    @untraced
    def _update(
        self,
        model: Model,
        scaler: Any,
        step: int | None,
        *,
        frozen: bool = False,
        optimizer: Any = None,
        trainer_logs: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> StepStats:
        routers, run = self._find(model)
        if step is None:
            step = run.next_step(is_needed=(self._freeze_at_step, self._log_dir) != (None, None))
        if optimizer is not None:
            routers.follow_optimizer(optimizer)
        if self._has_begun:
            is_first = _check_start(routers, run, step)
        else:
            is_first = self._begin(model, routers, run, step)
        log, is_log_step = self._log_for(model, run, step), run.is_log_step(step)
        self._placing.before_update(model, run.layers, optimizer)
        routers.before_update()
        self.stats = run.update(
            step,
            skipped=found_overflow(scaler),
            frozen=frozen or self._is_past_freeze(step),
            is_log_step=is_log_step or trainer_logs,
            has_log=log is not None,
        )
        routers.after_update()
        routers.follow_job(is_frozen=frozen or self._is_past_freeze(step + 1))
        if log:
            if metrics:
                log.record_metrics(step, metrics)
            log.record(step, self.stats, run.early.ready)
        if (move := self._placing.after_update(step)) and log:
            log.record_move(step, move._asdict())
        is_due = step // _STEPS_BETWEEN_REVIEWS != run.reviewed_step // _STEPS_BETWEEN_REVIEWS
        if is_first or (is_log_step and (log or is_due)):
            self._note_fault(run.review())
        if self._is_meeting_of_stages() or (self._fault and not self._spans_stages()):
            self._raise_fault_on_every_stage()
        return self.stats

    def _begin(self, model: Model, routers: Routers, run: ModelRun, step: int) -> bool:
        """Like `_check_start`, but for the whole job. Every rank must call this."""
        # This comes first, since the rest needs the ranks of a stage to agree.
        with self._raising_together():
            is_first = _check_start(routers, run, step)
        layers = run.layers
        here = {name: layer.estimator is not None for name, layer in layers.items()}
        stages = from_each_stage(here) if self._spans_stages() else [here]
        if not any(stages) and self._sees_every_rank():
            raise ValueError(
                "QuantileBalancingCallback found nothing to balance. Use a QuantileRouter or a "
                "Balancer in the model, or call paddle_qb.attach(model) on a framework's model"
            )
        require_routers_of_one_stage(stages)
        if any(
            each.estimator and each.bias and each.bias.belongs_to_framework
            for each in layers.values()
        ):
            keep_routes_in_exports(model)
        self._has_begun = True
        return is_first

    def _is_meeting_of_stages(self) -> bool:
        """Stages may disagree on the step number, so they synchronise by their number of calls."""
        self._calls, every = self._calls + 1, self._settings.log_every
        is_log_call = self._calls // every > (self._calls - 1) // every
        if is_log_call and self._calls - self._calls_at_meeting >= _STEPS_BETWEEN_REVIEWS:
            self._calls_at_meeting = self._calls
        return self._calls in (1, self._calls_at_meeting)

    def _spans_stages(self) -> bool:
        """Whether this is one stage of fleet's pipeline. `group` overrides fleet's layout."""
        hybrid = None if self._settings.group else hybrid_group()
        return hybrid is not None and hybrid.get_pipe_parallel_world_size() > 1

    def _sees_every_rank(self) -> bool:
        """Ranks outside a given group may hold the routers, if the job builds its own pipeline."""
        group = self._settings.group
        return group is None or group.nranks == dist.get_world_size()

    def _raising_together(self) -> AbstractContextManager[None]:
        return raising_on_every_stage() if self._spans_stages() else nullcontext()

    def _note_fault(self, fault: str | None) -> None:
        self._fault = self._fault or fault

    def _raise_fault(self) -> None:
        fault, self._fault = self._fault, None
        if fault:
            raise ValueError(fault)

    def _raise_fault_on_every_stage(self) -> None:
        with self._raising_together():
            self._raise_fault()

    def _state_files(self, model: Model, is_asked_for: bool) -> dict[str, str]:
        routers, _ = self._find(model)
        files = estimator_state.files(routers.unsaved_estimators())
        # A Trainer that only observes leaves its checkpoints as they would be without us.
        may_add = is_asked_for or any(layer.estimator for layer in routers.layers.values())
        files |= inherited_numbering.files(model, only_if_renumbered=not may_add)
        return files | self._placing.files()

    def _find(self, model: Model) -> tuple[Routers, ModelRun]:
        """Each model has a run of its own: one callback may step an actor and a critic."""
        key = next(iter(roots_of(model)), self)
        routers, run = self._models.get(key, (None, self._latest))
        if not (routers and run and routers.are_of(model)):
            last_step = run.last_step if routers and run else None
            routers = Routers(model)
            if not (run and run.is_of(routers.layers)):
                run = ModelRun(routers.layers, self._settings, last_step)
            self._models[key] = routers, run
        if any(layer.was_loaded for layer in run.layers.values()):
            run.note_load()
        self._latest = run
        return routers, run

    def _log_for(self, model: Model, run: ModelRun, step: int) -> BalanceLog | None:
        if self._log_dir is None:
            return None
        if self._logged and self._logged.run() is not run:
            if step <= self._logged.step and self._logged.is_of_other_model(run):
                raise ValueError(
                    f"this callback has logged step {self._logged.step} of another model to "
                    f"{self._log_dir}, which step {step} of this one would replace: give each "
                    "model a callback and a log_dir of its own"
                )
            self._close_log()  # The layers have changed.
        if self._log is None:
            every, groups = self._settings.log_every, run.updater.groups()
            record = record_of(model, run.layers, self._source)
            self._log = BalanceLog(self._log_dir, every=every, groups=groups, model=record)
        self._logged = _Logged(weakref.ref(run), step)
        return self._log

    def _close_log(self) -> None:
        if self._log:
            self._log.close()
        self._log = self._logged = None

    def _review(self) -> None:
        for run in self._every_run():
            self._note_fault(run.review())

    def _every_run(self) -> list[ModelRun]:
        return list(filter(None, (self._latest, *(run for _, run in self._models.values()))))

    def _is_past_freeze(self, step: int) -> bool:
        return self._freeze_at_step is not None and step > self._freeze_at_step


class _Logged(NamedTuple):
    """The last step in the run log."""

    run: weakref.ref[ModelRun]
    step: int

    def is_of_other_model(self, run: ModelRun) -> bool:
        """A model that was dropped and built again, as for a rollback, counts as the same."""
        gc.collect()
        logged = self.run()
        return logged is not None and not logged.shares_layers_with(run)


def _check_start(routers: Routers, run: ModelRun, step: int) -> bool:
    """Returns whether any router was new or had been loaded, and so was checked."""
    if is_first := run.check_start(step):
        routers.require_saved_biases()
    return is_first


def _is_at_least(least: int, value: Any) -> bool:
    """False for NaN, text and None. A float, such as `0.9 * max_steps`, is accepted."""
    try:
        return bool(value >= least)
    except TypeError:
        return False


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) <= 1


MoEQuantileBalancingCallback = QuantileBalancingCallback
