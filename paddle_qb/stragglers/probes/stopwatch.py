"""Splits each step's time among phases. At any moment the step is in exactly one."""

import gc
import time
from collections import defaultdict
from typing import Any

from paddle_qb.stragglers.detect.timings import DATA, GC
from paddle_qb.stragglers.probes.clocks import Clock

_MOST_MARKS = 100_000
"""In one step. More mean that training is over, and that nobody closed the callback."""


class _Lap:
    def __init__(self) -> None:
        self.phases: list[str] = []
        self.stamps: list[Any] = []
        self.collecting: dict[str, float] = defaultdict(float)
        """Seconds in the garbage collector, by the phase that it interrupted."""


class Stopwatch:
    def __init__(self, clock: Clock) -> None:
        self.phase = DATA
        self._clock = clock
        self._lap = _Lap()
        self._finished: list[_Lap] = []
        self._collection_began = 0.0
        gc.callbacks.append(self._on_collection)
        self.switch(DATA)

    def switch(self, phase: str) -> str:
        """Begin `phase`, and return the one that it ends."""
        lap = self._lap
        if len(lap.stamps) < _MOST_MARKS and (stamp := self._clock.now()) is not None:
            lap.stamps.append(stamp)
            lap.phases.append(phase)
        ended, self.phase = self.phase, phase
        return ended

    def rename(self, phase: str) -> None:
        """The present phase turns out to have been another."""
        self._lap.phases[-1:] = [phase]
        self.phase = phase

    def end_step(self) -> None:
        self.switch(DATA)
        self._finished.append(self._lap)
        self.restart()

    def restart(self) -> None:
        """Forget what has passed since the last step's end."""
        self._lap = _Lap()
        self.switch(DATA)

    def take_steps(self) -> list[dict[str, float]]:
        """The seconds by phase of each step that has ended. With events, this waits for them."""
        laps, self._finished = self._finished, []
        return [self._seconds(lap) for lap in laps]

    def close(self) -> None:
        gc.callbacks.remove(self._on_collection)

    def _seconds(self, lap: _Lap) -> dict[str, float]:
        if len(lap.stamps) == _MOST_MARKS:
            return {}
        seconds: dict[str, float] = defaultdict(float)
        for phase, interval in zip(lap.phases, self._clock.intervals(lap.stamps), strict=False):
            seconds[phase] += interval
        for phase, pause in lap.collecting.items():
            felt = min(pause, seconds[phase])  # A GPU works on through a pause of the host.
            seconds[phase] -= felt
            seconds[GC] += felt
        return seconds

    def _on_collection(self, event: str, details: dict[str, int]) -> None:
        """Uses the host's clock: the collector may strike on any thread, even inside `switch`."""
        if event == "start":
            self._collection_began = time.perf_counter()
        else:
            self._lap.collecting[self.phase] += time.perf_counter() - self._collection_began
