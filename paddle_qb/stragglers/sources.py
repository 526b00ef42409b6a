"""Opens the path that a user gives, and chooses the reader by its content."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from tqdm import tqdm

from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.corruption import first_of_each
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.detect.launches import analyse_launches
from paddle_qb.stragglers.detect.timings import Timings
from paddle_qb.stragglers.files.console_log import Launch, read_launches, timings_of
from paddle_qb.stragglers.files.csv_table import MOST_TITLE_LINES, find_header, read_table
from paddle_qb.stragglers.files.opening import lines_of, open_bytes
from paddle_qb.stragglers.files.profiler import read_profiles
from paddle_qb.stragglers.files.straggler_log import read_straggler_log
from paddle_qb.stragglers.trace.diagnose import diagnose_trace

_KINDS = (
    "The kinds that can be read are the log_dir of a StragglerCallback and, also gzipped: the log "
    "folder of paddle.distributed.launch, with a Trainer's step lines in workerlog.N; Megatron's "
    "console log; a folder of Paddle profiler traces; a per-operation Parquet trace; and a CSV "
    "with the columns step, rank and seconds."
)
_ARCHIVE = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|.{257}ustar *\0", re.DOTALL)
_PROFILE = b'"traceEvents"'


def diagnose(path: str | os.PathLike[str]) -> Diagnosis:
    """The stragglers of a run folder, a job's console logs or traces, or a CSV of timings."""
    path = Path(path)
    if not path.is_dir():
        return _diagnose_file(path)
    if diagnosis := diagnose_run(path):
        return diagnosis
    if profiles := [*filter(_is_profile, _files(path, "*.json"))]:
        return analyse(read_profiles(path, _with_progress(profiles)))
    if launches := timings_of(map(_launches_in, _with_progress(_files(path, "workerlog.*[0-9]")))):
        return analyse_launches(launches)
    raise ValueError(f"{path} holds no timings. {_KINDS}")


def diagnose_run(folder: Path) -> Diagnosis | None:
    """None if no StragglerCallback wrote to the folder."""
    if (run := read_straggler_log(folder)) is None:
        return None
    launches, corruption = run
    diagnosis = analyse_launches(launches)
    return replace(diagnosis, findings=(*first_of_each(corruption), *diagnosis.findings))


def _diagnose_file(path: Path) -> Diagnosis:
    with open_bytes(path) as file:  # only once, as it may be a pipe
        if not (start := file.peek()):
            raise ValueError("it is empty")
        if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            return diagnose_trace(file)
        if _ARCHIVE.match(start):
            raise ValueError("it is a workbook or an archive; save the table as CSV, or unpack it")
        if _PROFILE in start:
            raise ValueError(
                "it is a profiler's trace. If it is Paddle's, name its folder instead, as that is "
                "read as a whole. PyTorch's traces cannot be read"
            )
        if path.name == "stragglers.jsonl":
            raise ValueError("name its folder instead, as that is read as a whole")
        return analyse_launches(_timings_in(lines_of(file)))


def _timings_in(lines: Iterator[str]) -> list[Timings]:
    first = list(islice(lines, MOST_TITLE_LINES + 1))
    header = find_header(first)
    if header and not header.lacking:
        return [read_table(header, chain(first[header.line :], lines))]
    if launches := timings_of([read_launches(chain(first, lines))]):
        return launches
    cause = "it holds no timings"
    if header:
        cause = f"line {header.line}: a CSV's header lacks {' and '.join(header.lacking)}"
    raise ValueError(f"{cause}. {_KINDS}")


def _files(folder: Path, name: str) -> list[Path]:
    """The matching files, also in subfolders, since each host may have its own."""
    patterns = (f"{within}{name}{ending}" for within in ("", "*/") for ending in ("", ".gz"))
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _is_profile(path: Path) -> bool:
    with open_bytes(path) as file:
        return ".paddle_trace." in path.name or _PROFILE in file.peek()


def _launches_in(path: Path) -> list[Launch]:
    with open_bytes(path) as file:
        return read_launches(lines_of(file))


def _with_progress(paths: list[Path]) -> Iterable[Path]:
    return tqdm(paths, unit="file", disable=None, delay=1, leave=False)
