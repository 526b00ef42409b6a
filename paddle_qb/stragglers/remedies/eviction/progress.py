"""Work between two steps, which the stopwatch does not see: a save, a load, or other passes."""

import os
import re
import sys
import threading
from collections import defaultdict
from pathlib import Path

import paddle

# More than a hung job's loggers write between two polls, and far less than the slowest save.
_LEAST_BYTES = 64 << 10
_LAYER_CALL = paddle.nn.Layer.__call__.__code__


class SideWork:
    """Watches, from another thread, the thread that created it."""

    def __init__(self) -> None:
        self._thread, self._task = threading.get_ident(), threading.get_native_id()
        self._bytes = self._count_bytes()

    def has_moved(self) -> bool:
        """Whether the job did much I/O, or called a layer, since the last check."""
        before, self._bytes = self._bytes, self._count_bytes()
        most = max((count - before.get(key, 0) for key, count in self._bytes.items()), default=0)
        return self._is_in_new_layer_call() or most >= _LEAST_BYTES

    def _count_bytes(self) -> dict[tuple[str, str], int]:
        """A save may run in a child process, and `write_bytes` grows during one long call too.

        Only the training thread's reads count, since monitors go on reading in a hung job.
        """
        wanted = {str(pid): ("wchar", "write_bytes") for pid in _family(os.getpid())}
        counts = {}
        for source, names in (*wanted.items(), (f"self/task/{self._task}", ("rchar",))):
            for name, count in re.findall(r"(\w+): (\d+)", _proc(f"{source}/io")):
                if name in names:
                    counts[source, name] = int(count)
        return counts

    def _is_in_new_layer_call(self) -> bool:
        frame = sys._current_frames().get(self._thread)
        while frame and frame.f_code is not _LAYER_CALL:
            frame = frame.f_back
        if frame is None:
            return False
        # We cannot keep the frame, which would keep its tensors, nor its id, which is reused. So we
        # mark it with a flag whose only effect is that a debugger skips the rest of this call.
        is_new, frame.f_trace_lines = frame.f_trace_lines, False
        return is_new


def _family(ancestor: int) -> list[int]:
    """That process and all that descend from it."""
    children = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        # The fields follow the command's name, which may itself hold spaces and brackets.
        if fields := _proc(f"{path.name}/stat").rpartition(")")[2].split():
            children[int(fields[1])].append(int(path.name))
    family = [ancestor]
    for pid in family:
        family += children.pop(pid, [])
    return family


def _proc(name: str) -> str:
    """A file in /proc. Empty if the system does not have it, or the process has ended."""
    try:
        return Path("/proc", name).read_text("utf-8", "replace")
    except OSError:
        return ""
