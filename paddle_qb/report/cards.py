"""What the page shows, as the JSON that `assets/cards.js` draws. All text here is plain.

The browser cuts each card to the chosen runs and steps, so cards hold steps and not pixels.
"""

import base64
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from paddle_qb.report.thinning import around_spikes, last_of, max_of, mean_of

Card = dict[str, Any]
Line = dict[str, Any] | None
Rows = list[list[str]]

TIMES = "\N{MULTIPLICATION SIGN}"
_FIRST_CODE = 40  # past the quotation mark, which JSON would escape


class Section(NamedTuple):
    title: str
    cards: Sequence[Card]
    note: str = ""


class Scale(NamedTuple):
    """A map's colours: `page.css` has a list by this name, with a colour for each stop."""

    colours: str
    stops: Sequence[float]
    unit: str = ""


class Axis(NamedTuple):
    """A map's rows. Without names they are numbered."""

    title: str
    names: Sequence[str] | None = None
    """For a hover."""
    labels: Sequence[str] | None = None
    """Shorter, for the axis."""


class Columns(NamedTuple):
    """The first and last step of each of a map's columns."""

    first: Sequence[int]
    last: Sequence[int]
    are_samples: bool = False
    """True for single steps with gaps between them. They are drawn side by side."""


def line(
    run: str,
    steps: np.ndarray,
    values: np.ndarray,
    *,
    style: Literal["bold", "faint", "dashed", "dotted"] = "bold",
    label: str = "",
    digits: int = 4,
    has_gaps: bool = True,
) -> Line:
    """A line, or None if no value is known. Without `has_gaps`, it skips unknown values."""
    is_known = np.isfinite(values)
    if not is_known.any():
        return None
    if not has_gaps:
        steps, values = steps[is_known], values[is_known]
    y = _as_list(values, digits)
    return {"run": run, "x": steps.tolist(), "y": y, "style": style, "label": label}


def thinned(run: str, steps: np.ndarray, values: np.ndarray, points: int, **look: Any) -> Line:
    """A `line` of at most `points` points. They are means, or maxima for a faint line."""
    starts = around_spikes(values, points)
    if not starts.size:
        return None
    thin = max_of if look.get("style") == "faint" else mean_of
    return line(run, last_of(steps, starts), thin(values, starts), **look)


def chart(
    title: str,
    caption: str,
    lines: Sequence[Line],
    *,
    unit: str = "",
    include: Sequence[float] = (),
    logarithmic: bool = False,
) -> Card:
    """The y axis spans the values in view and `include`. `logarithmic` allows a log scale."""
    axis = {"unit": unit, "include": include, "logarithmic": logarithmic}
    known = [each for each in lines if each]
    return {"type": "chart", "title": title, "caption": caption, "lines": known, **axis}


def heat_map(
    run: str,
    title: str,
    caption: str,
    cells: np.ndarray,
    rows: Axis,
    columns: Columns,
    scale: Scale,
    **more: Any,
) -> Card:
    """`cells` are [rows, columns], rounded to the digits that a hover is to show.

    They are stored as a list of the distinct values and one character per cell, which compresses
    well.
    """
    values, codes = np.unique(cells, return_inverse=True)
    return {
        "type": "map",
        "run": run,
        "title": title,
        "caption": caption,
        "values": _as_list(values, digits=6),
        "codes": (codes + _FIRST_CODE).astype("<u2").tobytes().decode("utf-16-le"),
        "first_code": _FIRST_CODE,
        "rows": {"count": len(cells), **rows._asdict()},
        "columns": columns._asdict(),
        "scale": scale._asdict(),
        **more,
    }


def table(
    run: str, title: str, caption: str, header: Sequence[str], rows: Rows | dict[int, Rows]
) -> Card:
    """A table. If the rows are given by step, the page shows those of the last step in view."""
    steps, tables = (list(rows), list(rows.values())) if isinstance(rows, dict) else (None, [rows])
    text = {"title": title, "caption": caption, "header": header}
    return {"type": "table", "run": run, **text, "steps": steps, "tables": tables}


def rounded_multiples(values: np.ndarray) -> np.ndarray:
    """Round to hundredths below 2, tenths below 20, and units above. Only zero rounds to zero."""
    per_unit = np.select([values < 2, values < 20], [100, 10], 1)
    return np.maximum(np.round(values * per_unit), values > 0) / per_unit


def packed(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()


def _as_list(values: np.ndarray, digits: int) -> list[float | None]:
    return [float(f"{x:.{digits}g}") if math.isfinite(x) else None for x in values.tolist()]
