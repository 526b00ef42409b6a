"""Each layer's cards, which the page unpacks when that layer is chosen."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.report import cards, ranks
from paddle_qb.report.cards import TIMES, Axis, Card, Columns, Line, Rows, Scale
from paddle_qb.report.run import LoggedLayer, Run, Snapshot
from paddle_qb.report.statements import figure
from paddle_qb.report.thinning import spread_over

_MOST_COLUMNS = 200
_FEWEST_COLUMNS = 2
_LAYERS_A_TRIAL = 24
_POINTS_A_COLUMN = 10
_COLUMNS_A_SPIKE = 12
_SPIKES_LISTED = 3
_BUSIEST_LISTED = 8
_LOAD_SCALE = Scale("load", (0, 0.01, 0.5, 0.8, 1, 1.2, 1.5, 2, 4, 8, 16), TIMES)

_RANK_PEAK_LINES: dict[str, dict[str, Any]] = {
    "peak": {"label": "busiest rank"},
    "unplaced": {"label": "without placement", "style": "dotted"},
}

_InRuns = list[tuple[Run, LoggedLayer]]  # the layers of one name


class _Shown(NamedTuple):
    """One run's layer, and the steps at which its experts are shown."""

    run: Run
    layer: LoggedLayer
    snapshots: list[Snapshot]

    @property
    def columns(self) -> Columns:
        steps = [each.step for each in self.snapshots]
        return Columns(steps, steps, are_samples=True)


def layers(
    runs: Sequence[Run], budget: int, max_vio: Mapping[str, Mapping[str, float]]
) -> list[dict[str, Any]]:
    """The menu's entries, with as many steps as fit in `budget` bytes.

    `max_vio` has the present figures, by run and by layer.
    """
    by_name = defaultdict(list)
    for run in runs:
        for layer in run.layers:
            by_name[layer.name].append((run, layer))
    every = list(by_name.values())
    # Packing is slow, so we estimate from a few layers how many columns fit.
    some = every[::_LAYERS_A_TRIAL]
    columns, _ = _packed(some, budget * len(some) / max(len(every), 1), _MOST_COLUMNS)
    _, packed = _packed(every, budget, columns)
    return [
        {"name": name, "max_vio": _figures(each, max_vio), "cards": text}
        for (name, each), text in zip(by_name.items(), packed, strict=True)
    ]


