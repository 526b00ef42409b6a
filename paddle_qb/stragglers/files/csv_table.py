"""A CSV of `step, rank, seconds`, and optionally `stage, tokens, host, expert_load`, as timings."""

import csv
import functools
import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, product
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.stragglers.detect.timings import MOST_CELLS, RankLayout, Timings

MOST_TITLE_LINES = 100

_REQUIRED = ("step", "rank", "seconds")
_AMOUNTS, _LABELS = ("seconds", "tokens", "expert_load"), ("step", "rank", "stage", "host")
_DELIMITERS = ",;\t|"
_FIRST_ROWS = 50_000  # These rows decide the decimal mark.
_ROWS_AT_A_TIME = 500
_COUNTS_REMEMBERED = 100_000
_LARGEST = 1e15
_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "<na>", "#nv"}
_MISSING |= {"nan", "none", "null", "\\n"}
_SPACES = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3})")
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ".,"}


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def lacking(self) -> list[str]:
        return [name for name in _REQUIRED if name not in self.names]


def find_header(lines: Iterable[str]) -> Header | None:
    """The first line that names the most required columns. Lines above it are a title."""
    headers = []
    for (number, line), delimiter in product(enumerate(lines, 1), _DELIMITERS):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:  # this line is not a row of a table
            continue
        headers.append(Header(number, delimiter, [_column_name(cell) for cell in cells]))
    best = min(headers, key=lambda header: len(header.lacking), default=None)
    return best if best and len(best.lacking) < len(_REQUIRED) else None


def read_table(header: Header, lines: Iterable[str]) -> Timings:
    """`lines` are those below the header."""
    if twice := [name for name in (*_AMOUNTS, *_LABELS) if header.names.count(name) > 1]:
        raise ValueError(f"line {header.line}: two columns are named {twice[0]}")
    rows = _rows(header, lines)
    batch = list(islice(rows, _FIRST_ROWS))
    table = _Table(header, [row[header.names.index("seconds")] for _, row in batch])
    while batch:
        table.add(*zip(*batch, strict=True))
        batch = list(islice(rows, _ROWS_AT_A_TIME))
    return table.timings()


