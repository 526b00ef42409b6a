"""`python supervisor.py COMMAND...`: run a command, then kill whatever it left running.

Paddle's launcher gives each rank a session of its own, so no signal to a process group reaches
them all. The command is also stopped when our stdin closes, which it does however our parent ends.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def wait_for(command):
    """The command's exit status, or 1 if stdin closes first."""
    no_stdin = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    child = os.posix_spawnp(
        command[0], command, os.environ, file_actions=[no_stdin], setsigdef=[signal.SIGPIPE]
    )
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if pid == 0 and select.select([sys.stdin], [], [], 0.05)[0]:
            return 1


def kill_descendants():
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    if sys.platform == "linux":  # orphans become our children, rather than init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(wait_for(sys.argv[1:]))
    finally:
        kill_descendants()
