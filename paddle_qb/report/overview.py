"""The cards of whole runs. Several runs are drawn in the same chart."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_qb.report import cards, ranks
from paddle_qb.report.cards import TIMES, Axis, Card, Columns, Line, Scale, Section
from paddle_qb.report.loss import losses_first
from paddle_qb.report.names import layer_labels
from paddle_qb.report.run import Run, over_layers
from paddle_qb.report.statements import listed
from paddle_qb.report.thinning import bucket_starts, last_of, max_of

_POINTS = 2000
_COLUMNS = 300
_METRICS_ON_TOP = 3
_MOST_METRICS = 48  # More would make the page slow to draw.
_MAX_VIO_SCALE = Scale("heat", (0.03, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16))


def over_time(runs: Sequence[Run]) -> Section:
    metrics = [_metric_chart(runs, name) for name in _metric_names(runs)[:_METRICS_ON_TOP]]
    runs = [run for run in runs if run.layers]
    first = [_busiest_rank_chart(runs), _max_vio_chart(runs), *metrics[:1]]
    return Section("Over time", [*first, _idle_chart(runs), _rerouted_chart(runs), *metrics[1:]])


def all_layers(runs: Sequence[Run]) -> Section:
    return Section("All layers", [_layer_map(run) for run in runs if len(run.layers) > 1])


def other_metrics(runs: Sequence[Run]) -> Section:
    names = _metric_names(runs)
    charts = [_metric_chart(runs, name) for name in names[_METRICS_ON_TOP:_MOST_METRICS]]
    if left_out := names[_MOST_METRICS:]:
        note = f"Only {_MOST_METRICS} metrics are drawn. These are not: {listed(left_out)}."
        return Section("Other metrics", charts, note)
    return Section("Other metrics", charts)


def _metric_names(runs: Sequence[Run]) -> list[str]:
    return losses_first(dict.fromkeys(name for run in runs for name in run.metrics))


def _mean_of_layers(run: Run, rows: list[np.ndarray], field: str, **look: Any) -> Line:
    steps, means, _ = over_layers(rows, field)
    return cards.thinned(run.name, steps, means, _POINTS, **look)


def _of_records(run: Run, field: str, **look: Any) -> Line:
    return _mean_of_layers(run, [layer.series for layer in run.layers], field, **look)


def _max_vio_chart(runs: Sequence[Run]) -> Card:
    lines = []
    for run in runs:
        steps, _, highest = over_layers([layer.drawn_steps for layer in run.layers], "max_vio")
        each_step = [layer.each_step for layer in run.layers]
        lines += [
            cards.thinned(run.name, steps, highest, _POINTS, style="faint", label="worst layer"),
            _mean_of_layers(run, each_step, "max_vio", label="mean of the layers"),
            _of_records(run, "shadow_max_vio", style="dashed", label="in the shadow"),
        ]
    return cards.chart("MaxVio", "Busiest expert's load / mean load - 1.", lines, logarithmic=True)


def _metric_chart(runs: Sequence[Run], name: str) -> Card:
    logged = [run for run in runs if name in run.metrics]
    lines = [cards.thinned(run.name, *run.metrics[name], _POINTS, digits=6) for run in logged]
    return cards.chart(name, "As the training loop reported it.", lines)


def _idle_chart(runs: Sequence[Run]) -> Card:
    lines = []
    for run in runs:
        idle = np.where(run.table("tokens") > 0, run.table("idle_experts"), 0).sum(axis=0)
        starts = bucket_starts(len(idle), _POINTS)
        lines.append(cards.line(run.name, last_of(run.steps, starts), max_of(idle, starts)))
    caption = "Experts of all layers that no token chose in a step."
    return cards.chart("Idle experts", caption, lines, include=(0, 5))


def _rerouted_chart(runs: Sequence[Run]) -> Card:
    lines = [_of_records(run, "rerouted") for run in runs]
    caption = "The share of choices that an update of the bias moves. Mean of the layers."
    return cards.chart("Rerouted", caption, lines, include=(0,))


def _busiest_rank_chart(runs: Sequence[Run]) -> Card:
    lines = []
    for run in runs:
        if run.ranks:
            count, is_real, is_lower_bound = run.ranks
            of = f"of {count}{' imagined' * (not is_real)}"
            measured = [] if is_lower_bound else [layer.rank_peaks for layer in run.layers]
            whole = [ranks.whole_step_peaks(layer, count) for layer in run.layers]
            unplaced = f"{of}, without placement"
            lines += [
                _mean_of_layers(run, measured, "peak", label=f"{of}, in each micro-batch"),
                _mean_of_layers(run, whole, "peak", style="dashed", label=f"{of}, in whole steps"),
                _mean_of_layers(run, measured, "unplaced", style="dotted", label=unplaced),
            ]
    caption = "Its load / the mean rank's. Mean of the layers."
    return cards.chart("Busiest EP rank", caption, lines, unit=TIMES, include=(1,))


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
