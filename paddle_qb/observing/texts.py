"""Micro-batches of tokens from users' texts, mixed as a job's data would be."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb._reading import read_text

_LARGEST_TEXT = 256 << 20
_LETTERS_A_TOKEN = 4  # roughly, so that a piece of text makes about one sequence
_NOT_CONTENT = ("role", "from", "id")


def pieces_of(paths: Sequence[Path], length: int) -> list[str]:
    """All the texts in pieces of about `length` tokens, shuffled the same way each time."""
    size = length * _LETTERS_A_TOKEN
    pieces = [piece for path in paths for text in _texts(path) for piece in _cut(text, size)]
    if not pieces:
        raise ValueError(f"there is no text in {', '.join(map(str, paths)):.300}")
    return [pieces[index] for index in np.random.default_rng(0).permutation(len(pieces))]


def micro_batches(
    pieces: list[str], encode: Callable[[str], list[int]], start: list[int], shape: tuple[int, ...]
) -> np.ndarray:
    """`[micro-batches, sequences, length]`, with fewer micro-batches if the pieces run out.

    Sequences are packed, so there is no padding. Each begins with the tokens of `start`.
    """
    count, sequences, length = shape
    own, tokens = length - len(start), []
    for piece in pieces:
        tokens += encode(piece)
        if len(tokens) >= count * sequences * own:
            break
    count = min(count, len(tokens) // (sequences * own))
    batches = np.empty((count, sequences, length), np.int64)
    batches[..., : len(start)] = start
    batches[..., len(start) :] = np.reshape(tokens[: count * sequences * own], (-1, sequences, own))
    return batches


def _texts(path: Path) -> list[str]:
    """A file's texts. From JSON we take only each record's strings, as a model would see them."""
    text = read_text(path, limit=_LARGEST_TEXT)
    if path.suffix.lower() not in (".json", ".jsonl"):
        return [text]
    try:
        records = json.loads(text)
    except (ValueError, RecursionError):
        lines = enumerate(text.split("\n"), 1)
        records = [_record(path, number, line) for number, line in lines if line.strip()]
    records = records if isinstance(records, list) else [records]
    return ["\n".join(_strings(record)) + "\n" for record in records]


def _record(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError(f"{path}, line {number}: this is not JSON") from None


def _strings(record: Any) -> Iterator[str]:
    waiting = [record]
    while waiting:
        match waiting.pop():
            case str(text):
                yield text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
            case list(items):
                waiting += reversed(items)
            case dict(fields):
                waiting += [fields[name] for name in reversed(fields) if name not in _NOT_CONTENT]


def _cut(text: str, size: int) -> Iterator[str]:
    """Cut the text into pieces, at the end of a line or word if a piece's second half has one."""
    start = 0
    while start < len(text):
        ends = (text.rfind(mark, start + size // 2, start + size) + 1 for mark in "\n ")
        end = next(filter(None, ends), start + size) if start + size < len(text) else len(text)
        if (piece := text[start:end]).strip():
            yield piece
        start = end
