"""The ranks talk through files here, since a hang may take the collectives and rank 0 with it."""

import contextlib
import json
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import paddle.distributed as dist

from paddle_qb._files import write_whole
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.stragglers.detect.findings import name_ranks
from paddle_qb.stragglers.remedies.eviction.verdict import Answer

VERDICT = "verdict.json"

_PREFIX = ".meeting-"
_LONGEST_POLL = 1.0


class Meeting:
    """One run's files, in a hidden part of `folder`. Making one is a collective."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        name, error = from_every_rank(_prepare(folder) if self._rank == 0 else None)[0]
        if error:
            raise ValueError(f"evict cannot write to its folder: {error}")
        self._room = folder / name
        self._answers = self._room / "answers"
        sees = from_every_rank(self._answers.is_dir())
        if blind := [rank for rank, seen in enumerate(sees) if not seen]:
            raise ValueError(
                f"evict needs a folder that all ranks share, but what rank 0 wrote to {folder} "
                f"cannot be seen by {name_ranks(blind)}"
            )

    def post(self, topic: str, text: str) -> None:
        """For signs of life. One that is lost or torn does no harm, and must not end the job."""
        with contextlib.suppress(OSError):
            (self._room / topic).write_text(text, "utf-8")

    def read(self, topic: str) -> str:
        try:
            return (self._room / topic).read_text("utf-8", "replace")
        except OSError:
            return ""

    def answer(self, answer: Answer, seconds: float) -> list[int]:
        """The ranks that have answered, once all have or `seconds` are over."""
        _write_json(self._answers / f"{self._rank}.json", asdict(answer))
        _wait(lambda: len(self._present()) == self._ranks or bool(self.read("outcome")), seconds)
        return self._present()

    def take_the_chair(self) -> bool:
        """True for one rank only, even if two disagree on who is present."""
        try:
            (self._room / "chair").mkdir()
        except FileExistsError:
            return False
        return True

    def answers(self) -> dict[int, Answer]:
        return {
            rank: Answer(**json.loads((self._answers / f"{rank}.json").read_bytes()))
            for rank in self._present()
        }

    def write_verdict(self, verdict: dict[str, Any]) -> Path:
        _write_json(self._folder / VERDICT, verdict)
        return self._folder / VERDICT

    def adjourn(self, outcome: str) -> None:
        with write_whole(self._room / "outcome") as draft:
            draft.write_text(outcome, "utf-8", "replace")

    def outcome(self, seconds: float) -> str:
        """Waits for it: a launcher kills every rank, and the hook, as soon as one exits."""
        _wait(lambda: bool(self.read("outcome")), seconds)
        return self.read("outcome")

    def _present(self) -> list[int]:
        return sorted(int(path.stem) for path in self._answers.glob("[0-9]*.json"))


def _prepare(folder: Path) -> tuple[str, str | None]:
    """The new meeting's name, and any error. An earlier verdict must not pass for this run's."""
    name = f"{_PREFIX}{uuid.uuid4().hex}"
    try:
        for old in folder.glob(f"{_PREFIX}*"):
            shutil.rmtree(old, ignore_errors=True)
        (folder / name / "answers").mkdir(parents=True)
        if (folder / VERDICT).exists():
            numbered = (folder / f"verdict-{number}.json" for number in count(1))
            (folder / VERDICT).rename(next(path for path in numbered if not path.exists()))
    except OSError as error:
        return name, str(error)
    return name, None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with write_whole(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def _wait(is_over: Callable[[], bool], seconds: float) -> None:
    began = time.monotonic()
    while not is_over() and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.02 + waited / 10, _LONGEST_POLL))
