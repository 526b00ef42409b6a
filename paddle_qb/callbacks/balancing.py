"""The callback that sets each bias after the optimizer's step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.distributed.communication.group import Group

from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.discovery import Model, named_balancers
from paddle_qb.balance.stats import StepStats
from paddle_qb.balance.update import groups_to_sum, update_biases
from paddle_qb.callbacks.hooks import TrainerHooks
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
            step: this step's number, from 1. By default it goes on from the model's checkpoint.
            metrics: numbers or tensors for the run log, such as `{"loss": loss}`.
        """
        balancers = self._claim(model)
        self._step = self._next_step(balancers) if step is None else step
        self.stats = update_biases(
            balancers,
            group=self._group,
            skipped=getattr(scaler, "_cache_found_inf", False),
            frozen=self._freeze_at_step is not None and self._step > self._freeze_at_step,
        )
        if self._log_dir is not None and self._log is None:
            groups = groups_to_sum(balancers, self._group)
            self._log = BalanceLog(self._log_dir, every=self._log_every, groups=groups)
        if self._log:
            if metrics:
                self._log.record_metrics(self._step, metrics)
            self._log.record(self._step, self.stats)
        return self.stats

    def close(self) -> None:
        """Write what the run log still holds. A Trainer does this when training ends."""
        if self._log:
            self._log.close()
            self._log = None

    def on_train_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        groups_to_sum(self._claim(kwargs["model"]), self._group)  # fail before the first step

    def on_optimizer_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        finished = getattr(state, "global_step", None)
        step = None if finished is None else finished + 1
        self.step(kwargs["model"], kwargs.get("scaler"), step=step)

    def on_train_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        self.close()

    def _claim(self, model: Model) -> dict[str, Balancer]:
        balancers = named_balancers(model)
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
