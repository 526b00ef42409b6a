"""Our files in a Trainer's checkpoints. Only rank 0 writes them."""

from collections.abc import Mapping
from pathlib import Path

from paddle_qb._writing import write_whole

# A zero-cost checkpoint is on disk long before this many later ones have begun.
_MOST_WAITING = 8


class CheckpointFiles:
    """Holds each file until its folder exists, which is steps later for a zero-cost checkpoint.

    We never create the folder, because a Trainer would mistake it for a finished checkpoint.
    """

    def __init__(self) -> None:
        self._waiting: dict[Path, Mapping[str, str]] = {}

    def add(self, folder: Path, texts: Mapping[str, str]) -> None:
        """`texts` are the files' contents, by name."""
        if texts:
            self._waiting = dict([*self._waiting.items(), (folder, texts)][-_MOST_WAITING:])
        self.write_waiting()

    def write_waiting(self) -> None:
        for folder in [each for each in self._waiting if each.is_dir()]:
            write_files(folder, self._waiting.pop(folder))


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        folder.mkdir(parents=True, exist_ok=True)
        with write_whole(folder / name) as draft:
            draft.write_text(text, encoding="utf-8")
