"""Returns the copies' gradients to their owners before they are scaled, clipped or scattered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from paddle_qb.moving.copies import Copies
from paddle_qb.moving.hooks import Hooks
from paddle_qb.moving.optimizers import Optimizer


class GradientReturn:
    """Under sharding overlap, only the scatter of the experts' gradients waits for this return."""

    def __init__(self, copies: Sequence[Copies], optimizer: Optimizer, piece_bytes: int) -> None:
        self._copies, self._optimizer, self._piece_bytes = copies, optimizer, piece_bytes
        self._overlapped: list[Any] = []
        self._passes = 0

    def hook(self, weights: Sequence[Any], trainer: Any | None, hooks: Hooks) -> None:
        self._overlapped = self._optimizer.buffers_scattered_in_backward(weights)
        for buffer in self._overlapped:
            hooks.around(buffer, "comm_grads", self._scatter_unless_waiting)
        hooks.before(self._optimizer.innermost, "_apply_optimize", self.require_done)
        if trainer:
            # `on_optimizer_begin` is too late: the Trainer has scaled and scattered by then.
            hooks.before(trainer.callback_handler, "on_step_begin", self._begin_step)
            hooks.around(trainer, "training_step", functools.partial(self._train, trainer))

    def run(self) -> None:
        """Every rank of the stage must call this."""
        if not self._is_due():
            return
        for each in self._copies:
            if each.hold_gradients:
                each.return_gradients(self._piece_bytes)
        for buffer in self._overlapped:
            self._optimizer.scatter(buffer)

    def require_done(self) -> None:
        if self._is_due():
            raise ValueError(
                "the copies of busy experts still hold a part of this step's gradients. Call the "
                "callback's return_gradients() after the step's last backward pass"
            )

    def _is_due(self) -> bool:
        return any(each.hold_gradients for each in self._copies)

    def _scatter_unless_waiting(self, scatter: Callable[[], None]) -> None:
        if not self._is_due():
            scatter()

    def _begin_step(self) -> None:
        self._passes = 0

    def _train(self, trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = step(*args, **kwargs)
        self._passes += 1
        if self._passes >= _passes_a_step(trainer):
            self.run()
        return loss


def _passes_a_step(trainer: Any) -> int:
    """An epoch that is shorter than a step ends the step."""
    passes = trainer.args.gradient_accumulation_steps
    try:
        return min(passes, len(trainer.callback_handler.train_dataloader))
    except (TypeError, ValueError):  # Paddle's loader over a stream has no length.
        return passes
