"""Cuts a CSV file into blocks of cells, column by column, whatever saved it."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import numpy as np

REQUIRED = ("step", "rank", "seconds")
OPTIONAL = ("stage", "tokens", "host", "expert_load")
LONGEST_LINE = 100_000
MOST_TITLE_LINES = 100

_DELIMITERS = ",;\t|"
_BLOCK_CHARACTERS = 1 << 20


class BrokenLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Header(NamedTuple):
    line: int
    delimiter: str
    width: int
    places: dict[str, int]
    """Of the columns that we know."""


class Block(NamedTuple):
    lines: np.ndarray
    cells: dict[str, list[str]]


def read_header(text: TextIO) -> Header:
    """The first line that names the required columns; what stands above it is a title."""
    nearest: Header | None = None
    for number in range(1, MOST_TITLE_LINES + 2):
        line = _rest_of_line(text, number)
        for delimiter in _DELIMITERS:
            header = _as_header(line, number, delimiter)
            if not _lacking(header):
                return header
            if header.places and (nearest is None or len(header.places) > len(nearest.places)):
                nearest = header
    wanted = "the header must name the columns step, rank and seconds"
    if nearest is None:
        raise BrokenLine(1, f"{wanted}, and none of the first {MOST_TITLE_LINES} lines does")
    raise BrokenLine(nearest.line, f"{wanted}, but lacks {' and '.join(_lacking(nearest))}")


def read_chunks(text: TextIO, header: Header) -> Iterator[tuple[int, str]]:
    """Whole rows, with the number of their first line."""
    line = header.line + 1
    while chunk := text.read(_BLOCK_CHARACTERS):
        chunk += _rest_of_line(text, line + chunk.count("\n"))
        end = len(chunk) + LONGEST_LINE
        while chunk.count('"') % 2 and len(chunk) < end and (more := text.readline(LONGEST_LINE)):
            chunk += more  # A quoted cell may hold line breaks.
        chunk += "" if chunk.endswith("\n") else "\n"
        yield line, chunk
        line += chunk.count("\n")


def split(chunk: str, line: int, header: Header) -> Block:
    return _split_plainly(chunk, line, header) or _split_carefully(chunk, line, header)


def _rest_of_line(text: TextIO, number: int) -> str:
    line = text.readline(LONGEST_LINE)
    if "\0" in line:
        raise BrokenLine(number, "this is not text; save the table as CSV in UTF-8")
    if len(line) == LONGEST_LINE:
        raise BrokenLine(number, f"longer than the limit of {LONGEST_LINE:,} characters")
    return line


def _as_header(line: str, number: int, delimiter: str) -> Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    names = [_column_name(cell) for cell in cells]
    places = {name: names.index(name) for name in (*REQUIRED, *OPTIONAL) if name in names}
    header = Header(number, delimiter, len(names), places)
    if not _lacking(header) and (twice := [name for name in places if names.count(name) > 1]):
        raise BrokenLine(number, f"two columns are named {twice[0]}")
    return header


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower())).removesuffix("_s")


def _lacking(header: Header) -> list[str]:
    return [name for name in REQUIRED if name not in header.places]


def _split_plainly(chunk: str, line: int, header: Header) -> Block | None:
    """Five times faster than the csv module, for rows without quotes and of the header's width."""
    if '"' in chunk or "#" in chunk:
        return None
    rows, stride, mark = chunk.count("\n"), header.width + 1, header.delimiter
    cells = chunk.replace("\n", f"{mark}\n{mark}").split(mark)[:-1]
    if len(cells) != rows * stride or cells[header.width :: stride].count("\n") != rows:
        return None
    columns = {name: cells[place::stride] for name, place in header.places.items()}
    if not all(step.strip().isdigit() for step in set(columns["step"])):
        return None
    return Block(np.arange(line, line + rows), columns)


def _split_carefully(chunk: str, first_line: int, header: Header) -> Block:
    reader = csv.reader(io.StringIO(chunk), delimiter=header.delimiter, skipinitialspace=True)
    lines, rows, line = [], [], first_line
    step = header.places["step"]
    try:
        for row in reader:
            if (len(row) == header.width and row[step].isdigit()) or _mend(row, line, header):
                lines.append(line)
                rows.append(row)
            start, line = line, first_line + reader.line_num
    except csv.Error as error:
        raise BrokenLine(line, f"not CSV ({error}); is a quote never closed?") from None
    if chunk.count('"') % 2 and line - start > 1:
        raise BrokenLine(start, "a quote is never closed")
    columns = {name: [row[place] for row in rows] for name, place in header.places.items()}
    return Block(np.array(lines, np.int64), columns)


def _mend(row: list[str], line: int, header: Header) -> bool:
    """Pads a row that lacks optional cells. False for a blank, a comment or the header again."""
    if not "".join(row).strip() or row[0].lstrip().startswith("#"):
        return False
    misfit = f"the header has {header.width} cells, but this row has {len(row)}"
    if len(row) <= max(header.places[name] for name in REQUIRED):
        raise BrokenLine(line, misfit + "; is a quote never closed?" * ("\n" in row[-1]))
    if "".join(row[header.width :]).strip():
        raise BrokenLine(line, misfit + "; quote numbers with a comma" * (header.delimiter == ","))
    row += [""] * (header.width - len(row))
    return _column_name(row[header.places["step"]]) != "step"
