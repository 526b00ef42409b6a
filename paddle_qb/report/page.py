"""The HTML page. Every piece of text passes through `escape` or `_as_json`."""

import json
from collections.abc import Callable, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import plotly.io
from plotly.offline import get_plotlyjs

from paddle_qb import __version__
from paddle_qb.report.section import Chart, Section, Statement, Table, run_colour

PAGE_BYTES = 9_800_000


class Verdict(NamedTuple):
    run: str
    statements: Sequence[Statement]


def render(
    verdicts: Sequence[Verdict],
    summary: Table,
    before_layer: Sequence[Section],
    after_layer: Sequence[Section],
    layer_data: Callable[[int], Any],
) -> str:
    """`layer_data` is given the bytes that the rest of the page leaves."""
    parts = {
        "title": escape(", ".join(each.run for each in verdicts)),
        "version": __version__,
        "verdicts": "".join(_verdict(each, index) for index, each in enumerate(verdicts)),
        "summary": _table(summary) if summary.rows else "",
        "before_layer": "".join(map(_section, before_layer)),
        "after_layer": "".join(map(_section, after_layer)),
        "style": _asset("page.css"),
        "plotly": get_plotlyjs(),
        "script": _asset("page.js") + _asset("layer.js"),
    }
    template = Template(_asset("page.html"))
    used = len(template.substitute(parts, layer_data="").encode(errors="replace"))
    return template.substitute(parts, layer_data=_as_json(layer_data(PAGE_BYTES - used)))


def _asset(name: str) -> str:
    return (files("paddle_qb.report") / "assets" / name).read_text(encoding="utf-8")


def _as_json(value: Any) -> str:
    """Without `<`, no name can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _verdict(verdict: Verdict, index: int) -> str:
    headline, *rest = verdict.statements
    items = "".join(f'<li class="{each.level}">{escape(each.text)}</li>' for each in rest)
    return (
        f'<article class="card verdict {headline.level}">'
        f'<h3><i style="background:{run_colour(index)}"></i>{escape(verdict.run)}</h3>'
        f'<p class="headline">{escape(headline.text)}</p><ul>{items}</ul></article>'
    )


def _section(section: Section) -> str:
    if not section.charts and not section.tables:
        return ""
    charts = "".join(map(_chart, section.charts))
    tables = "".join(map(_table, section.tables))
    title = escape(section.title)
    return f'<section><h2>{title}</h2><div class="grid">{charts}</div>{tables}</section>'


def _chart(chart: Chart) -> str:
    # Not orjson, which refuses the surrogates that stand for a file name's bytes that are no UTF-8.
    figure = json.loads(plotly.io.to_json(chart.figure, engine="json"))
    figure["layout"].pop("template", None)  # The page has its own.
    return (
        f'<figure class="card{" wide" * chart.wide}"><figcaption><h3>{escape(chart.title)}</h3>'
        f'{escape(chart.caption)}</figcaption><div class="plot" style="height:{chart.height}px">'
        f'</div><script type="application/json" class="figure">{_as_json(figure)}</script></figure>'
    )


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return f'<div class="card table"><table>{row("th", table.header)}{body}</table></div>'
