"""The quick way through a chunk of plain numbers: NumPy parses it, with no string a cell."""

import numpy as np

from paddle_qb.stragglers.files.csv_cells import LARGEST
from paddle_qb.stragglers.files.csv_rows import Header


def plain_columns(chunk: str, header: Header) -> dict[str, np.ndarray] | None:
    """One row for each line, in a file with decimal points; None if a cell needs a closer look."""
    if '"' in chunk or "#" in chunk or chunk.isspace():
        return None
    names = {place: name for name, place in header.places.items()}
    kinds = {None: "U1", "host": "O"}
    fields = [(str(place), kinds.get(names.get(place), "f8")) for place in range(header.width)]
    lines = _with_gaps_filled(chunk, header.delimiter).split("\n")[:-1]
    try:
        rows = np.loadtxt(lines, fields, comments=None, delimiter=header.delimiter, ndmin=1)
    except ValueError:
        return None
    columns = {name: rows[str(place)] for place, name in names.items()}
    plain = len(rows) == len(lines) and all(map(_is_plain, columns, columns.values()))
    return columns if plain else None


def _with_gaps_filled(chunk: str, mark: str) -> str:
    for _ in range(2):  # Gaps side by side share a mark.
        chunk = chunk.replace(mark * 2, f"{mark}nan{mark}")
    return chunk.replace(f"{mark}\n", f"{mark}nan\n")


def _is_plain(name: str, values: np.ndarray) -> bool:
    if name == "host":
        return True
    if name in ("step", "rank", "stage") and not (values == np.floor(values)).all():
        return False
    return not ((values < 0) | (values >= LARGEST)).any()
