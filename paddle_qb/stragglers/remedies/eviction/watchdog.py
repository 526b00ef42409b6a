"""A thread on each rank that notices when no rank of the job moves any more."""

import faulthandler
import threading
import uuid
from collections.abc import Callable

from paddle_qb.stragglers.remedies.eviction.meeting import Meeting
from paddle_qb.stragglers.remedies.eviction.pulse import Pulse

_FEWEST_TICKS = 10
_LONGEST_TICK = 15.0
_TIMEOUTS_UNTIL_THE_BACKSTOP = 3
_SECONDS_TO_CONCLUDE = 600.0
_STDERR = 2


class Watchdog(threading.Thread):
    """Calls `on_hang` after `timeout` seconds without a heartbeat. It ends when training does."""

    def __init__(
        self, pulse: Pulse, meeting: Meeting, timeout: float, on_hang: Callable[[], None]
    ) -> None:
        super().__init__(name="paddle_qb watchdog", daemon=True)
        self.dismissed = threading.Event()
        self._pulse = pulse
        self._meeting = meeting
        self._timeout = timeout
        self._on_hang = on_hang

    def run(self) -> None:
        try:
            if self._watch():
                self._meeting.post("alarm", "raised")
                _backstop(_SECONDS_TO_CONCLUDE)
                self._on_hang()
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> bool:
        """Whether it ended in a hang."""
        tick = min(self._timeout / _FEWEST_TICKS, _LONGEST_TICK)
        progress, beat = None, ""
        silence = 0.0  # counted in ticks, so that a suspension of the whole job is no silence
        _backstop(_TIMEOUTS_UNTIL_THE_BACKSTOP * self._timeout)
        while not self.dismissed.wait(tick) and self._pulse.is_training:
            _backstop(_TIMEOUTS_UNTIL_THE_BACKSTOP * self._timeout)
            last_progress, progress = progress, self._pulse.progress
            last_beat, beat = beat, self._meeting.read("heartbeat")
            # Any rank's beat will do: the others may rightly wait while one evaluates.
            if progress != last_progress and beat == last_beat:
                self._meeting.post("heartbeat", beat := uuid.uuid4().hex)
            silence = silence + tick if (progress, beat) == (last_progress, last_beat) else 0.0
            if silence >= self._timeout or self._meeting.read("alarm"):
                return True
        return False


def _backstop(seconds: float) -> None:
    """Print every stack and exit with code 1 after `seconds`, unless this is called again.

    `Tensor.item` holds the GIL while it waits for a GPU, so a hang can stop this thread as well.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
