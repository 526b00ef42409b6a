"""The sentences of a verdict. Their text is plain: the page and the terminal each escape it."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

Level = Literal["good", "note", "warn", "bad"]
LEVELS: tuple[Level, ...] = ("good", "note", "warn", "bad")

_NAMED = 5


class Link(NamedTuple):
    """A layer's name, which in the page opens that layer."""

    layer: str

    def __str__(self) -> str:
        return self.layer


Text = str | tuple[str | Link, ...]


@dataclass(frozen=True)
class Statement:
    level: Level
    text: Text
    items: Sequence[Text] = ()
    """A list under the sentence."""
    code: str = ""
    """A command or a setting to paste."""

    def after(self, words: str) -> "Statement":
        return replace(self, text=(words, *parts(self.text)))


class Number(NamedTuple):
    """One of the few labelled numbers on the first screen."""

    level: Level
    label: str
    value: str
    note: str = ""


class News(NamedTuple):
    """Something that could be a run's headline."""

    statement: Statement
    cost: float = 1.0
    """How many times longer it makes the work, which breaks ties.

    Infinite if the model is harmed.
    """
    next_step: Statement | None = None
    """The words after "Next: ". None if the advice on the experts applies."""


class Topic(NamedTuple):
    """What one part of the report has to say."""

    news: Sequence[News] = ()
    numbers: Sequence[Number] = ()
    details: Sequence[Statement] = ()


class Verdict(NamedTuple):
    run: str
    extent: str
    """The run's steps and layers."""
    headline: Statement
    numbers: Sequence[Number]
    next_step: Statement | None
    details: Sequence[Statement]
    max_vio: Mapping[str, float]
    """Now, by layer, the worst first."""


def parts(text: Text) -> tuple[str | Link, ...]:
    return (text,) if isinstance(text, str) else text


def plain(text: Text) -> str:
    return "".join(map(str, parts(text)))


def figure(value: float) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.3g}".rstrip(".")


def multiple(value: float) -> str:
    """With a plain x, since a terminal may take nothing but ASCII."""
    return f"{value:.2f}x"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(map(str, items[:_NAMED])) + more


def step_range(first: int, last: int) -> str:
    return f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"


def command(verb: str, folder: Path, *options: str) -> str:
    """A `paddle-qb` command that is quoted for a shell and works in any directory."""
    path = str(folder.absolute())
    # Unprintable characters would not survive the page or the terminal, so they go as escapes.
    escapes = "".join(f"\\x{byte:02x}" for byte in os.fsencode(path))
    quoted = shlex.quote(path) if path.isprintable() else f"$'{escapes}'"
    return " ".join(["paddle-qb", verb, quoted, *options])
