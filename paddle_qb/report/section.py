"""What a part of the report is made of. All text here is plain: the page escapes it."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Level = Literal["good", "note", "warn", "bad"]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#cc79a7", "#009e73", "#56b4e9", "#d55e00", "#444444")
_LONGEST_LABEL = 40


class Statement(NamedTuple):
    """A sentence of the verdict."""

    level: Level
    text: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Chart:
    """A Plotly figure. The page gives it its look, and shows the title and caption above it."""

    title: str
    figure: Any
    caption: str = ""
    height: int = 300
    wide: bool = False


@dataclass(frozen=True)
class Section:
    """`verdict` goes to the top of the page, and the rest under `title`."""

    title: str
    verdict: Sequence[Statement] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()


def plot_text(text: str) -> str:
    """A user's text for the inside of a figure, where Plotly would obey its tags and `%{...}`."""
    if len(text) > _LONGEST_LABEL:
        text = "…" + text[1 - _LONGEST_LABEL :]
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def run_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
