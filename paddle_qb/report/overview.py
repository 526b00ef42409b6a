"""The charts of whole runs, which lie over each other."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from paddle_qb.report.ranks import rank_count, rank_shares
from paddle_qb.report.run import Run
from paddle_qb.report.section import Chart, Section, Table, plot_text, run_colour
from paddle_qb.report.thinning import bucket_starts, last_of, max_of, mean_of
from paddle_qb.report.verdict import figure, late_max_vio, late_value, worst_layer

_POINTS = 500
_COLUMNS = 160
_MOST_METRICS = 5
_LAYERS_LABELLED = 12
_MAX_VIO_TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def summary(runs: Sequence[Run]) -> Table:
    """One row a run; MaxVio and loss are means over its last tenth."""
    losses = [name for name in _metric_names(runs) if "loss" in name.lower()][:2]
    header = ["Run", "Steps", "Layers x experts", "MaxVio", "Worst layer's", "Dead experts"]
    rows = [_summary_row(run.lately(), losses) for run in runs if run.layers]
    return Table([*header, *losses], rows)


def over_time(runs: Sequence[Run]) -> Section:
    metrics = [_metric_chart(runs, name) for name in _metric_names(runs)[:_MOST_METRICS]]
    if not any(run.layers for run in runs):
        return Section("Over time", charts=metrics)
    charts = [_max_vio_chart(runs), *metrics[:1], _busiest_rank_chart(runs), _idle_chart(runs)]
    return Section("Over time", charts=[each for each in charts + metrics[1:] if each.figure.data])


def all_layers(runs: Sequence[Run]) -> Section:
    """One colour scale serves all runs, so that they can be compared."""
    maps = {index: _layer_map(run) for index, run in enumerate(runs) if len(run.layers) > 1}
    known = [z[np.isfinite(z)] for _, z in maps.values()]
    values = np.concatenate([*known, [-1.0, 0.0]])
    scale = (float(np.quantile(values, 0.01)), float(values.max()))
    charts = [_layer_map_chart(runs[index], *each, scale) for index, each in maps.items()]
    return Section("All layers", charts=charts)


def _summary_row(run: Run, losses: Sequence[str]) -> list[str]:
    worst = worst_layer(run)
    experts = sorted({len(layer.snapshots[-1].load) for layer in run.layers if layer.snapshots})
    return [
        run.name,
        f"{run.steps[-1]:,}",
        f"{len(run.layers)} x {' or '.join(map(str, experts)) or 'unknown'}",
        figure(late_max_vio(run)),
        figure(worst.late_max_vio if worst else math.nan),
        f"{sum(len(layer.dead_since) for layer in run.layers):,}" if experts else "unknown",
        *(
            f"{late_value(*run.metrics[name]):#.4g}" if name in run.metrics else ""
            for name in losses
        ),
    ]


def _metric_names(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    return sorted(names, key=lambda name: (name != "loss", "loss" not in name.lower()))


def _line(run: Run, index: int, x: np.ndarray, y: np.ndarray, **style: Any) -> go.Scatter:
    line = {"color": run_colour(index), "width": 2}
    mode = "lines" if len(x) > 2 else "lines+markers"
    trace = go.Scatter(x=x, y=y, name=plot_text(run.name), legendgroup=index, line=line, mode=mode)
    return trace.update(yhoverformat=".4~g", **style)


def _time_figure(traces: Sequence[go.Scatter], **y_axis: Any) -> go.Figure:
    layout = {"xaxis_title": "step", "yaxis": y_axis, "hovermode": "x unified", "showlegend": True}
    return go.Figure(traces, layout)


def _max_vio_chart(runs: Sequence[Run]) -> Chart:
    traces = []
    for index, run in enumerate(runs):
        if not run.layers:
            continue
        starts = bucket_starts(len(run.steps), _POINTS)
        steps = last_of(run.steps, starts)
        mean = mean_of(mean_of(run.table("max_vio"), np.array([0]), axis=0)[0], starts)
        peak = max_of(np.fmax.reduce(run.table("peak_max_vio")), starts)
        faint = {"name": f"{plot_text(run.name)}, peak", "opacity": 0.4, "line_width": 1}
        traces += [
            _line(run, index, steps, peak, showlegend=False, **faint),
            _line(run, index, steps, mean),
        ]
    return Chart(
        "MaxVio",
        _time_figure(traces, type="log", dtick="D2", tickformat="~g"),
        "Busiest expert's load / mean load - 1. Bold: mean of the layers. Faint: the peak.",
    )


def _metric_chart(runs: Sequence[Run], name: str) -> Chart:
    traces = []
    for index, run in enumerate(runs):
        if name in run.metrics:
            steps, values = run.metrics[name]
            starts = bucket_starts(len(steps), _POINTS)
            traces.append(_line(run, index, last_of(steps, starts), mean_of(values, starts)))
    return Chart(name, _time_figure(traces), "As the training loop reported it.")


def _idle_chart(runs: Sequence[Run]) -> Chart:
    traces = []
    for index, run in enumerate(runs):
        if run.layers:
            starts = bucket_starts(len(run.steps), _POINTS)
            idle = np.where(run.table("tokens") > 0, run.table("idle_experts"), 0).sum(axis=0)
            traces.append(_line(run, index, last_of(run.steps, starts), max_of(idle, starts)))
    return Chart(
        "Idle experts",
        _time_figure(traces, rangemode="nonnegative", autorangeoptions={"include": [0, 1]}),
        "Experts of all layers that no token chose in a step.",
    )


def _busiest_rank_chart(runs: Sequence[Run]) -> Chart:
    traces, degrees = [], set()
    for index, run in enumerate(runs):
        busiest = defaultdict(list)
        for layer in run.layers:
            routine = layer.routine
            if not routine or not (ranks := rank_count(len(routine[0].load), run.expert_parallel)):
                continue
            degrees.add(f"{ranks} {'imagined ' * (run.expert_parallel == 1)}ranks")
            shares = rank_shares(np.stack([each.load for each in routine]), ranks).max(axis=1)
            for snapshot, share in zip(routine, shares, strict=True):
                busiest[snapshot.step].append(share)
        if steps := sorted(busiest):
            means = np.array([np.mean(busiest[step]) for step in steps], np.float32)
            traces.append(_line(run, index, np.array(steps), means))
    return Chart(
        "Busiest expert-parallel rank",
        _time_figure(traces, ticksuffix="\N{MULTIPLICATION SIGN}"),
        f"Its load / the mean load of {' or '.join(sorted(degrees))}. Mean of the layers.",
    )


def _layer_map(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and log10 of the peak MaxVio as [layer, step]."""
    starts = bucket_starts(len(run.steps), _COLUMNS)
    peaks = max_of(run.table("peak_max_vio"), starts)
    return last_of(run.steps, starts), np.log10(np.maximum(peaks, 1e-3))


