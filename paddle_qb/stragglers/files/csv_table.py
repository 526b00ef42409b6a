"""A CSV of `step, rank, seconds`, and optionally `stage, tokens, host, expert_load`, as timings."""

import io
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from paddle_qb._files import encoding_of
from paddle_qb.stragglers.detect.timings import MOST_CELLS, RankLayout, Timings
from paddle_qb.stragglers.files import csv_cells
from paddle_qb.stragglers.files.csv_numbers import plain_columns
from paddle_qb.stragglers.files.csv_rows import Block, BrokenLine, read_chunks, read_header, split

LARGEST_FILE = 4 << 30

_AMOUNTS = ("seconds", "tokens", "expert_load")


def read_csv(path: Path) -> Timings:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is larger than the limit of {LARGEST_FILE:,} bytes")
    with path.open("rb") as file:
        start = file.peek(4)
        if not start:
            raise ValueError(f"{path} is empty")
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError(f"{path} is a workbook or an archive; save the table as CSV")
        try:
            with io.TextIOWrapper(file, encoding_of(start), errors="surrogateescape") as text:
                return _read(text)
        except BrokenLine as error:
            raise ValueError(f"{path}, {error}") from None
        except UnicodeError as error:
            raise ValueError(f"{path} is damaged text: {error}") from None


def _read(text: TextIO) -> Timings:
    header = read_header(text)
    columns = _Columns()
    for line, chunk in read_chunks(text, header):
        if columns.decimal == "." and (plain := plain_columns(chunk, header)):
            columns.add_plain(line, plain)
        elif len((block := split(chunk, line, header)).lines):
            columns.add(block)
    return columns.timings()


class _Labels(dict[str, int]):
    """Numbers the distinct values of a column, and so parses each spelling only once."""

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse
        self.codes: dict[Any, int] = {None: -1}

    def __missing__(self, cell: str) -> int:
        self[cell] = code = self.codes.setdefault(self._parse(cell), len(self.codes) - 1)
        return code

    def of_column(self, values: np.ndarray) -> np.ndarray:
        """The codes of names, or of whole numbers."""
        if values.dtype == object:
            return np.fromiter(map(self.__getitem__, values.tolist()), np.int32, len(values))
        numbers, places = np.unique(values.astype(np.int64), return_inverse=True)
        return np.array([self[str(number)] for number in numbers.tolist()], np.int32)[places]

    def values_by_code(self) -> list[Any]:
        return list(self.codes)[1:]


