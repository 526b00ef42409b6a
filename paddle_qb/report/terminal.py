"""The verdicts as plain text. Like the page, it has every run's first screen before any details."""

import textwrap
from collections.abc import Iterator, Sequence

from paddle_qb.log import printable
from paddle_qb.report.statements import Statement, Text, Verdict, plain

_WIDTH = 100
_MOST_ITEMS = 5
_LONGEST_ITEM = 400
_MARKS = {"good": "", "note": "", "warn": "!", "bad": "!!"}


def as_text(verdicts: Sequence[Verdict]) -> str:
    blocks = [*map(_first_screen, verdicts), *(_details(each) for each in verdicts if each.details)]
    return "\n\n".join("\n".join(printable(line.rstrip()) for line in block) for block in blocks)


def _first_screen(verdict: Verdict) -> Iterator[str]:
    yield f"{verdict.run}: {plain(verdict.headline.text)}"
    labels = max((len(number.label) for number in verdict.numbers), default=0)
    values = max((len(number.value) for number in verdict.numbers), default=0)
    for level, label, value, note in verdict.numbers:
        yield f"{_MARKS[level]:>3} {label:<{labels}}  {value:<{values}}  {note}"
    if verdict.next_step:
        yield ""
        yield from _statement(verdict.next_step, "    ")


def _details(verdict: Verdict) -> Iterator[str]:
    yield f"Details of {verdict.run}" + f" ({verdict.extent})" * bool(verdict.extent)
    for statement in verdict.details:
        yield from _statement(statement, f"{_MARKS[statement.level] or '-':>3} ")


def _statement(statement: Statement, start: str) -> Iterator[str]:
    yield from _wrapped(statement.text, start)
    yield from (f"      {line}" for line in statement.code.splitlines())
    indent = " " * (len(start) + 2 * bool(start.strip()))
    for item in statement.items[:_MOST_ITEMS]:
        yield from _wrapped(textwrap.shorten(plain(item), _LONGEST_ITEM), indent)
    if rest := statement.items[_MOST_ITEMS:]:
        yield f"{indent}The page lists {len(rest):,} more."


def _wrapped(text: Text, start: str) -> list[str]:
    """Names and options stay whole, so that they can be searched for."""
    return textwrap.wrap(
        plain(text),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