def _figures(in_runs: _InRuns, max_vio: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    return {run.name: figure(max_vio[run.name].get(layer.name, math.nan)) for run, layer in in_runs}


def _packed(layers: list[_InRuns], budget: float, columns: int) -> tuple[int, list[str]]:
    """Pack the layers with `columns` columns, or with fewer if the budget requires it."""
    while True:
        packed = [cards.packed(_cards(each, columns)) for each in layers]
        size = sum(map(len, packed))
        if size <= budget or columns == _FEWEST_COLUMNS:
            return columns, packed
        columns = max(int(0.97 * columns * budget / size), _FEWEST_COLUMNS)


def _cards(in_runs: _InRuns, columns: int) -> list[Card]:
    shown = [_Shown(run, layer, _snapshots_to_show(layer, columns)) for run, layer in in_runs]
    mapped = [each for each in shown if each.snapshots]

    points = _POINTS_A_COLUMN * columns

    def lines(field: str, **look: Any) -> list[Line]:
        return [_line(each, field, points, **look) for each in shown]

    max_vio = [
        *(line for each in shown for line in _max_vio_lines(each, points)),
        *lines("shadow_max_vio", style="dashed", label="in the shadow"),
    ]
    rank_peak = [
        cards.thinned(run.name, layer.rank_peaks["step"], layer.rank_peaks[field], points, **look)
        for run, layer, _ in shown
        if run.ranks and not run.ranks.is_lower_bound
        for field, look in _RANK_PEAK_LINES.items()
    ]
    on_rank = "Its load / the mean rank's, in each micro-batch."
    from_zero = {
        "bias_change": ("Bias change", "The most that a step moved a bias."),
        "gain": ("Gain", "The share of the balancing change that was applied, or 0 if held back."),
        "rerouted": ("Rerouted", "The share of choices that an update of the bias moves."),
    }
    return [
        *map(_busiest_experts, mapped),
        *filter(None, map(_rank_map, mapped)),
        *map(_load_map, mapped),
        *(_bias_map(each) for each in mapped if each.layer.has_bias),
        cards.chart("MaxVio", "Busiest expert's load / mean load - 1.", max_vio, logarithmic=True),
        cards.chart("Busiest EP rank", on_rank, rank_peak, unit=TIMES, include=(1,)),
        *(cards.chart(*text, lines(field), include=(0,)) for field, text in from_zero.items()),
    ]


def _line(shown: _Shown, field: str, points: int, **look: Any) -> Line:
    series = shown.layer.series
    values = series[field]
    if field in ("gain", "bias_change", "rerouted"):
        values = np.where(series["updates"] > 0, values, np.nan)
    return cards.thinned(shown.run.name, series["step"], values, points // 2, **look)


def _max_vio_lines(shown: _Shown, points: int) -> list[Line]:
    """The highest values get a line of their own only where the main one lacks some steps."""
    name, rows, records = shown.run.name, shown.layer.drawn_steps, shown.layer.series
    lines = [cards.thinned(name, rows["step"], rows["max_vio"], points, label="MaxVio")]
    look: dict[str, Any] = {"style": "faint", "label": "highest"}
    if len(shown.layer.each_step) < records["steps"].sum():
        lines.append(cards.thinned(name, records["step"], records["peak_max_vio"], points, **look))
    elif len(rows) > points:
        lines.append(cards.thinned(name, rows["step"], rows["max_vio"], points, **look))
    return lines


def _snapshots_to_show(layer: LoggedLayer, columns: int) -> list[Snapshot]:
    """The worst spikes with their neighbours, and evenly spaced routine steps."""
    by_step = {each.step: each for each in layer.snapshots}
    spikes = [spike.step for spike in layer.spikes if spike.step in by_step]
    kept = spikes[: columns // _COLUMNS_A_SPIKE]
    steps = {step + shift for step in kept for shift in (-1, 0, 1)} & by_step.keys()
    steps.update(spread_over([each.step for each in layer.routine], columns - len(steps)))
    return [by_step[step] for step in sorted(steps)]


def _load_map(shown: _Shown) -> Card:
    run, layer, snapshots = shown
    loads = np.stack([each.load for each in snapshots], axis=1).astype(np.float64)
    spikes = [
        f"step {spike.step:,} ({figure(spike.usual)} to {figure(spike.max_vio)})"
        for spike in layer.spikes[:_SPIKES_LISTED]
    ]
    return cards.heat_map(
        run.name,
        "Load on each expert",
        "As a multiple of the mean, at the steps whose loads were kept."
        + f" Largest spikes (▼): {', '.join(spikes)}." * bool(spikes),
        cards.rounded_multiples(loads / loads.mean(axis=0)),
        Axis("expert"),
        shown.columns,
        _LOAD_SCALE,
        marks=sorted({spike.step for spike in layer.spikes} & set(shown.columns.first)),
    )


def _bias_map(shown: _Shown) -> Card:
    bias = np.nan_to_num(np.stack([each.bias for each in shown.snapshots], axis=1))
    bias = bias - bias.mean(axis=0, dtype=np.float64)  # A common offset does not affect routing.
    largest = float(f"{np.abs(bias).max():.2g}")
    caption = "After the step's update, less its mean. Green is helped, purple held back."
    reach = largest or 1
    return cards.heat_map(
        shown.run.name,
        "Bias",
        caption if largest else "The same for every expert throughout.",
        bias.round(_decimals(largest, digits=2)),
        Axis("expert"),
        shown.columns,
        Scale("bias", (-reach, -reach / 2, 0, reach / 2, reach)),
    )


def _busiest_experts(shown: _Shown) -> Card:
    header = ["Expert", "Tokens", "Of the mean", "Bias after the step"][: 3 + shown.layer.has_bias]
    rows = {
        each.step: [row[: len(header)] for row in _busiest_rows(each)] for each in shown.snapshots
    }
    caption = "At the last step in view that has loads."
    return cards.table(shown.run.name, "Busiest experts", caption, header, rows)


def _busiest_rows(snapshot: Snapshot) -> Rows:
    load, bias = snapshot.load, snapshot.bias
    shares = load / load.mean()
    decimals = max(_decimals(float(np.ptp(np.nan_to_num(bias).astype(np.float64))), digits=3), 0)
    return [
        [str(x), f"{load[x]:,.0f}", f"{shares[x]:.2f}{TIMES}", f"{bias[x]:.{decimals}f}"]
        for x in np.argsort(-load, kind="stable")[:_BUSIEST_LISTED]
    ]


def _decimals(spread: float, *, digits: int) -> int:
    """The decimal places needed to show `digits` digits of `spread`."""
    return digits - 1 - math.floor(math.log10(spread or 1))


def _rank_map(shown: _Shown) -> Card | None:
    run, layer, snapshots = shown
    if not (count := ranks.rank_count(run, layer)):
        return None
    imagined = " The run had no EP: the ranks are imagined." * (run.expert_parallel.degree == 1)
    is_placed = any(ranks.is_placed_on(each, count) for each in snapshots)
    placed = " The experts are on the ranks that held them in each step." * is_placed
    return cards.heat_map(
        run.name,
        "Load on each EP rank",
        f"In whole steps, as a multiple of the mean.{imagined}{placed}",
        cards.rounded_multiples(ranks.rank_shares(snapshots, count).T),
        Axis("rank"),
        shown.columns,
        _LOAD_SCALE,
    )
