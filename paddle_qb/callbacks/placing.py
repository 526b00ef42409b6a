"""The part of the callback that moves experts, if the job asks for that."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_qb._arguments import as_switch, is_integer
from paddle_qb.balance.discovery import Model
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations.describing import record_of

if TYPE_CHECKING:
    from paddle_qb.moving.placer import Move, Placer


class Placing:
    """Without `place`, every method does nothing."""

    def __init__(self, place: bool, every: int | None, spare: int) -> None:
        self.is_on = as_switch("place", place)
        if every is not None and not (is_integer(every) and every > 0):
            raise ValueError(f"place_every must be a positive integer, not {every!r}")
        if every is not None and not self.is_on:
            raise ValueError("place_every needs place=True")
        if not (is_integer(spare) and spare >= 0):
            raise ValueError(f"spare must be a whole number from 0 up, not {spare!r}")
        if spare and not self.is_on:
            raise ValueError("spare needs place=True")
        self._every, self._spare = every, int(spare)
        self._placer: Placer | None = None
        self._routers: Mapping[str, RoutedLayer] = {}
        self._loaded: Path | None = None  # a checkpoint whose placement is still to be applied
        self._last_step = math.inf
        self._has_trainer = False
        self._unreported: list[Move] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placer": None, "_routers": {}}

    def begin(
        self, model: Model, routers: Mapping[str, RoutedLayer], optimizer: Any, trainer: Any = None
    ) -> None:
        """Every rank must call this. It refuses a job whose experts cannot move safely."""
        if not self.is_on:
            return
        from paddle_qb.moving.placer import Placer  # Most jobs need none of this.

        if optimizer is None:
            raise ValueError("place=True moves the optimizer's state too: give `step` optimizer=")
        self.close()
        record = record_of(model, routers, source="")
        self._placer = Placer(model, routers, record, optimizer, trainer, self._every, self._spare)
        self._routers, self._has_trainer = routers, trainer is not None
        self._last_step = getattr(getattr(trainer, "state", None), "max_steps", 0) or math.inf
        self.resume(self._loaded)

    def resume(self, folder: Path | None) -> None:
        self._loaded = None if self._placer else folder
        if self._placer and folder:
            self._placer.resume(folder)

    def return_gradients(self) -> None:
        if self._placer:
            self._placer.stage.gradients.run()

    def before_update(
        self, model: Model, routers: Mapping[str, RoutedLayer], optimizer: Any
    ) -> None:
        if self._placer is None:
            if not self._has_trainer:  # A Trainer's placement ends with `close`.
                self.begin(model, routers, optimizer)
        elif optimizer is not None and not self._placer.stage.optimizer.is_same(optimizer):
            raise ValueError(
                "a callback that places experts moves the state of one optimizer: call its close() "
                "before you change to another"
            )
        elif routers is not self._routers and [*routers.values()] != [*self._routers.values()]:
            raise ValueError(
                "a callback that places experts serves one model, whose routers must stay: call "
                "its close() before you change them, and give each model a callback of its own"
            )
        if self._placer:
            self._placer.see_step()

    def after_update(self, step: int) -> Move | None:
        move = self._placer.end_step(self._last_step - step) if self._placer else None
        self._unreported += [move] if move else []
        return move

    def take_metrics(self) -> dict[str, float]:
        """For a Trainer's reporters: the moves since its last log, if there were any."""
        moves, self._unreported = self._unreported, []
        totals = {
            "moe_moved_experts": sum(move.experts for move in moves),
            "moe_moved_megabytes": sum(move.size for move in moves) / 1e6,
            "moe_move_seconds": sum(move.seconds for move in moves),
        }
        return totals if moves else {}

    def files(self) -> dict[str, str]:
        return self._placer.files() if self._placer else {}

    def go_home(self) -> None:
        if self._placer:
            self._placer.stage.go_home()

    def close(self) -> None:
        if self._placer:
            self._placer.close()
        self._placer, self._routers = None, {}
