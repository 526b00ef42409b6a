"""A CSV of `step, rank, seconds`, and optionally `stage, tokens, host, expert_load`, as timings."""

import math
import re
import unicodedata
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.stragglers.detect.timings import MOST_CELLS, RankLayout, Timings

MOST_TITLE_LINES = 100

_REQUIRED = ("step", "rank", "seconds")
_AMOUNTS, _IDS = ("seconds", "tokens", "expert_load"), ("step", "rank", "stage")
# Typecodes in memory, and what NumPy can parse without our help.
_KEPT_AS = dict.fromkeys(_AMOUNTS, "f") | dict.fromkeys(_IDS, "q") | {"host": "i"}
_PLAIN = dict.fromkeys(_KEPT_AS, "i8") | {"seconds": "f8", "host": "O"}
_DELIMITERS = ",;\t|"
_FIRST_LINES = 50_000  # They settle the decimal mark.
_LINES = 2000
_LONGEST_QUOTE = 1 << 17
_MOST_SPELLINGS = 1 << 17
_LARGEST = 1e15
_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "<na>", "#nv"}
_MISSING |= {"nan", "none", "null", "\\n"}
_SPACES = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3})")
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ".,"}

_parse = partial(np.loadtxt, comments=None, quotechar='"', ndmin=1, encoding=None)


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def lacking(self) -> list[str]:
        return [name for name in _REQUIRED if name not in self.names]

    def row_type(self, dtypes: dict[str, str]) -> np.dtype:
        """Columns without a dtype are read as text."""
        return np.dtype([(str(at), dtypes.get(name, "O")) for at, name in enumerate(self.names)])


def find_header(lines: Iterable[str]) -> Header | None:
    """The first line that names the most of the required columns; above it is a title."""
    headers = [
        Header(number, delimiter, list(map(_column_name, _cells(line, delimiter) or [])))
        for (number, line), delimiter in product(enumerate(lines, 1), _DELIMITERS)
    ]
    best = min(headers, key=lambda header: len(header.lacking), default=None)
    return best if best and len(best.lacking) < len(_REQUIRED) else None


def read_table(header: Header, lines: Iterator[str]) -> Timings:
    """`lines` are those below the header."""
    if twice := [name for name in _KEPT_AS if header.names.count(name) > 1]:
        raise ValueError(f"line {header.line}: two columns are named {twice[0]}")
    table, line, size = _Table(header), header.line + 1, _FIRST_LINES
    while block := list(islice(lines, size)):
        # NumPy's integer parser takes some letters beyond ASCII for digits.
        may_be_plain = table.decimal and all(map(str.isascii, block))
        # The quickest way that fits: as plain numbers, as text, or else row by row.
        for dtypes in [_PLAIN, {}] if may_be_plain else [{}]:
            with suppress(ValueError, Warning):
                table.add(_one_row_a_line(block, header, dtypes), line + np.arange(len(block)))
                break
        else:
            table.add(*_data_rows(block, lines, line, header))
        line, size = line + len(block), _LINES
    return table.timings()


def _one_row_a_line(block: list[str], header: Header, dtypes: dict[str, str]) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Before 2.3, NumPy reads 1.5 as the integer 1 and warns.
        rows = _parse(block, header.row_type(dtypes), delimiter=header.delimiter)
    if len(rows) < len(block) or ' "' in "".join(block) or not _cells(block[-1], header.delimiter):
        raise ValueError("blank lines, or quotes that need a closer look")
    return rows


def _data_rows(
    block: list[str], rest: Iterator[str], first_line: int, header: Header
) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and each one's line. `block` grows from `rest` if it ends inside a quoted cell."""
    rows, text, width = {}, "", len(header.names)
    for number, line in enumerate(block, first_line):
        if not text:
            start = number
        if (row := _cells(text := text + line, header.delimiter)) is not None:
            text = ""
            if _is_data(row, start, header):
                rows[start] = tuple(row + [""] * width)[:width]
        elif len(text) > _LONGEST_QUOTE:
            break
        elif number - first_line == len(block) - 1:
            block += islice(rest, 1)
    if text:
        raise ValueError(f"line {start}: a quote is never closed")
    return np.array(list(rows.values()), header.row_type({})), np.array(list(rows))


