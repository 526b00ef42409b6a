"""The ranks agree through files, since a hang may also stop the collectives and rank 0."""

import contextlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import paddle.distributed as dist

from paddle_qb._writing import write_whole
from paddle_qb.log import name_ranks, warn_once
from paddle_qb.parallel.objects import from_every_rank, on_rank_0

_VERDICT = "verdict.json"
_PREFIX = ".rendezvous-"
_LONGEST_POLL = 1.0


class FileRendezvous:
    """One run's files, in a hidden subfolder of `folder`. Creating it is a collective."""

    def __init__(self, folder: Path) -> None:
        self._verdict = folder / _VERDICT
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        try:
            self._shared = folder / on_rank_0(lambda: _prepare(folder))
        except OSError as error:
            raise ValueError(f"evict cannot write to its folder: {error}") from None
        self._answers = self._shared / "answers"
        sees = from_every_rank(self._answers.is_dir())
        if unshared := [rank for rank, seen in enumerate(sees) if not seen]:
            raise ValueError(
                f"evict needs a folder that all ranks share, but what rank 0 wrote to {folder} "
                f"cannot be seen by {name_ranks(unshared)}"
            )

    def post(self, topic: str, text: str) -> None:
        """Write a heartbeat. A lost or partial one does no harm, and must not end the job."""
        with contextlib.suppress(OSError):
            (self._shared / topic).write_text(text, "utf-8")

    def read(self, topic: str) -> str:
        try:
            return (self._shared / topic).read_text("utf-8", "replace")
        except OSError:
            return ""

    def answer(self, answer: dict[str, Any], seconds: float) -> list[int]:
        """Post this rank's answer, and return the ranks that have answered.

        It waits until all have answered, or none has moved for `seconds`. A rank that is still
        saving keeps the heartbeat going, so the others wait for it.
        """
        _write(self._answers / f"{self._rank}.json", json.dumps(answer))

        def is_complete() -> bool:
            return len(self._present()) == self._ranks or bool(self.read("result"))

        beat = None
        while beat != (beat := self.read("heartbeat")) and not is_complete():
            _wait(is_complete, seconds)
        return self._present()

    def answers(self) -> dict[int, dict[str, Any]]:
        return {r: json.loads((self._answers / f"{r}.json").read_bytes()) for r in self._present()}

    def elect_leader(self) -> bool:
        """True for one rank only, even if two disagree on who is present."""
        try:
            (self._shared / "leader").mkdir()
        except FileExistsError:
            return False
        return True

    def write_verdict(self, verdict: dict[str, Any]) -> Path:
        _archive(self._verdict)
        _write(self._verdict, json.dumps(verdict, indent=2) + "\n")
        return self._verdict

    def publish_result(self, result: str) -> None:
        _write(self._shared / "result", result)

    def wait_for_result(self, seconds: float) -> str:
        """Every rank must wait: once one exits, a launcher kills the others and the hook."""
        _wait(lambda: self.read("result"), seconds)
        return self.read("result")

    def _present(self) -> list[int]:
        return sorted(int(path.stem) for path in self._answers.glob("[0-9]*.json"))


def _prepare(folder: Path) -> str:
    """Create a new rendezvous and return its name.

    An earlier launch's verdict is archived, so that nobody takes it for this launch's.
    """
    # Paddle's launcher draws this name once, and keeps it when it restarts the ranks by itself.
    launcher = os.environ.get("POD_NAME") if "PADDLE_TRAINER_ID" in os.environ else None
    launch = uuid.uuid5(uuid.NAMESPACE_OID, ascii(launcher)) if launcher else uuid.uuid4()
    earlier = list(folder.glob(f"{_PREFIX}*"))
    if not any(launch.hex in old.name for old in earlier):
        _archive(folder / _VERDICT)
    elif (folder / _VERDICT).exists():
        warn_once(
            "restarted after an eviction",
            "The launcher restarted this job after an eviction, and does not leave hosts out. "
            f"{folder / _VERDICT} still stands.",
        )
    for old in earlier:
        shutil.rmtree(old, ignore_errors=True)
    name = f"{_PREFIX}{launch.hex}-{uuid.uuid4().hex}"
    (folder / name / "answers").mkdir(parents=True)
    return name


def _archive(verdict: Path) -> None:
    if verdict.exists():
        numbered = (verdict.with_stem(f"verdict-{number}") for number in count(1))
        verdict.rename(next(path for path in numbered if not path.exists()))


def _write(path: Path, text: str) -> None:
    with write_whole(path) as draft:
        draft.write_text(text, "utf-8", "replace")


def _wait(is_over: Callable[[], object], seconds: float) -> None:
    began = time.monotonic()
    while not is_over() and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.02 + waited / 10, _LONGEST_POLL))