def _layer_map_chart(
    run: Run, steps: np.ndarray, z: np.ndarray, scale: tuple[float, float]
) -> Chart:
    names = [layer.name for layer in run.layers]
    heat_map = go.Heatmap(
        x=np.r_[steps[0] - 1, steps],  # edges: each cell covers the steps that it is the peak of
        z=z,
        zmin=scale[0],
        zmax=scale[1],
        customdata=10**z,
        colorscale="YlOrRd",
        colorbar={"tickvals": np.log10(_MAX_VIO_TICKS), "ticktext": _MAX_VIO_TICKS},
        hovertemplate="near step %{x:,.0f}: MaxVio up to %{customdata:.3~g}<extra></extra>",
        hoverongaps=False,
        meta={"layers": names},  # the page opens the layer that is clicked
    )
    labelled = list(range(0, len(names), math.ceil(len(names) / _LAYERS_LABELLED)))
    y_axis = {"tickvals": labelled, "ticktext": [plot_text(names[row]) for row in labelled]}
    return Chart(
        f"Peak MaxVio: {run.name}",
        go.Figure(heat_map, {"xaxis_title": "step", "yaxis": y_axis | {"autorange": "reversed"}}),
        "One row a layer. Click a row to open that layer below.",
        height=min(120 + 22 * len(names), 420),
    )