def _cells(text: str, delimiter: str) -> list[str] | None:
    """Of one row; None if a quote is still open at its end."""
    if ' "' in text:  # NumPy sees a quote only at the very start of a cell.
        text = re.sub(f'(^|[{delimiter}]) +"', r'\1"', text)
    *cells, end = _parse([text.removesuffix("\n") + delimiter], object, delimiter=delimiter)
    return None if end else cells


def _is_data(row: list[str], line: int, header: Header) -> bool:
    if len(row) == len(header.names) and row[header.names.index("step")].isdigit():
        return True
    if not "".join(row).strip() or row[0].lstrip().startswith("#"):
        return False
    misfit = f"line {line}: the header has {len(header.names)} cells, but this row has {len(row)}"
    if len(row) <= max(map(header.names.index, _REQUIRED)):
        raise ValueError(misfit)
    if "".join(row[len(header.names) :]).strip():
        raise ValueError(misfit + "; quote numbers with a comma" * (header.delimiter == ","))
    return _column_name(row[header.names.index("step")]) != "step"


class _Parsed(dict[str, float]):
    """Parses each spelling once. It takes half the time of `functools.lru_cache`."""

    def __init__(self, parse: Callable[[str], float]) -> None:
        self._parse = parse

    def __missing__(self, cell: str) -> float:
        if len(self) > _MOST_SPELLINGS:
            self.clear()
        return self.setdefault(cell, self._parse(cell))


