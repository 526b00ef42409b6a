"""All that eviction reads from the inside of a StragglerCallback."""

from typing import Any

from paddle_qb.stragglers.detect.timings import OWN_PHASES, UNCOUNTED, RankLayout


class Pulse:
    """Of one training run: from a gather of `stragglers` until that is closed."""

    def __init__(self, stragglers: Any) -> None:
        self._stragglers = stragglers
        self._recorder = stragglers._recorder
        self._passes = 0
        self.layout: RankLayout = self._recorder.layout

        def count_pass(*_: Any) -> None:  # a function, so that a copy of the model copies no pulse
            self._passes += 1

        # An evaluation ends no step. A pipeline calls its layers, but not the model itself.
        model = self._recorder._model
        leaves = [layer for layer in model.sublayers() if not layer.sublayers()]
        hooks = [one.register_forward_pre_hook(count_pass) for one in (model, *leaves[:1])]
        self._recorder.passes._hooks += hooks  # which closing the callback removes

    @property
    def is_training(self) -> bool:
        return self._stragglers._recorder is self._recorder

    @property
    def step(self) -> int:
        return self._stragglers._step

    @property
    def progress(self) -> tuple[int, int, int]:
        """Changes with every step, forward pass and collective."""
        return self.step, self._passes, len(self._recorder.stopwatch._lap.stamps)

    @property
    def is_waiting(self) -> bool:
        """Whether the training thread is inside a collective or a transfer."""
        return self._recorder.stopwatch.phase not in (*OWN_PHASES, UNCOUNTED)

    def check_next_step(self) -> None:
        """Have it end in a check for corruption and a gather, unless checks are turned off."""
        if self._stragglers._check_every is not None:
            self._stragglers._check_every = 1
        self._stragglers._interval = 1
