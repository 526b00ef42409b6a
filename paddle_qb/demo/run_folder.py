"""A run's folder: config.yaml, checkpoints/step-N.npz, and the run log beside them."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from paddle_qb.demo.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from paddle_qb.demo.config import Config, write_config
from paddle_qb.log import get_logger

_CHECKPOINTS_KEPT = 2  # one to fall back on


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self._checkpoints = path / "checkpoints"

    def require_run(self) -> None:
        if not self._holds_run():
            raise ValueError(f"{self.path} holds no run of paddle-qb train")

    def require_unused(self) -> None:
        if self._holds_run():
            raise ValueError(f"{self.path} holds a run: pass --resume, or choose another --out")
        if self.path.exists() and any(self.path.iterdir()):
            raise ValueError(f"{self.path} is not empty: choose another --out")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock out other jobs. The system releases the lock when this process ends, in any way."""
        self._checkpoints.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._checkpoints, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another paddle-qb train is writing to {self.path}") from None
            except OSError:
                pass  # a network file system without locks
            for draft in [*self.path.glob(".*.partial"), *self._checkpoints.glob(".*.partial")]:
                draft.unlink()  # left by a job that was killed as it wrote
            yield
        finally:
            os.close(descriptor)

    def save_config(self, config: Config) -> None:
        write_config(self.config_file, config)

    def save(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._checkpoints / f"step-{checkpoint.step:06}.npz", checkpoint)
        # Files of later steps are damaged ones that a resume skipped, so they do not count as kept.
        reached = [path for step, path in self._newest_first() if step <= checkpoint.step]
        for path in reached[_CHECKPOINTS_KEPT:]:
            path.unlink()

    def last_checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that is not damaged."""
        for _, path in self._newest_first():
            try:
                return read_checkpoint(path)
            except DamagedCheckpoint as error:
                get_logger("train").warning("%s", error)
        return None

    def _holds_run(self) -> bool:
        """Whether `paddle-qb train` made this folder, even if it was killed before a checkpoint."""
        if not self._checkpoints.is_dir():
            return False
        return bool(self._newest_first()) or not any(self._checkpoints.glob("[!.]*"))

    def _newest_first(self) -> list[tuple[int, Path]]:
        found = [
            (int(match[1]), path)
            for path in self._checkpoints.iterdir()
            if (match := re.fullmatch(r"step-(\d+)\.npz", path.name))
        ]
        return sorted(found, reverse=True)