class _Table:
    """Takes blocks of rows, and keeps them as numbers. Hosts are numbered as they appear."""

    def __init__(self, header: Header) -> None:
        self._header, self.decimal, self._decimal_is_sure = header, "", False
        self._columns: dict[str, array] = {name: array(code) for name, code in _KEPT_AS.items()}
        self._lines, self._hosts = array("I"), dict[str, int]()
        self._parsers: dict[str, Callable[[str], float]]
        self._parsers = {name: _Parsed(partial(self._id, name)).__getitem__ for name in _IDS}
        self._parsers |= dict.fromkeys(_AMOUNTS, _Parsed(self._count).__getitem__)
        self._parsers |= {"seconds": self._seconds, "host": _Parsed(self._host).__getitem__}

    def add(self, rows: np.ndarray, lines: np.ndarray) -> None:
        """Keeps nothing if it raises."""
        cells = {name: rows[str(at)] for at, name in enumerate(self._header.names)}
        if len(rows) and not self.decimal:
            self._settle_decimal_mark(cells["seconds"].tolist())
        if len(self._lines) + len(rows) > 2 * MOST_CELLS:  # A joined file may repeat its rows.
            raise ValueError(f"line {lines[-1]}: the rows pass the limit of {MOST_CELLS:,} timings")
        known = (name for name in _KEPT_AS if name in cells)
        numbers = {name: self._numbers(name, cells[name], lines) for name in known}
        for name, values in numbers.items():
            self._columns[name].frombytes(values.tobytes())
        self._lines.frombytes(lines.astype("I").tobytes())

    def timings(self) -> Timings:
        lines = np.asarray(self._lines)
        (steps, row), (ranks, column) = self._in_order("step"), self._in_order("rank")
        if len(steps) * len(ranks) > MOST_CELLS:
            size = f"{len(steps):,} steps x {len(ranks):,} ranks"
            raise ValueError(f"line {lines[-1]}: {size} pass the limit of {MOST_CELLS:,} timings")
        hosts = [*self._hosts, None]
        last_hosts = _by_rank(self._take("host"), column, len(ranks))  # A restart may move a rank.
        stages = _stages(self._take("stage"), ranks, column, lines)
        layout = RankLayout(ranks, stages, tuple(hosts[code] for code in last_hosts))
        tables: dict[str, Any] = {}
        for name in (name for name in _AMOUNTS if name in self._header.names):
            values = self._take(name)
            tables[name] = table = np.full((len(steps), len(ranks)), np.nan, np.float32)
            table[row, column] = values
            clashes = np.flatnonzero((table[row, column] != values) & (values == values))
            if len(clashes):
                step, rank = row[clashes[0]], column[clashes[0]]
                first, *_, last = lines[(row == step) & (column == rank)]
                cause = f"step {steps[step]} of rank {ranks[rank]} is also on line {first}"
                raise ValueError(f"line {last}: {cause}, with other {name}")
        tables["seconds"][tables["seconds"] == 0] = np.nan  # No work takes no time.
        return Timings(steps, layout, **tables)

    def _numbers(self, name: str, cells: np.ndarray, lines: np.ndarray) -> np.ndarray:
        if cells.dtype != object:
            if ((cells < 0) | (cells >= _LARGEST)).any():
                raise ValueError(f"{name} is out of range")
            return cells.astype(_KEPT_AS[name])
        unread = iter(cells.tolist())
        try:
            return np.fromiter(map(self._parsers[name], unread), _KEPT_AS[name])
        except ValueError as error:
            raise ValueError(f"line {lines[-1 - len([*unread])]}: {name} {error}") from None

    def _settle_decimal_mark(self, seconds: Sequence[str]) -> None:
        """The mark that the timings use says whether 1.000 tokens are one or a thousand."""
        marks = [max(".,", key=cell.rfind) for cell in seconds if "." in cell or "," in cell]
        mark = self.decimal = max(".,", key=marks.count)
        self._decimal_is_sure = (mark == "." and self._header.delimiter != ";") or any(
            mark in cell and not _GROUPED[mark].fullmatch(cell.strip()) for cell in seconds
        )

    def _seconds(self, cell: str) -> float:
        """A lone mark is a decimal one here: 1,250 is far likelier 1.25 than 1250."""
        try:  # `suppress` would double the time of a file with decimal commas.
            if 0.0 <= (value := float(cell.replace(",", "."))) < _LARGEST:
                return value
        except ValueError:
            pass
        is_lone = cell.count(",") + cell.count(".") == 1
        return _number(cell, max(".,", key=cell.rfind) if is_lone else self.decimal)

    def _count(self, cell: str) -> float:
        if not self._decimal_is_sure and _GROUPED[self.decimal].fullmatch(cell.strip()):
            raise ValueError(
                f"is {cell!r}, and the seconds do not show whether {self.decimal!r} marks "
                "decimals or thousands; write numbers like 1250 or 1.25"
            )
        return _number(cell, self.decimal)

    def _id(self, name: str, cell: str) -> int:
        if math.isnan(number := self._count(cell)) and name == "stage":
            return -1
        if not number.is_integer():
            raise ValueError(f"must be a whole number, not {cell[:40]!r}")
        return int(number)

    def _host(self, cell: str) -> int:
        name = cell.strip()
        return -1 if name.lower() in _MISSING else self._hosts.setdefault(name, len(self._hosts))

    def _take(self, name: str) -> np.ndarray:
        return np.asarray(self._columns.pop(name))

    def _in_order(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's distinct numbers, sorted, and each row's place among them."""
        ordered = np.unique(numbers := self._take(name))
        return ordered, np.searchsorted(ordered, numbers)


def _stages(
    stages: np.ndarray, ranks: np.ndarray, column: np.ndarray, lines: np.ndarray
) -> np.ndarray:
    if not (stages >= 0).any():
        return np.zeros(len(ranks), np.int64)
    first = _by_rank(stages[::-1], column[::-1], len(ranks))
    wrong = np.flatnonzero((first < 0)[column] | ((stages >= 0) & (stages != first[column])))
    if len(wrong):
        rank, was = ranks[column[wrong[0]]], first[column[wrong[0]]]
        moved = f"is in stage {stages[wrong[0]]} here, but in {was} above"
        cause = "has no stage" if was < 0 else moved
        raise ValueError(f"line {lines[wrong[0]]}: rank {rank} {cause}")
    return first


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
