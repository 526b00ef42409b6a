"""A job that starts at step 1 moves any existing log to `earlier-N/`, so that no log is lost."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from paddle_qb.log import get_logger, printable
from paddle_qb.telemetry.load_sample import segment_files

_STREAM = re.compile(r"(?:balance|metrics)-(\d+)\.jsonl")


def set_aside_stage(run: Path, stage: int, stages: int) -> None:
    """Stages start at different times, so each moves only files that no other stage will write."""
    streams = ((_STREAM.fullmatch(path.name), path) for path in sorted(run.glob("*.jsonl")))
    files = [(int(match[1]), path) for match, path in streams if match]
    files += [(file.stage, file.path) for file in segment_files(run)]
    set_aside(run, (path for of, path in files if of == stage or stage == 0 < stages <= of))


def set_aside(run: Path, files: Iterable[Path]) -> None:
    """Move those of `files` that exist. The caller holds the claim on their stream."""
    names = [path.relative_to(run) for path in files if path.is_file()]
    if not names:
        return
    folder = _folder_for(run, names)
    try:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (run / name).rename(folder / name)
    except OSError as error:
        raise ValueError(
            f"this job starts at step 1, and would hide the log of another in {run}, which cannot "
            f"be moved ({error.strerror}): give this job a log_dir of its own"
        ) from None
    moved = f"This job starts at step 1, so the earlier log in {run} is now in {folder}."
    get_logger().info("%s", printable(moved))


def _folder_for(run: Path, names: list[Path]) -> Path:
    """The newest folder, if this job's other writers have made it; else the next."""
    free = next(n for n in itertools.count(1) if not (run / f"earlier-{n}").exists())
    newest = run / f"earlier-{free - 1}"
    is_ours = free > 1 and not any((newest / name).exists() for name in names)
    return newest if is_ours else run / f"earlier-{free}"
