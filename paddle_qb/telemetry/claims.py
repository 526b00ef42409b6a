"""Each stream of a run log has one writer at a time, since a second would look like a resume."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

# By lock file: this process's claim, and the descriptor that holds its lock.
_held: dict[Path, tuple["Claim", int | None]] = {}
os.register_at_fork(after_in_child=_held.clear)


class Claim:
    """The right to write a stream. The system releases it when this process ends, in any way.

    If another job holds it, that job is still running, so this one is refused. If a callback of
    this process holds it, that callback may just have been left open, as when a notebook cell runs
    again. So we close it with its `close`, and refuse it if it ever writes again.
    """

    def __init__(self, folder: Path, stream: str, close: Callable[[], None]) -> None:
        self._folder = folder
        self._path = Path(os.path.realpath(folder), f".{stream}.lock")
        self._close = close
        self._was_taken_over = False

    def hold(self) -> None:
        """Call it before each write. It costs nothing once the claim is held."""
        if self._was_taken_over:
            raise ValueError(
                f"another callback has begun to log to {self._folder}, and the two would replace "
                "each other's steps: give each callback a log_dir of its own"
            )
        earlier, _ = _held.get(self._path, (None, None))
        if earlier is self:
            return
        if earlier:
            earlier._close()
            earlier.release()
            earlier._was_taken_over = True
        _held[self._path] = self, self._lock()

    def release(self) -> None:
        holder, descriptor = _held.get(self._path, (None, None))
        if holder is self:
            del _held[self._path]
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)

    def _lock(self) -> int | None:
        """None if the folder cannot be written, which the stream's writer reports."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return None
        try:
            # An `flock` lock would survive in the forked data loaders of a job that was killed.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            raise ValueError(
                f"another job is logging to {self._folder}, and this one would replace its steps: "
                "give each job a log_dir of its own, or end the other job first"
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        return descriptor
