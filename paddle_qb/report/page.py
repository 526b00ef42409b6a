"""The HTML page. Every piece of text passes through `escape` or `_as_json`."""

import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any
from urllib.parse import urlencode

from plotly.offline import get_plotlyjs

from paddle_qb import __version__
from paddle_qb.report import cards, one_layer, overview
from paddle_qb.report.cards import Card, Section
from paddle_qb.report.run import Run
from paddle_qb.report.statements import Link, Number, Statement, Text, Verdict, counted, parts

PAGE_BYTES = 9_800_000

_ITEMS_IN_SIGHT = 5


def render(runs: Sequence[Run], verdicts: Sequence[Verdict], stragglers: Sequence[Card]) -> str:
    html = {
        "title": escape(", ".join(run.name for run in runs)),
        "version": __version__,
        "verdicts": "".join(map(_verdict, verdicts)),
        "style": _asset("page.css"),
        "plotly": get_plotlyjs(),
        "script": "".join(map(_asset, ("view.js", "cards.js", "page.js"))),
    }
    max_vio = {each.run: each.max_vio for each in verdicts}
    worst = [(x, name) for each in verdicts for name, x in list(each.max_vio.items())[:1]]
    above = [overview.over_time(runs), overview.all_layers(runs)]
    below = [Section("Stragglers", stragglers), overview.other_metrics(runs)]
    data: dict[str, Any] = {
        "runs": [run.name for run in runs],
        "worst_layers": [name for _, name in sorted(worst, reverse=True)],
        "sections": cards.packed([section._asdict() for section in above + below]),
        "sections_above_the_layer": len(above),
    }
    template = Template(_asset("page.html"))
    used = len(template.substitute(html, data=_as_json(data)).encode(errors="replace"))
    data["layers"] = one_layer.layers(runs, PAGE_BYTES - used, max_vio)
    return template.substitute(html, data=_as_json(data))


def _asset(name: str) -> str:
    return (files("paddle_qb.report") / "assets" / name).read_text(encoding="utf-8")


def _as_json(value: Any) -> str:
    """JSON with `<` escaped, so that no name can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _verdict(verdict: Verdict) -> str:
    run, extent, headline, numbers, next_step, details, _ = verdict
    return (
        f'<article class="card verdict {headline.level}" data-run="{escape(run)}">'
        f"<header><h3>{escape(run)}</h3><span>{escape(extent)}</span></header>"
        + _statement("div", "headline", headline)
        + f"<dl>{''.join(map(_number, numbers))}</dl>"
        + (_statement("div", "next", next_step) if next_step else "")
        + (_details(details) if details else "")
        + "</article>"
    )


def _number(number: Number) -> str:
    label, value, note = map(escape, number[1:])
    notes = "".join(f"<dd>{each}</dd>" for each in note.split(", "))
    cells = f'<dt>{label}</dt><dd class="value">{value}</dd>{notes}'
    return f'<div class="{number.level}">{cells}</div>'


def _details(details: Sequence[Statement]) -> str:
    warnings = sum(each.level in ("warn", "bad") for each in details)
    summary = "Details" + f", with {counted(warnings, 'warning')}" * bool(warnings)
    items = "".join(_statement("li", "detail", each) for each in details)
    return f'<details class="details"><summary>{summary}</summary><ul>{items}</ul></details>'


def _statement(tag: str, kind: str, statement: Statement) -> str:
    code = f"<code>{escape(statement.code)}</code>" if statement.code else ""
    items = _list(statement.items[:_ITEMS_IN_SIGHT])
    if rest := statement.items[_ITEMS_IN_SIGHT:]:
        items += f"<details><summary>{len(rest):,} more</summary>{_list(rest)}</details>"
    return f'<{tag} class="{kind} {statement.level}">{_text(statement.text)}{code}{items}</{tag}>'


def _list(items: Sequence[Text]) -> str:
    return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>" if items else ""


def _text(text: Text) -> str:
    return "".join(_link(part) if isinstance(part, Link) else escape(part) for part in parts(text))


def _link(link: Link) -> str:
    return f'<a href="#{urlencode({"layer": link.layer})}">{escape(link.layer)}</a>'
