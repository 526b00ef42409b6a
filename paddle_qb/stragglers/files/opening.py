"""Opens a file that may be gzipped, or a pipe, and too large to hold in memory."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from paddle_qb._reading import encoding_of

LONGEST_LINE = 100_000

_SAMPLE_BYTES = 1 << 18
# Real logs unpack to under 50 times their size. Each line costs as much time as 100 more bytes.
_MOST_GROWTH = 500
_BYTES_A_LINE = 100
_AS_WINDOWS_1252 = "paddle_qb.as_windows_1252"


class _CountedFile(io.FileIO):
    bytes_read = 0

    def readinto(self, buffer: Any) -> int:
        self.bytes_read += (size := super().readinto(buffer) or 0)
        return size


class _Unzipped(gzip.GzipFile):
    """Refuses a small file that unpacks to gigabytes of filler, which would take hours to read."""

    def __init__(self, file: "io.BufferedReader[_CountedFile]") -> None:
        super().__init__(fileobj=file)
        self._packed, self._work = file.raw, 0

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(partial(self.read, _SAMPLE_BYTES), b""))
        data = super().read(size)
        self._work += len(data) + _BYTES_A_LINE * max(data.count(b"\n"), data.count(b"\r"))
        if self._work > _MOST_GROWTH * max(self._packed.bytes_read, _SAMPLE_BYTES):
            raise ValueError(
                "it unpacks to far more than timings of its size can, so it is mostly blank or "
                "repeated lines; if that is meant, unpack it first"
            )
        return data


@contextmanager
def open_bytes(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """`peek()` gives the file's start. The file's name is added to any ValueError in the block."""
    with io.BufferedReader(_CountedFile(os.fspath(path)), _SAMPLE_BYTES) as file:
        try:
            unzipped = io.BufferedReader(_Unzipped(file), _SAMPLE_BYTES)
            yield unzipped if file.peek().startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def lines_of(file: io.BufferedReader) -> Iterator[str]:
    """The file's lines. A line longer than `LONGEST_LINE` comes in pieces."""
    text = io.TextIOWrapper(file, encoding_of(file.peek()), errors=_AS_WINDOWS_1252)
    return iter(partial(text.readline, LONGEST_LINE), "")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "backslashreplace"), error.end


# Excel saves a CSV in this encoding. In any other one, the numbers still read the same.
codecs.register_error(_AS_WINDOWS_1252, _as_windows_1252)
