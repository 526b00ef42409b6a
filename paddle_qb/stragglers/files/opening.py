"""Opens a file that may be gzipped, or a pipe, and too large to hold in memory."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from paddle_qb._reading import WESTERN_ENCODINGS, guess_encoding

LONGEST_LINE = 100_000

_SAMPLE_BYTES = 1 << 18


@contextmanager
def open_bytes(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """`peek()` gives the file's start. A ValueError inside the block gains the file's name."""
    with io.BufferedReader(io.FileIO(os.fspath(path)), _SAMPLE_BYTES) as file:
        try:
            unzipped = io.BufferedReader(gzip.GzipFile(fileobj=file), _SAMPLE_BYTES)
            yield unzipped if file.peek().startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None
        except ValueError as error:
            joint = {"line": ", ", "is": " "}.get(str(error).partition(" ")[0], ": ")
            raise ValueError(f"{path}{joint}{error}") from None


def lines_of(file: io.BufferedReader) -> Iterator[str]:
    """A longer line than `LONGEST_LINE` comes in pieces."""
    sample = file.peek()
    while len(sample) > _SAMPLE_BYTES // 2 and not sample[-1:].isascii():
        sample = sample[:-4]  # It must not end inside a character.
    # A few letters among numbers cannot tell code pages apart: "Zürich" is also valid GB 18030.
    encoding = guess_encoding(sample, WESTERN_ENCODINGS) or "utf-8"
    text = io.TextIOWrapper(file, encoding, errors="backslashreplace")
    return iter(partial(text.readline, LONGEST_LINE), "")