class _Columns:
    def __init__(self) -> None:
        self.decimal = ""
        """The file's decimal mark, once a block has shown it."""
        self._labels = {name: _Labels(self._needed) for name in ("step", "rank")}
        self._labels["stage"] = _Labels(lambda cell: csv_cells.whole_number(cell, self.decimal))
        self._labels["host"] = _Labels(csv_cells.name)
        self._blocks: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, block: Block) -> None:
        self.decimal = self.decimal or csv_cells.decimal_mark(block.cells["seconds"])
        for name in block.cells:
            if name in _AMOUNTS:
                self._blocks[name].append(self._amounts(name, block))
            else:
                self._blocks[name].append(
                    _parsed(name, block, self._labels[name].__getitem__, "i4")
                )
        self._add_lines(block.lines)

    def add_plain(self, first_line: int, columns: dict[str, np.ndarray]) -> None:
        for name, values in columns.items():
            self._blocks[name].append(
                values.astype("f4") if name in _AMOUNTS else self._labels[name].of_column(values)
            )
        self._add_lines(first_line + np.arange(len(columns["step"])))

    def timings(self) -> Timings:
        lines = self._take("line")
        (steps, row), (ranks, column) = self._in_order("step"), self._in_order("rank")
        layout = RankLayout(ranks, self._stages(ranks, column, lines), self._hosts(ranks, column))
        tables: dict[str, Any] = {}
        for name in (name for name in _AMOUNTS if name == "seconds" or name in self._blocks):
            values = self._take(name)
            tables[name] = table = np.full((len(steps), len(ranks)), np.nan, np.float32)
            table[row, column] = values
            clashes = np.flatnonzero((table[row, column] != values) & (values == values))
            if len(clashes):
                step, rank = row[clashes[0]], column[clashes[0]]
                first, *_, last = lines[(row == step) & (column == rank)]
                cause = f"step {steps[step]} of rank {ranks[rank]} is also on line {first}"
                raise BrokenLine(last, f"{cause}, with other {name}")
        tables["seconds"][tables["seconds"] == 0] = np.nan  # No work takes no time.
        return Timings(steps, layout, **tables)

    def _add_lines(self, lines: np.ndarray) -> None:
        self._blocks["line"].append(lines.astype(np.uint32))
        steps, ranks = (len(self._labels[name].codes) - 1 for name in ("step", "rank"))
        if steps * ranks > MOST_CELLS:
            cause = f"{steps:,} steps x {ranks:,} ranks pass the limit of {MOST_CELLS:,} timings"
            raise BrokenLine(lines[-1], cause)

    def _needed(self, cell: str) -> int:
        if (number := csv_cells.whole_number(cell, self.decimal)) is None:
            raise ValueError("a whole number")
        return number

    def _amounts(self, name: str, block: Block) -> np.ndarray:
        cells = block.cells[name]
        # Among decimal commas, a point in a count parts the thousands.
        if name == "seconds" or self.decimal == ".":
            values = csv_cells.plain_amounts(cells, comma_is_decimal=name == "seconds")
            if values is not None:
                return values
        parse = csv_cells.seconds if name == "seconds" else csv_cells.amount
        return _parsed(name, block, lambda cell: parse(cell, self.decimal), "f4")

    def _take(self, name: str) -> np.ndarray:
        return np.concatenate(self._blocks.pop(name, [np.zeros(0, np.int32)]))

    def _in_order(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's distinct numbers, sorted, and each row's place among them."""
        numbers = np.array(self._labels[name].values_by_code(), np.int64)
        ordered, places = np.unique(numbers, return_inverse=True)
        return ordered, places.astype(np.int32)[self._take(name)]

    def _stages(self, ranks: np.ndarray, column: np.ndarray, lines: np.ndarray) -> np.ndarray:
        codes, stages = self._take("stage"), self._labels["stage"].values_by_code()
        if not stages:
            return np.zeros(len(ranks), np.int64)
        first = _by_rank(codes[::-1], column[::-1], len(ranks))
        wrong = np.flatnonzero((first[column] < 0) | ((codes >= 0) & (codes != first[column])))
        if len(wrong):
            rank, was = ranks[column[wrong[0]]], first[column[wrong[0]]]
            moved = f"is in stage {stages[codes[wrong[0]]]} here, but in {stages[was]} above"
            raise BrokenLine(lines[wrong[0]], f"rank {rank} {'has no stage' if was < 0 else moved}")
        return np.array(stages, np.int64)[first]

    def _hosts(self, ranks: np.ndarray, column: np.ndarray) -> tuple[str | None, ...]:
        """A restart may move a rank; the last host counts."""
        hosts = [*self._labels["host"].values_by_code(), None]
        return tuple(hosts[code] for code in _by_rank(self._take("host"), column, len(ranks)))


def _by_rank(codes: np.ndarray, column: np.ndarray, ranks: int) -> np.ndarray:
    """Each rank's last code that is not missing."""
    last = np.full(ranks, -1)
    known = codes >= 0
    if known.any():
        last[column[known]] = codes[known]
    return last


def _parsed(name: str, block: Block, parse: Callable[[str], Any], dtype: str) -> np.ndarray:
    cells = iter(block.cells[name])
    try:
        return np.fromiter(map(parse, cells), dtype, len(block.lines))
    except ValueError as error:
        place = len(block.lines) - 1 - sum(1 for _ in cells)
        cell = block.cells[name][place]
        raise BrokenLine(block.lines[place], f"{name} must be {error}, not {cell[:40]!r}") from None
