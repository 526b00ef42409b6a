"""Work between two steps, which the stopwatch does not see: a save, or another model's passes."""

import re
import sys
from pathlib import Path

import paddle

# More than a hung job's loggers write between two polls, and far less than the slowest save.
_LEAST_BYTES = 64 << 10
_LAYER_CALL = paddle.nn.Layer.__call__.__code__


class SideWork:
    """Watches a training thread from another thread."""

    def __init__(self, training_thread: int) -> None:
        self._thread = training_thread
        self._bytes = _bytes_written()

    def has_moved(self) -> bool:
        """Whether the process has written much, or called a layer, since the last look."""
        before, self._bytes = self._bytes, _bytes_written()
        return self._is_in_new_layer_call() or self._bytes - before >= _LEAST_BYTES

    def _is_in_new_layer_call(self) -> bool:
        frame = sys._current_frames().get(self._thread)
        while frame and frame.f_code is not _LAYER_CALL:
            frame = frame.f_back
        if frame is None:
            return False
        # Keeping the frame would keep its tensors, and its id is reused. So it is marked, with a
        # flag that only makes a debugger skip the rest of this call's lines.
        is_new, frame.f_trace_lines = frame.f_trace_lines, False
        return is_new


def _bytes_written() -> int:
    """By all of this process's threads; 0 where the system does not tell."""
    try:
        found = re.search(rb"wchar: (\d+)", Path("/proc/self/io").read_bytes())
    except OSError:
        return 0
    return int(found[1]) if found else 0
