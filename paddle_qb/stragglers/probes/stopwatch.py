"""Splits each step's time into phases. At any moment, the step is in exactly one phase."""

import gc
from collections import defaultdict
from itertools import pairwise
from time import perf_counter, sleep
from typing import Any

import paddle

from paddle_qb import _compat
from paddle_qb.log import warn_of_error, warn_on_error
from paddle_qb.stragglers.detect.timings import DATA, GC

_MOST_STAMPS = 100_000
"""The limit for one step. More stamps mean that training ended with the callback still open."""


class CpuClock:
    def now(self) -> float:
        return perf_counter()

    def intervals(self, stamps: list[float]) -> list[float]:
        return [end - start for start, end in pairwise(stamps)]


class EventClock:
    """Times the current stream, so delays on the CPU count only if they leave the stream idle."""

    def __init__(self) -> None:
        self._spare: list[Any] = []

    def now(self) -> Any:
        if _compat.is_capturing_cuda_graph():  # An event inside a graph has no time of its own.
            return None
        event = self._spare.pop() if self._spare else paddle.device.Event(enable_timing=True)
        event.record()
        return event

    def intervals(self, stamps: list[Any]) -> list[float]:
        """The seconds from each event to the next. The events are used up."""
        for event in reversed(stamps):  # They may lie on several streams.
            event.synchronize()
        seconds = [start.elapsed_time(end) / 1000 for start, end in pairwise(stamps)]
        self._spare += stamps
        return seconds


def device_clock() -> CpuClock | EventClock:
    if paddle.get_device() != "cpu":
        with warn_on_error("timing by events (the CPU's clock may miss a slow device)"):
            clock = EventClock()
            start = clock.now()
            sleep(0.002)
            if clock.intervals([start, clock.now()])[0] <= 0:
                raise RuntimeError("they read zero")
            return clock
    return CpuClock()


class _TimedStep:
    def __init__(self) -> None:
        self.is_whole = True
        self.phases: list[str] = []
        self.stamps: list[Any] = []
        self.collecting: dict[str, float] = defaultdict(float)
        """Seconds in the garbage collector, by the phase that it interrupted."""


class Stopwatch:
    def __init__(self) -> None:
        self.phase = DATA
        self.ticks = 0
        """Grows with every step, forward pass and collective."""
        self._clock = device_clock()
        self._finished: list[_TimedStep] = []
        self._collection_began = 0.0
        self.restart()
        gc.callbacks.append(self._on_collection)

    def tick(self) -> None:
        self.ticks += 1

    def switch(self, phase: str) -> str:
        """Begin `phase`, and return the one that it ends."""
        self.ticks += 1
        step = self._current
        try:
            if step.is_whole and (stamp := self._clock.now()) is not None:
                step.stamps.append(stamp)
                step.phases.append(phase)
                step.is_whole = len(step.stamps) < _MOST_STAMPS
        except Exception as error:
            step.is_whole = False
            warn_of_error("timing a step", error)
        ended, self.phase = self.phase, phase
        return ended

    def rename(self, phase: str) -> None:
        """Rename the current phase, when it turns out to be a different one."""
        self._current.phases[-1:] = [phase]
        self.phase = phase

    def end_step(self) -> None:
        self.switch(DATA)
        self._finished.append(self._current)
        self.restart()

    def restart(self) -> None:
        """Forget what has passed since the last step's end."""
        self._current = _TimedStep()
        self.switch(DATA)

    def take_steps(self) -> list[dict[str, float]]:
        """The seconds in each phase of each ended step; empty if unknown. This waits for events."""
        timed, self._finished = self._finished, []
        with warn_on_error("timing a step"):
            return [self._seconds(step) if step.is_whole else {} for step in timed]
        return [{} for _ in timed]

    def close(self) -> None:
        gc.callbacks.remove(self._on_collection)

    def _seconds(self, step: _TimedStep) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for phase, interval in zip(step.phases, self._clock.intervals(step.stamps), strict=False):
            seconds[phase] += interval
        for phase, pause in step.collecting.items():
            felt = min(pause, seconds[phase])  # A GPU keeps working while the CPU pauses.
            seconds[phase] -= felt
            seconds[GC] += felt
        return seconds

    def _on_collection(self, event: str, details: dict[str, int]) -> None:
        """Uses the CPU's clock, since the collector may run on any thread, even inside `switch`."""
        if event == "start":
            self._collection_began = perf_counter()
        else:
            self._current.collecting[self.phase] += perf_counter() - self._collection_began
