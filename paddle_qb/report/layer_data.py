"""Each layer's charts as packed numbers, which the page unpacks when that layer is chosen.

A heat map takes one compressed byte a cell; `assets/layer.js` holds the other half of each code.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_qb.report.ranks import rank_count, rank_shares
from paddle_qb.report.run import Layer, Run, Snapshot, is_late
from paddle_qb.report.section import plot_text, run_colour
from paddle_qb.report.thinning import bucket_starts, last_of, max_of, mean_of, spread_over
from paddle_qb.report.verdict import figure, worst_layer

_MOST_COLUMNS = 200
_FEWEST_COLUMNS = 2
_POINTS_A_COLUMN = 3
_COLUMNS_A_SPIKE = 12
_SPIKES_LISTED = 3
# code = 128 + steps * asinh(log2(share) / knee): 0.6% apart near the mean load, coarser far off.
_LOAD_CODE = {"knee": 0.1, "steps": 12}


def layer_data(runs: Sequence[Run], budget: int) -> dict[str, Any]:
    """As many steps as fit in `budget` bytes of JSON."""
    columns = _MOST_COLUMNS
    while True:
        packed = [_pack_run(run, index, columns) for index, run in enumerate(runs) if run.layers]
        size = len(json.dumps(packed))
        if size <= budget or columns == _FEWEST_COLUMNS:
            return {"runs": packed, "choices": _choices(runs), "loadCode": _LOAD_CODE}
        columns = max(int(0.97 * columns * budget / size), _FEWEST_COLUMNS)


def _choices(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """The menu of layers, which opens at the worst."""
    worst = [layer for run in runs if (layer := worst_layer(run.lately()))]
    first = max(worst, key=lambda layer: layer.late_max_vio).name if worst else None
    max_vios: dict[str, list[str]] = {}
    for run in runs:
        for layer in run.layers:
            max_vios.setdefault(layer.name, []).append(figure(layer.late_max_vio))
    return [
        {"name": name, "label": f"{name}  (MaxVio {', '.join(figures)})", "isFirst": name == first}
        for name, figures in max_vios.items()
    ]


def _pack_run(run: Run, index: int, columns: int) -> dict[str, Any]:
    return {
        "name": run.name,
        "label": plot_text(run.name),
        "colour": run_colour(index),
        "ranksAreImagined": run.expert_parallel == 1,
        "layers": [_pack_layer(layer, run.expert_parallel, columns) for layer in run.layers],
    }


def _pack_layer(layer: Layer, expert_parallel: int, columns: int) -> dict[str, Any]:
    series = layer.series
    starts = bucket_starts(len(series), _POINTS_A_COLUMN * columns)
    worst_spikes = sorted(layer.spikes, key=lambda spike: -spike.max_vio)
    return {
        "name": layer.name,
        "steps": _packed(last_of(series["step"], starts).astype("<f8")),
        "maxVio": _packed(mean_of(series["max_vio"], starts)),
        "peak": _packed(max_of(series["peak_max_vio"], starts)),
        "gain": _packed(mean_of(np.where(series["updates"] > 0, series["gain"], np.nan), starts)),
        "biasChange": _packed(mean_of(series["bias_change"], starts)),
        "spikes": [
            f"step {spike.step:,} ({figure(spike.usual)} to {figure(spike.max_vio)})"
            for spike in worst_spikes[:_SPIKES_LISTED]
        ],
        "maps": _maps(layer, [spike.step for spike in worst_spikes], columns),
        "rankShares": _late_rank_shares(layer, expert_parallel),
    }


def _maps(layer: Layer, spike_steps: list[int], columns: int) -> dict[str, Any] | None:
    if not layer.snapshots:
        return None
    shown = _snapshots_to_show(layer, spike_steps, columns)
    bias = np.nan_to_num(np.stack([each.bias for each in shown])).astype(np.float64)
    bias -= bias.mean(axis=1, keepdims=True)  # an offset that all experts share chooses nothing
    largest = float(np.abs(bias).max())
    bias_codes = (128 + 127 * bias / (largest or 1)).round().astype(np.uint8)
    return {
        "steps": [each.step for each in shown],
        "spikeColumns": [i for i, each in enumerate(shown) if each.step in spike_steps],
        "load": _packed(_load_codes(np.stack([each.load for each in shown]))),
        "biasChanges": _packed(np.diff(bias_codes, axis=0, prepend=np.uint8(0))),
        "largestBias": largest,
    }


def _snapshots_to_show(layer: Layer, spike_steps: list[int], columns: int) -> list[Snapshot]:
    """The worst spikes with their neighbours, and routine steps evenly through the rest."""
    by_step = {each.step: each for each in layer.snapshots}
    kept = [step for step in spike_steps if step in by_step][: columns // _COLUMNS_A_SPIKE]
    steps = {step + shift for step in kept for shift in (-1, 0, 1)} & by_step.keys()
    steps.update(spread_over([each.step for each in layer.routine], columns - len(steps)))
    return [by_step[step] for step in sorted(steps)]


def _load_codes(load: np.ndarray) -> np.ndarray:
    """Code 0 is kept for no token at all."""
    share = np.where(load > 0, load / load.mean(axis=1, keepdims=True), 1)
    codes = 128 + _LOAD_CODE["steps"] * np.arcsinh(np.log2(share) / _LOAD_CODE["knee"])
    return np.where(load > 0, codes.round().clip(1, 255), 0).astype(np.uint8)


def _late_rank_shares(layer: Layer, expert_parallel: int) -> list[float] | None:
    snapshots = layer.routine
    if not snapshots or not (ranks := rank_count(len(snapshots[0].load), expert_parallel)):
        return None
    loads = np.stack([each.load for each in snapshots])
    late = is_late(np.array([each.step for each in snapshots]))
    return rank_shares(loads[late], ranks).mean(axis=0).round(4).tolist()


def _packed(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes())).decode()
