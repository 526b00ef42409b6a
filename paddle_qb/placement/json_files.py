"""JSON files of tables of numbers, within limits that bound the memory that parsing takes."""

import json
from pathlib import Path
from typing import Any

from paddle_qb._reading import read_bytes

_BYTES_A_VALUE = 16  # enough for a file with one indented number a line


class NotJson(ValueError):
    """The message is the parser's."""


def read_json(path: str | Path, *, most_values: int, values_a_list: int = 16) -> Any:
    """Count values and lists before parsing: an empty list takes 3 bytes here but 64 in Python."""
    data = read_bytes(path, limit=most_values * _BYTES_A_VALUE)
    lists = data.count(b"[") + data.count(b"{") + data.count(b'"') // 2
    if data.count(b",") > most_values or lists > most_values // values_a_list:
        raise NotJson("it has more values or lists than any model needs")
    try:
        return json.loads(data, parse_float=_whole_if_it_is)
    except (ValueError, RecursionError) as error:
        raise NotJson(str(error)) from None


def _whole_if_it_is(text: str) -> float:
    """Some tools save 1 as 1.0."""
    return int(number) if (number := float(text)).is_integer() else number
