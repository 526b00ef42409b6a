"""Escapes terminal output, so that names of users' files, hosts and tensors stay plain text."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from paddle_qb.log import printable

# We let tqdm's codes pass: a return at the start of a write, or a write of only cursor moves.
_PROGRESS_CODES = re.compile(r"\r|(?:\x1b\[A)+$|")


@contextmanager
def plain_output() -> Iterator[None]:
    stdout: Any = _PlainStream(sys.stdout)
    stderr: Any = _PlainStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _PlainStream:
    """Spells out control codes, and letters that the stream's encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        codes = _PROGRESS_CODES.findall(text)[0]
        plain = re.sub(r"[^\n\t]+", lambda line: printable(line[0]), text.removeprefix(codes))
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(codes + plain.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)
