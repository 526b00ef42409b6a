"""The run log: a folder of JSON-lines streams, each with one writer at a time.

Every line stands alone, with its format version, so that a line cut by a crash loses only itself.
"""

import contextlib
import io
import json
import math
import os
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from paddle_qb._reading import encoding_of
from paddle_qb.log import warn_once
from paddle_qb.telemetry.resumes import Head, standing

FORMAT = 1
LONGEST_LINE = 2**26  # characters; the loads and bias of 92 x 896 experts take about 2**20

_ENVELOPE = ("format", "attempt", "kind", "step", "stream")
_LINES_TO_RECOGNISE_A_STREAM = 100

Record = dict[str, Any]


def run_folder(folder: str | os.PathLike[str]) -> Path:
    """An absolute path, which survives a change of directory. A `~` from YAML is expanded here."""
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (Path's raises on `~name`)


class RunLogWriter:
    """Appends records to `folder/<stream>.jsonl`. A disk error gives a warning, and never raises.

    Each writer is one attempt at the run. For readers, it replaces what earlier attempts wrote to
    its stream, from its own lowest step on.
    """

    def __init__(self, folder: str | os.PathLike[str], stream: str) -> None:
        if not re.fullmatch(r"\w[\w.-]*", stream):
            raise ValueError(f"a stream's name must be a plain file name, not {stream!r}")
        folder = run_folder(folder)
        if folder.is_file():
            raise ValueError(f"the run log needs a folder, but {folder} is a file")
        self.path = folder / f"{stream}.jsonl"
        self.attempt = time.time_ns() // 1000
        self._file: io.FileIO | None = None

    def append(self, kind: str, step: int, **fields: Any) -> None:
        """Write one line. NumPy values become plain ones; NaN and infinities become null."""
        if taken := [name for name in _ENVELOPE if name in fields]:
            raise ValueError(f"the run log keeps these field names for itself: {taken}")
        record = {"format": FORMAT, "attempt": self.attempt, "kind": kind, "step": int(step)}
        try:
            self._write(_json_line(record | fields))
        except OSError as error:
            self.close()
            warn_once(
                f"run log {self.path}",
                f"cannot write the run log {self.path}: {error.strerror or error}. Training goes "
                "on, and so will the log once it can be written.",
                this_rank=True,
            )

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _write(self, line: bytes) -> None:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "a+")
            if _ends_mid_line(self._file):
                line = b"\n" + line
        while line:
            line = line[self._file.write(line) :]


def read_records(
    folder: str | os.PathLike[str], kinds: Collection[str] | None = None
) -> Iterator[Record]:
    """The records of these kinds (or of all), stream by stream, in the order they were written.

    Cut lines are skipped, and so are steps that a resume replaced. Each record gets a `stream` key.
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if not run_folder(folder).is_dir():
        raise ValueError(f"{folder} is not a folder; a run log is the folder given as log_dir")
    paths = sorted(path for path in run_folder(folder).glob("*.jsonl") if path.is_file())
    # Only a stream's end shows which steps were replaced, and a log may not fit in memory.
    every_head = [[_head(*each) for each in _numbered_records(path)] for path in paths]
    for path, heads in zip(paths, standing(every_head), strict=True):
        wanted = {head.line for head in heads if kinds is None or head.kind in kinds}
        for number, line in zip(range(max(wanted, default=-1) + 1), _lines(path), strict=False):
            if number in wanted and (record := _parse(line)):
                yield record | {"stream": path.stem}


def read_all_attempts(path: Path) -> Iterator[Record]:
    """One stream's records, including the steps that a resume replaced."""
    return (record for _, record in _numbered_records(path))


def damaged_lines(path: Path) -> list[int]:
    """The numbers, from 1, of a stream's lines that are neither blank nor a record."""
    return [
        number
        for number, line in enumerate(_lines(path), 1)
        if line.strip() and not _is_ours(_parse(line) or {}, path)
    ]


def newer_format(path: Path, version: int) -> ValueError:
    return ValueError(
        f"{path} is a run log of format {version}, and this paddle-qb reads up to {FORMAT}: "
        "upgrade it"
    )


def _ends_mid_line(file: io.FileIO) -> bool:
    size = os.fstat(file.fileno()).st_size
    return size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"


def _json_line(record: Record) -> bytes:
    try:
        text = json.dumps(record, separators=(",", ":"), allow_nan=False, default=_from_numpy)
    except ValueError:
        text = json.dumps(_without_nan(record), separators=(",", ":"), default=_from_numpy)
    return text.encode() + b"\n"


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"the run log cannot hold a {type(value).__name__}")
    return value.tolist()


def _without_nan(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _numbered_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each record with its line number. We stop early if the file does not begin like a stream."""
    is_stream = False
    for number, line in enumerate(_lines(path)):
        if (record := _parse(line)) and _is_ours(record, path):
            is_stream = True
            yield number, record
        elif not is_stream and number >= _LINES_TO_RECOGNISE_A_STREAM:
            return


def _head(number: int, record: Record) -> Head:
    stages = record["stages"] if type(record.get("stages")) is int else None
    return Head(number, record["attempt"], record["kind"], record["step"], stages)


def _is_ours(record: Record, path: Path) -> bool:
    version, *rest = (record.get(name) for name in ("format", "attempt", "kind", "step"))
    if type(version) is int and version > FORMAT and "kind" in record:
        raise newer_format(path, version)
    return version == FORMAT and list(map(type, rest)) == [int, str, int]


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(4))
    with path.open(encoding=encoding, errors="replace") as text:
        while line := text.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise ValueError(f"{path} has a line of over {LONGEST_LINE:,} characters")
            yield line


def _parse(line: str) -> Record | None:
    try:
        record = json.loads(line.strip("\0\ufeff"))  # Some file systems leave zeros after a crash.
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    for name in ("format", "attempt", "step", "stage", "stages"):  # Some tools save 1 as 1.0.
        if isinstance(record.get(name), float) and record[name].is_integer():
            record[name] = int(record[name])
    return record
