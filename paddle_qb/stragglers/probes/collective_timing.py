"""Tells the stopwatch where collectives and pipeline transfers begin and end."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from paddle_qb import _compat
from paddle_qb.log import warn_on_error
from paddle_qb.stragglers.detect.timings import OTHER_AXIS, OWN_PHASES
from paddle_qb.stragglers.probes.stopwatch import Stopwatch

_open: list["CollectiveProbe"] = []
_originals: dict[tuple[type, str], Any] = {}


class CollectiveProbe:
    """Times every collective and pipeline transfer that is started from Python.

    Paddle has no hook for them, so the methods of its `ProcessGroup` are wrapped while a probe is
    open. If several are, the newest one measures. `groups` are by axis.
    """

    def __init__(self, stopwatch: Stopwatch, groups: Mapping[str, Any]) -> None:
        self._stopwatch = stopwatch
        self._last_axis = OTHER_AXIS
        self._thread = threading.get_ident()
        with warn_on_error("timing the collectives"):
            self._axes = {id(group.process_group): axis for axis, group in groups.items()}
            methods = _compat.communication_methods()
            _open.append(self)
            for owner, name in methods - _originals.keys():
                _originals[owner, name] = vars(owner)[name]
                setattr(owner, name, _timed(getattr(owner, name)))

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
        while _originals and not _open:
            (owner, name), original = _originals.popitem()
            setattr(owner, name, original)

    def run(self, method: Callable[..., Any], caller: Any, *args: Any, **kwargs: Any) -> Any:
        if self._stopwatch.phase not in OWN_PHASES or threading.get_ident() != self._thread:
            return method(caller, *args, **kwargs)  # a nested call, or not the training thread
        if not _compat.is_task(caller):  # A task does not know its group, so use the latest.
            self._last_axis = self._axes.get(id(caller), OTHER_AXIS)
        phase = self._stopwatch.switch(self._last_axis)
        try:
            return method(caller, *args, **kwargs)
        finally:
            self._stopwatch.switch(phase)


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        return _open[-1].run(method, *args, **kwargs) if _open else method(*args, **kwargs)

    return timed