def _rows(header: Header, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The rows of data, each as wide as the header and with the number of its first line."""
    reader = csv.reader(chain(lines, "\n"), delimiter=header.delimiter, skipinitialspace=True)
    width, step = len(header.names), header.names.index("step")
    line = next_line = header.line + 1
    try:
        for row in reader:
            line, next_line = next_line, header.line + reader.line_num + 1
            if len(row) == width and row[step].isdigit():
                yield line, row
            elif _is_data(row, line, header):
                yield line, (row + [""] * width)[:width]
    except csv.Error as error:
        raise ValueError(f"line {next_line}: {error}; is a quote never closed?") from None
    if row:  # The blank line that we added became part of a cell.
        raise ValueError(f"line {line}: a quote is never closed")


def _is_data(row: list[str], line: int, header: Header) -> bool:
    """False for a blank row, a comment, or the header of another file that was appended."""
    if not "".join(row).strip() or row[0].lstrip().startswith("#"):
        return False
    misfit = f"line {line}: the header has {len(header.names)} cells, but this row has {len(row)}"
    if len(row) <= max(map(header.names.index, _REQUIRED)):
        raise ValueError(misfit + "; is a quote never closed?" * ("\n" in row[-1]))
    if "".join(row[len(header.names) :]).strip():
        raise ValueError(misfit + "; quote numbers with a comma" * (header.delimiter == ","))
    return _column_name(row[header.names.index("step")]) != "step"


class _Table:
    """Takes rows of cells, and keeps them as numbers. Labels are numbered as they appear.

    The decimal mark in `first_seconds` decides whether "1.000" tokens means one or a thousand.
    """

    def __init__(self, header: Header, first_seconds: Sequence[str]) -> None:
        marks = [max(".,", key=cell.rfind) for cell in first_seconds if "." in cell or "," in cell]
        mark = self._decimal = max(".,", key=marks.count)
        self._decimal_is_sure = (mark == "." and header.delimiter != ";") or any(
            mark in cell and not _GROUPED[mark].fullmatch(cell.strip()) for cell in first_seconds
        )
        self._codes: dict[str, dict[Any, int]] = {name: {None: -1} for name in _LABELS}
        self._values: dict[str, array[Any]] = {name: array("i") for name in (*_LABELS, "line")}
        self._values |= {name: array("f") for name in _AMOUNTS if name in header.names}
        self._names = header.names
        self._parsers: dict[str, Callable[[str], float]] = {
            **{name: functools.cache(functools.partial(self._code, name)) for name in _LABELS},
            **dict.fromkeys(_AMOUNTS, functools.lru_cache(_COUNTS_REMEMBERED)(self._count)),
            "seconds": self._seconds,
        }

    def add(self, lines: Sequence[int], rows: Sequence[list[str]]) -> None:
        self._values["line"].extend(lines)
        for name, cells in zip(self._names, zip(*rows, strict=True), strict=True):
            try:
                if name in self._parsers:
                    self._values[name].extend(map(self._parsers[name], cells))
            except ValueError as error:
                line = self._values["line"][len(self._values[name])]
                raise ValueError(f"line {line}: {name} {error}") from None
        steps, ranks = len(self._codes["step"]) - 1, len(self._codes["rank"]) - 1
        if steps * ranks > MOST_CELLS:
            cause = f"{steps:,} steps x {ranks:,} ranks pass the limit of {MOST_CELLS:,} timings"
            raise ValueError(f"line {lines[-1]}: {cause}")

    def timings(self) -> Timings:
        lines = self._take("line")
        (steps, row), (ranks, column) = self._in_order("step"), self._in_order("rank")
        hosts = [*list(self._codes["host"])[1:], None]
        last_hosts = _by_rank(self._take("host"), column, len(ranks))  # A restart may move a rank.
        stages = self._stages(ranks, column, lines)
        layout = RankLayout(ranks, stages, tuple(hosts[code] for code in last_hosts))
        tables: dict[str, Any] = {}
        for name in (name for name in _AMOUNTS if name in self._values):
            values = self._take(name)
            tables[name] = table = np.full((len(steps), len(ranks)), np.nan, np.float32)
            table[row, column] = values
            clashes = np.flatnonzero((table[row, column] != values) & (values == values))
            if len(clashes):
                step, rank = row[clashes[0]], column[clashes[0]]
                first, *_, last = lines[(row == step) & (column == rank)]
                cause = f"step {steps[step]} of rank {ranks[rank]} is also on line {first}"
                raise ValueError(f"line {last}: {cause}, with other {name}")
        tables["seconds"][tables["seconds"] == 0] = np.nan  # Zero seconds means not measured.
        return Timings(steps, layout, **tables)

    def _seconds(self, cell: str) -> float:
        """A single comma or point is the decimal mark: 1,250 seconds most likely means 1.25."""
        if cell.replace(".", "", 1).isdecimal() and (value := float(cell)) < _LARGEST:
            return value
        is_lone = cell.count(",") + cell.count(".") == 1
        return _number(cell, max(".,", key=cell.rfind) if is_lone else self._decimal)

    def _count(self, cell: str) -> float:
        if not self._decimal_is_sure and _GROUPED[self._decimal].fullmatch(cell.strip()):
            raise ValueError(
                f"is {cell!r}, and the seconds do not show whether {self._decimal!r} marks "
                "decimals or thousands; write numbers like 1250 or 1.25"
            )
        return _number(cell, self._decimal)

    def _code(self, name: str, cell: str) -> int:
        label: str | int | None = None if cell.strip().lower() in _MISSING else cell.strip()
        if name != "host" and (label or name != "stage"):
            if not (number := self._count(cell)).is_integer():
                raise ValueError(f"must be a whole number, not {cell[:40]!r}")
            label = int(number)
        return self._codes[name].setdefault(label, len(self._codes[name]) - 1)

    def _take(self, name: str) -> np.ndarray:
        return np.asarray(self._values.pop(name))

    def _in_order(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's distinct numbers, sorted, and each row's place among them."""
        numbers = np.array(list(self._codes[name])[1:], np.int64)
        ordered, places = np.unique(numbers, return_inverse=True)
        return ordered, places.astype(np.int32)[self._take(name)]

    def _stages(self, ranks: np.ndarray, column: np.ndarray, lines: np.ndarray) -> np.ndarray:
        codes, stages = self._take("stage"), list(self._codes["stage"])[1:]
        if not stages:
            return np.zeros(len(ranks), np.int64)
        first = _by_rank(codes[::-1], column[::-1], len(ranks))
        wrong = np.flatnonzero((first[column] < 0) | ((codes >= 0) & (codes != first[column])))
        if len(wrong):
            rank, was = ranks[column[wrong[0]]], first[column[wrong[0]]]
            moved = f"is in stage {stages[codes[wrong[0]]]} here, but in {stages[was]} above"
            cause = "has no stage" if was < 0 else moved
            raise ValueError(f"line {lines[wrong[0]]}: rank {rank} {cause}")
        return np.array(stages, np.int64)[first]


def _number(cell: str, decimal: str) -> float:
    """NaN if it is missing."""
    if cell.strip().lower() in _MISSING:
        return math.nan
    text = _SPACES.sub("", unicodedata.normalize("NFKC", cell).strip().lstrip("'"))
    thousands = "," if decimal == "." else "."
    whole, mark, fraction = text.partition(decimal)
    if _GROUPED[thousands].fullmatch(whole):
        text = whole.replace(thousands, "") + mark + fraction
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"must be a number, not {cell[:40]!r}") from None
    if value < 0 or value >= _LARGEST:
        wanted = "zero or more" if value < 0 else f"less than {_LARGEST:.0e}"
        raise ValueError(f"must be {wanted}, not {cell[:40]!r}")
    return value


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower())).removesuffix("_s")


def _by_rank(codes: np.ndarray, column: np.ndarray, ranks: int) -> np.ndarray:
    """Each rank's last code that is not missing."""
    last = np.full(ranks, -1)
    if (known := codes >= 0).any():
        last[column[known]] = codes[known]
    return last
