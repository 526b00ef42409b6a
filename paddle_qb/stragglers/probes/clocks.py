"""Two ways to note a moment: the host's clock, and events that never make the host wait."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol

import paddle

from paddle_qb.log import warn_once


class Clock(Protocol):
    def now(self) -> Any:
        """A stamp, or None where no moment can be noted."""

    def intervals(self, stamps: list[Any]) -> list[float]:
        """The seconds from each stamp to the next. The stamps are used up."""


class HostClock:
    def now(self) -> float:
        return time.perf_counter()

    def intervals(self, stamps: list[float]) -> list[float]:
        return [end - start for start, end in pairwise(stamps)]


class EventClock:
    """Times the current stream, so that the host's delays count only where they leave it idle."""

    def __init__(self, new_event: Callable[[], Any], is_capturing: Callable[[], bool]) -> None:
        self._new_event = new_event
        self._is_capturing = is_capturing
        self._spare: list[Any] = []

    def now(self) -> Any:
        if self._is_capturing():  # An event inside a CUDA graph has no time of its own.
            return None
        event = self._spare.pop() if self._spare else self._new_event()
        event.record()
        return event

    def intervals(self, stamps: list[Any]) -> list[float]:
        for event in reversed(stamps):  # They may lie on several streams.
            event.synchronize()
        seconds = [start.elapsed_time(end) / 1000 for start, end in pairwise(stamps)]
        self._spare += stamps
        return seconds


def device_clock() -> Clock:
    if paddle.get_device() == "cpu":
        return HostClock()
    is_capturing = getattr(paddle.base.core, "is_cuda_graph_capturing", lambda: False)
    clock = EventClock(lambda: paddle.device.Event(enable_timing=True), is_capturing)
    try:
        if _measures_time(clock):
            return clock
        cause = "they read zero"
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error)
    warn_once(
        "no timed events",
        f"Events cannot time {paddle.get_device()} with this Paddle ({cause}). StragglerCallback "
        "uses the host's clock, which sees slow data loading but may miss a slow device.",
    )
    return HostClock()


def _measures_time(clock: Clock) -> bool:
    start = clock.now()
    time.sleep(0.002)
    return clock.intervals([start, clock.now()])[0] > 0
