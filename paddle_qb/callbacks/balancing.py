"""The callback that sets each bias after the optimizer's step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.distributed.communication.group import Group

from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.discovery import Model
from paddle_qb.balance.stats import StepStats
from paddle_qb.balance.update import groups_to_sum, update_biases
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.integrations import estimator_state, routers, trainer
from paddle_qb.integrations.watch import BiasWatch
from paddle_qb.log import warn_once
from paddle_qb.parallel.groups import hybrid_group
from paddle_qb.telemetry.balance_log import BalanceLog


class QuantileBalancingCallback(TrainerHooks):
    """Give it to a Trainer, or call `step` in your own loop. Every rank must run it.

    Args:
        group: sum the counts over this group alone, whatever fleet's layout.
        freeze_at_step: update the biases in this many steps, and leave them alone from then on.
        log_dir: keep a run log in this folder, for `paddle-qb report`.
        log_every: the steps between two writes to that log, each of which waits for the device.
    """

    def __init__(
        self,
        *,
        group: Group | None = None,
        freeze_at_step: int | None = None,
        log_dir: str | Path | None = None,
        log_every: int = 10,
    ) -> None:
        if freeze_at_step is not None and freeze_at_step < 0:
            raise ValueError(f"freeze_at_step must not be negative, but is {freeze_at_step}")
        if log_every < 1:
            raise ValueError(f"log_every must be at least 1, but is {log_every}")
        self.stats: StepStats | None = None
        self._group = group
        self._freeze_at_step = freeze_at_step
        self._log_dir = log_dir
        self._log_every = log_every
        self._log: BalanceLog | None = None
        self._step: int | None = None
        self._watch = BiasWatch()

    def step(
        self,
        model: Model,
        scaler: Any = None,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> StepStats:
        """Update every bias. Call it after `optimizer.step()` or `scaler.step(optimizer)`.

        Args:
            scaler: the `GradScaler`, so that a step skipped for overflow leaves the biases alone.
            step: this step's number, from 1. By default it goes on from the model's checkpoint,
                or for attached routers from `load_state`. Routers left as they are keep no number.
            metrics: numbers or tensors for the run log, such as `{"loss": loss}`.
        """
        return self._update(self._claim(model), scaler, step, metrics=metrics)

    def save_state(self, model: Model, folder: str | Path) -> None:
        """Save what attached routers keep besides their bias. A Trainer does this by itself."""
        estimator_state.save(routers.of_hosts(self._claim(model)), Path(folder))

    def load_state(self, model: Model, folder: str | Path) -> None:
        """Load what `save_state` saved, if anything, after the model's own checkpoint."""
        hosted = routers.of_hosts(self._claim(model))
        estimator_state.load(hosted, Path(folder))
        routers.begin_training(hosted)
        self._step = None

    def close(self) -> None:
        """Write what the run log still holds. A Trainer does this when training ends."""
        self._watch.report()
        if self._log:
            self._log.close()
            self._log = None

    def on_train_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        caller = trainer.calling_trainer()
        if caller and self in trainer.callbacks_of(caller.trainer):
            trainer.refuse_other_writers(caller.trainer, self)
            trainer.put_first(caller.trainer, self)
        balancers = self._claim(kwargs["model"])
        groups_to_sum(balancers, self._group)  # fail before the first step
        hosted = routers.of_hosts(balancers)
        routers.follow_optimizer(hosted, kwargs.get("optimizer"))
        routers.begin_training(hosted)
        finished = getattr(state, "global_step", 0)
        is_frozen = getattr(args, "freeze_training", False) or self._is_past_freeze(finished + 1)
        routers.follow_job(hosted, is_frozen=is_frozen)
        if finished > 0 and args is not None:
            estimator_state.load(hosted, trainer.resumed_folder(caller, args, state))

    def on_optimizer_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        if kwargs.get("model") is None:  # PaddleFleet's callback allows this
            return
        balancers = self._claim(kwargs["model"])
        routers.follow_optimizer(routers.of_hosts(balancers), kwargs.get("optimizer"))
        finished = getattr(state, "global_step", None)
        step = None if finished is None else finished + 1
        frozen = getattr(args, "freeze_training", False)
        self._update(balancers, kwargs.get("scaler"), step, frozen=frozen)

    def on_log(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs") or {}
        if self._log and state is not None:
            self._log.record_metrics(state.global_step, trainer.learning_metrics(logs))
        if "loss" in logs and self.stats is not None:
            logs.update(trainer.reported_metrics(self.stats))
            self._watch.report()

    def on_save(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        self.save_state(kwargs["model"], trainer.checkpoint_folder(args, state))
        if self._log:
            self._log.flush()

    def on_train_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        self.close()

    def _update(
        self,
        balancers: Mapping[str, Balancer],
        scaler: Any,
        step: int | None,
        *,
        frozen: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> StepStats:
        self._step = self._next_step(balancers) if step is None else step
        hosted = routers.of_hosts(balancers)
        with routers.updating(hosted, self._watch):
            self.stats = update_biases(
                balancers,
                group=self._group,
                skipped=getattr(scaler, "_cache_found_inf", False),
                frozen=frozen or self._is_past_freeze(self._step),
            )
        routers.follow_job(hosted, is_frozen=frozen or self._is_past_freeze(self._step + 1))
        if self._log_dir is not None and self._log is None:
            groups = groups_to_sum(balancers, self._group)
            self._log = BalanceLog(self._log_dir, every=self._log_every, groups=groups)
        if self._log:
            if metrics:
                self._log.record_metrics(self._step, metrics)
            self._log.record(self._step, self.stats)
        return self.stats

    def _is_past_freeze(self, step: int) -> bool:
        return self._freeze_at_step is not None and step > self._freeze_at_step

    def _claim(self, model: Model) -> dict[str, Balancer]:
        balancers = routers.find_balancers(model)
        for balancer in balancers.values():
            balancer._has_callback = True
        hybrid = hybrid_group()
        if not balancers and not (hybrid and hybrid.get_pipe_parallel_world_size() > 1):
            warn_once(
                "no balancer",
                "QuantileBalancingCallback found nothing to balance. Use a QuantileRouter or a "
                "Balancer in the model, or call paddle_qb.attach(model) on a host's.",
            )
        return balancers

    def _next_step(self, balancers: Mapping[str, Balancer]) -> int:
        if self._step is not None:
            return self._step + 1
        if self._freeze_at_step is None and self._log_dir is None:
            return 1  # nothing depends on the number, so it is not worth a read from the device
        return 1 + max((int(each.steps.item()) for each in balancers.values()), default=0)


MoEQuantileBalancingCallback = QuantileBalancingCallback
