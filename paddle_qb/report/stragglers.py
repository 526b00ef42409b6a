"""The report's straggler section: a rank x step heat map, with the findings drawn on it."""

from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from paddle_qb.report.section import Chart, Section, Statement, Table
from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.findings import Diagnosis, Finding
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.timings import Timings
from paddle_qb.stragglers.sources import diagnose_run

_MOST_RANKS, _MOST_STEPS = 128, 300
_MOST_STATEMENTS, _MOST_FINDINGS = 3, 50
_COLOURS = [[0, "#f4f6f8"], [0.1, "#f4f6f8"], [0.45, "#f5b971"], [1, "#b23c00"]]
_CAPTION = (
    "Each rank's own work, without waiting, over that of its stage's other ranks on the same "
    "tokens and expert load. A rank without such peers is compared with its own usual time. "
    "Outlines mark the bad workers."
)


def straggler_section(folder: Path) -> Section | None:
    if (diagnosis := diagnose_run(folder)) is None:
        return None
    timings = diagnosis.timings
    charts = [_heat_map(timings, diagnosis)] if timings and timings.seconds.size else []
    rows = [_row(finding) for finding in diagnosis.findings[:_MOST_FINDINGS]]
    header = ("Who", "From step", "Recovered", "Size", "Likely cause", "Evidence")
    return Section("Stragglers", _verdict(diagnosis), charts, [Table(header, rows)] if rows else [])


def _verdict(diagnosis: Diagnosis) -> list[Statement]:
    if not diagnosis.findings:
        known = diagnosis.slowdown is not None
        text = diagnosis.verdict if known else "Stragglers: too little to compare for a verdict."
        return [Statement("good" if known else "note", text)]
    statements = [
        Statement("bad" if finding.bad_worker else "warn", f"{_capital(finding.headline)}.")
        for finding in diagnosis.findings[:_MOST_STATEMENTS]
    ]
    return [*statements, Statement("note", diagnosis.verdict)]


def _row(finding: Finding) -> tuple[str, ...]:
    recovered = "no" if finding.recovered_step is None else f"step {finding.recovered_step}"
    size = "" if finding.size is None else f"{finding.size:.2f}x"
    cause, first_step = str(finding.cause), str(finding.first_step)
    return finding.subject, first_step, recovered, size, cause, finding.evidence


def _heat_map(timings: Timings, diagnosis: Diagnosis) -> Chart:
    rows = np.array_split(np.arange(len(timings.steps)), min(len(timings.steps), _MOST_STEPS))
    columns = np.array_split(np.arange(len(timings.ranks)), min(len(timings.ranks), _MOST_RANKS))
    by_step = np.stack([robust.median(part, axis=0) for part in _split(_excess(timings), rows)])
    cells = np.exp(np.fmax.reduceat(by_step, [some[0] for some in columns], axis=1)).T
    steps = [timings.steps[some].mean() for some in rows]
    figure = go.Figure(
        go.Heatmap(
            z=cells.astype(np.float32),
            x=steps,
            y=[timings.ranks[some].mean() for some in columns],
            zmin=1,
            zmax=max([1.5, *(min(one.size or 1, 3) for one in diagnosis.findings)]),
            colorscale=_COLOURS,
            colorbar={"ticksuffix": "x", "thickness": 12},
            hoverongaps=False,
            hovertemplate="step %{x:.0f}, rank %{y:.0f}: %{z:.2f}x<extra></extra>",
        )
    )
    shapes = [
        shape for one in diagnosis.findings[:_MOST_FINDINGS] for shape in _outline(one, timings)
    ]
    whole_ranks = {"dtick": 1} if len(columns) <= 12 else {}
    figure.update_layout(
        shapes=shapes,
        xaxis={"title": "step", "showgrid": False},
        yaxis={"title": "rank", "showgrid": False, "zeroline": False, **whole_ranks},
    )
    pooled = " A cell that stands for several ranks shows the slowest." * (len(columns[0]) > 1)
    height = min(220 + 6 * len(columns), 560)
    return Chart("Time against peers", figure, _CAPTION + pooled, height=height, wide=True)


def _excess(timings: Timings) -> np.ndarray:
    comparison = Comparison(timings)
    own_past = comparison.cost - robust.median(comparison.cost, axis=0)
    return np.where(np.isnan(comparison.excess), own_past, comparison.excess)


def _split(table: np.ndarray, rows: list[np.ndarray]) -> list[np.ndarray]:
    return np.split(table, [some[0] for some in rows[1:]])


def _outline(finding: Finding, timings: Timings) -> list[dict[str, object]]:
    if not finding.bad_worker:
        return []
    end = int(timings.steps[-1]) + 1 if finding.recovered_step is None else finding.recovered_step
    ranks = np.array(finding.ranks)
    neighbours = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
    line = {"color": "#222222", "width": 1.5, "dash": "dot" if finding.size is None else "solid"}
    steps = {"type": "rect", "line": line, "x0": finding.first_step - 0.5, "x1": end - 0.5}
    return [steps | {"y0": run[0] - 0.5, "y1": run[-1] + 0.5} for run in neighbours[:8]]


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
