"""Times every collective and pipeline transfer that is started from Python.

Paddle has no hook for them, so the methods of its `ProcessGroup` are wrapped while a probe is open.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paddle.base import core

from paddle_qb.stragglers.detect.timings import OTHER_AXIS, OWN_PHASES
from paddle_qb.stragglers.probes.stopwatch import Stopwatch

_TRANSFERS = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send", "_end_")
_TASK_WAITS = ("wait", "synchronize")

_open: list["CollectiveProbe"] = []
_originals: dict[tuple[type, str], Any] = {}


class CollectiveProbe:
    """`groups` are by axis. If several probes are open, the newest one measures."""

    def __init__(self, stopwatch: Stopwatch, groups: Mapping[str, Any]) -> None:
        self._stopwatch = stopwatch
        self._axes = {id(group.process_group): axis for axis, group in groups.items()}
        self._last_axis = OTHER_AXIS
        self._thread = threading.get_ident()
        if not _open:
            for owner, name in _methods():
                _originals[owner, name] = vars(owner)[name]
                setattr(owner, name, _timed(getattr(owner, name)))
        _open.append(self)

    def close(self) -> None:
        _open.remove(self)
        while _originals and not _open:
            (owner, name), original = _originals.popitem()
            setattr(owner, name, original)

    def begin_waiting(self, caller: Any) -> str | None:
        """The phase to go back to; None if this is no new wait of the training thread."""
        if self._stopwatch.phase not in OWN_PHASES or threading.get_ident() != self._thread:
            return None
        if not isinstance(caller, core.task):  # A task does not know its group: take the latest.
            self._last_axis = self._axes.get(id(caller), OTHER_AXIS)
        return self._stopwatch.switch(self._last_axis)

    def end_waiting(self, phase: str) -> None:
        self._stopwatch.switch(phase)


def _methods() -> Iterator[tuple[type, str]]:
    for owner in (core.ProcessGroup, *core.ProcessGroup.__subclasses__()):
        yield from ((owner, name) for name in list(vars(owner)) if name.startswith(_TRANSFERS))
    yield from ((core.task, name) for name in _TASK_WAITS)


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def timed(caller: Any, *args: Any, **kwargs: Any) -> Any:
        probe = _open[-1] if _open else None
        if probe is None or (phase := probe.begin_waiting(caller)) is None:
            return method(caller, *args, **kwargs)
        try:
            return method(caller, *args, **kwargs)
        finally:
            probe.end_waiting(phase)

    return timed
