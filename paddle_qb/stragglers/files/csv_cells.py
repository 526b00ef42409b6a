"""Reads cells as spreadsheets write them. A bad one raises ValueError with what it should be."""

import math
import re
import unicodedata

import numpy as np

_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "<na>", "#nv"}
_MISSING |= {"nan", "none", "null", "\\n"}
_SPACES = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3})")
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ".,"}
LARGEST = 10**15


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def decimal_mark(seconds: list[str]) -> str:
    """The mark that these timings use. It settles whether 1.000 tokens are one or a thousand."""
    commas = sum(cell.rfind(",") > cell.rfind(".") for cell in seconds)
    points = sum(cell.rfind(".") > cell.rfind(",") for cell in seconds)
    return "," if commas > points else "."


def plain_amounts(cells: list[str], *, comma_is_decimal: bool) -> np.ndarray | None:
    """The quick way through a whole column; None if some cell needs a closer look."""
    if "" in cells:
        cells = [cell or "nan" for cell in cells]
    if comma_is_decimal and "," in "".join(cells):
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None
    return None if ((values < 0) | (values >= LARGEST)).any() else values.astype(np.float32)


def amount(cell: str, decimal: str) -> float:
    """A number that is not negative; NaN if it is missing."""
    if cell.isdecimal() and len(cell) < 15:
        return float(cell)
    if is_missing(cell):
        return math.nan
    text = _SPACES.sub("", unicodedata.normalize("NFKC", cell).strip().lstrip("'"))
    thousands = "," if decimal == "." else "."
    whole, mark, fraction = text.partition(decimal)
    if _GROUPED[thousands].fullmatch(whole):
        text = whole.replace(thousands, "") + mark + fraction
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError("a number") from None
    if not 0 <= value < LARGEST:
        raise ValueError("zero or more" if value < 0 else f"less than {LARGEST:.0e}")
    return value


def seconds(cell: str, decimal: str) -> float:
    """A lone mark is a decimal one here, whichever it is: 1,250 is far likelier 1.25 than 1250."""
    if cell.count(",") + cell.count(".") == 1:
        decimal = "," if "," in cell else "."
    return amount(cell, decimal)


def whole_number(cell: str, decimal: str) -> int | None:
    value = amount(cell, decimal)
    if math.isnan(value):
        return None
    if not value.is_integer():
        raise ValueError("a whole number")
    return int(value)


def name(cell: str) -> str | None:
    """Bytes that are not UTF-8 are taken for Windows-1252, which Excel's plain CSV is."""
    if is_missing(cell):
        return None
    raw = cell.strip().encode(errors="surrogateescape")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
