"""A job that starts at step 1 moves the log that it finds to `earlier-N/`, so that none is lost."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from paddle_qb.log import warn_once
from paddle_qb.telemetry.load_sample import segment_files

_STREAM = re.compile(r"(?:balance|metrics)-(\d+)\.jsonl")


def set_aside_stage(run: Path, stage: int, stages: int) -> None:
    """Stages start at different times, so each moves only files that no other stage will write."""
    streams = ((_STREAM.fullmatch(path.name), path) for path in sorted(run.glob("*.jsonl")))
    files = [(int(match[1]), path) for match, path in streams if match]
    files += [(file.stage, file.path) for file in segment_files(run)]
    set_aside(run, (path for of, path in files if of == stage or stage == 0 < stages <= of))


def set_aside(run: Path, files: Iterable[Path]) -> None:
    """Move those of `files` that exist. A job that is still writing one follows it there."""
    names = [path.relative_to(run) for path in files if path.is_file()]
    if not names:
        return
    folder = _folder_for(run, names)
    try:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (run / name).rename(folder / name)
        outcome = f"It is now in {folder}."
    except OSError as error:
        outcome = f"This job's steps will hide it, as it cannot be moved: {error.strerror}."
    warn_once(
        f"earlier job {folder}",
        f"This job starts at step 1, but {run} holds the log of another. {outcome}",
    )


def _folder_for(run: Path, names: list[Path]) -> Path:
    """The newest folder, if this job's other writers have made it; else the next."""
    free = next(n for n in itertools.count(1) if not (run / f"earlier-{n}").exists())
    newest = run / f"earlier-{free - 1}"
    is_ours = free > 1 and not any((newest / name).exists() for name in names)
    return newest if is_ours else run / f"earlier-{free}"
