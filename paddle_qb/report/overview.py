"""The cards of whole runs, which lie over each other."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddle_qb.report import cards, ranks
from paddle_qb.report.cards import TIMES, Axis, Card, Columns, Line, Scale, Section
from paddle_qb.report.names import layer_labels
from paddle_qb.report.now import is_late
from paddle_qb.report.run import Run, mean_of_known
from paddle_qb.report.statements import figure, multiple
from paddle_qb.report.thinning import bucket_starts, last_of, max_of, mean_of, mean_of_rows

_POINTS = 2000
_COLUMNS = 300
_MOST_METRICS = 5
_MAX_VIO_SCALE = Scale("heat", (0.03, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16))


def summary(runs: Sequence[Run]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each run as it is now."""
    losses = [name for name in _metric_names(runs) if "loss" in name.lower()][:2]
    header = ["Run", "Steps", "Layers x experts", "Busiest EP rank", "MaxVio", "Worst layer's"]
    rows = [_summary_row(run.lately, losses) for run in runs if run.layers]
    return [*header, "Dead experts", *losses], rows


def over_time(runs: Sequence[Run]) -> Section:
    metrics = [_metric_chart(runs, name) for name in _metric_names(runs)[:_MOST_METRICS]]
    runs = [run for run in runs if run.layers]
    first = [_busiest_rank_chart(runs), _max_vio_chart(runs), *metrics[:1]]
    return Section("Over time", [*first, _idle_chart(runs), _rerouted_chart(runs), *metrics[1:]])


def all_layers(runs: Sequence[Run]) -> Section:
    return Section("All layers", [_layer_map(run) for run in runs if len(run.layers) > 1])


def _summary_row(run: Run, losses: Sequence[str]) -> list[str]:
    experts = sorted({len(layer.snapshots[-1].load) for layer in run.layers if layer.snapshots})
    peak = ranks.rank_peak(run)
    return [
        run.name,
        f"{run.steps[-1]:,}",
        f"{len(run.layers)} x {' or '.join(map(str, experts)) or 'unknown'}",
        "not measured" if math.isnan(peak) else multiple(peak),
        figure(run.max_vio),
        figure(run.worst_layer.max_vio if run.worst_layer else math.nan),
        f"{sum(len(layer.dead_since) for layer in run.layers):,}" if experts else "unknown",
        *(_late_mean(*run.metrics[name]) if name in run.metrics else "" for name in losses),
    ]


def _late_mean(steps: np.ndarray, values: np.ndarray) -> str:
    return f"{mean_of_known(values[is_late(steps)]):#.4g}"


def _metric_names(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    return sorted(names, key=lambda name: (name != "loss", "loss" not in name.lower()))


def _line(
    run: Run, steps: np.ndarray, values: np.ndarray, thin: Callable = mean_of, **look: Any
) -> Line:
    starts = bucket_starts(len(steps), _POINTS)
    return cards.line(run.name, last_of(steps, starts), thin(values, starts), **look)


def _mean_of_layers(run: Run, field: str, **look: Any) -> Line:
    return _line(run, run.steps, mean_of_rows(run.table(field)), **look)


def _max_vio_chart(runs: Sequence[Run]) -> Card:
    lines = []
    for run in runs:
        peaks = np.fmax.reduce(run.table("peak_max_vio"))
        lines += [
            _line(run, run.steps, peaks, max_of, style="faint", label="highest"),
            _mean_of_layers(run, "max_vio", label="mean of the layers"),
            _mean_of_layers(run, "shadow_max_vio", style="dashed", label="in the shadow"),
        ]
    return cards.chart("MaxVio", "Busiest expert's load / mean load - 1.", lines, logarithmic=True)


def _metric_chart(runs: Sequence[Run], name: str) -> Card:
    lines = [_line(run, *run.metrics[name], digits=6) for run in runs if name in run.metrics]
    return cards.chart(name, "As the training loop reported it.", lines)


def _idle_chart(runs: Sequence[Run]) -> Card:
    lines = []
    for run in runs:
        idle = np.where(run.table("tokens") > 0, run.table("idle_experts"), 0).sum(axis=0)
        lines.append(_line(run, run.steps, idle, max_of))
    caption = "Experts of all layers that no token chose in a step."
    return cards.chart("Idle experts", caption, lines, include=(0, 5))


def _rerouted_chart(runs: Sequence[Run]) -> Card:
    lines = [_mean_of_layers(run, "rerouted") for run in runs]
    caption = "The share of choices that an update of the bias moves. Mean of the layers."
    return cards.chart("Rerouted", caption, lines, include=(0,))


def _busiest_rank_chart(runs: Sequence[Run]) -> Card:
    lines = []
    for run in runs:
        label = f"of {run.expert_parallel.degree}, in each micro-batch"
        measured = _mean_of_layers(run, "rank_peak", label=label, has_gaps=False)
        lines += [measured, _whole_step_line(run)]
    caption = "Its load / the mean rank's. Mean of the layers."
    return cards.chart("Busiest EP rank", caption, lines, unit=TIMES, include=(1,))


def _whole_step_line(run: Run) -> Line:
    busiest, degrees = defaultdict(list), set()
    for layer in run.layers:
        if count := ranks.rank_count(run, layer):
            degrees.add(str(count))
            peaks = ranks.rank_shares(layer.routine, count).max(axis=1)
            for snapshot, peak in zip(layer.routine, peaks, strict=True):
                busiest[snapshot.step].append(peak)
    steps = sorted(busiest)
    means = np.array([np.mean(busiest[step]) for step in steps])
    imagined = " imagined" * (run.expert_parallel.degree == 1)
    label = f"of {' or '.join(sorted(degrees))}{imagined}, in whole steps"
    return cards.line(run.name, np.array(steps), means, style="dashed", label=label)


def _layer_map(run: Run) -> Card:
    starts = bucket_starts(len(run.steps), _COLUMNS)
    peaks = max_of(run.table("peak_max_vio"), starts)
    last = last_of(run.steps, starts).tolist()
    names = [layer.name for layer in run.layers]
    return cards.heat_map(
        run.name,
        "Highest MaxVio",
        "One row a layer. Click a row to open that layer below.",
        cards.rounded_multiples(peaks),
        Axis("layer", names, layer_labels(names)),
        Columns([last[0], *(step + 1 for step in last[:-1])], last),
        _MAX_VIO_SCALE,
        opens_layers=True,
    )
