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
from paddle_qb.report.statements import Link, Statement, Text, Verdict, parts

PAGE_BYTES = 9_800_000

_LEVELS = ("good", "note", "warn", "bad")
_ITEMS_IN_SIGHT = 5


def render(runs: Sequence[Run], verdicts: Sequence[Verdict], stragglers: Sequence[Card]) -> str:
    html = {
        "title": escape(", ".join(run.name for run in runs)),
        "version": __version__,
        "verdicts": "".join(map(_verdict, verdicts)),
        "summary": _summary(*overview.summary(runs)),
        "style": _asset("page.css"),
        "plotly": get_plotlyjs(),
        "script": "".join(map(_asset, ("view.js", "cards.js", "page.js"))),
    }
    worst = [layer for run in runs if (layer := run.lately.worst_layer)]
    sections = [overview.over_time(runs), overview.all_layers(runs)]
    sections.append(Section("Stragglers", stragglers))
    data: dict[str, Any] = {
        "runs": [run.name for run in runs],
        "worst_layer": max(worst, key=lambda layer: layer.max_vio).name if worst else None,
        "sections": cards.packed([section._asdict() for section in sections]),
    }
    template = Template(_asset("page.html"))
    used = len(template.substitute(html, data=_as_json(data)).encode(errors="replace"))
    data["layers"] = one_layer.layers(runs, PAGE_BYTES - used)
    return template.substitute(html, data=_as_json(data))


def _asset(name: str) -> str:
    return (files("paddle_qb.report") / "assets" / name).read_text(encoding="utf-8")


def _as_json(value: Any) -> str:
    """Without `<`, no name can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _verdict(verdict: Verdict) -> str:
    run, headline, details, next_step = verdict
    level = max((each.level for each in headline), key=_LEVELS.index)
    return (
        f'<article class="card verdict {level}" data-run="{escape(run)}"><h3>{escape(run)}</h3>'
        + "".join(_statement("div", "headline", each) for each in headline)
        + f"<ul>{''.join(_statement('li', 'detail', each) for each in details)}</ul>"
        + (_statement("div", "next", next_step) if next_step else "")
        + "</article>"
    )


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


def _summary(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Each row begins with its run's name."""

    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    body = "".join(f'<tr data-run="{escape(row[0])}">{cells("td", row)}</tr>' for row in rows)
    table = f"<table><tr>{cells('th', header)}</tr>{body}</table>"
    return f'<div class="card summary">{table}</div>' if rows else ""
