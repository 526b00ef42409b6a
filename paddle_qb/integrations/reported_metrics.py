"""The keys that a Trainer's reporters get: VisualDL, TensorBoard, W&B and the console."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from paddle_qb.balance.stats import StepStats
from paddle_qb.parallel.objects import from_each_stage
from paddle_qb.telemetry.stage_names import names_across_stages

# By key, then by layer.
_Values = dict[str, dict[str, float]]
# How the layers' values become one, where that is not `max`.
_OVER_LAYERS: dict[str, Callable[..., float]] = {"moe_min_load": min, "moe_bad_rows": sum}


class ReportedMetrics:
    """Keeps the steps since the last log unread, since reading one waits for the device.

    Args:
        read_every: read them at each multiple of this step, so that their memory stays bounded.
    """

    def __init__(self, each_layer: bool, *, read_every: int) -> None:
        self._each_layer = each_layer
        self._read_every = read_every
        self._unread: list[StepStats] = []
        self._peaks: _Values = defaultdict(dict)

    def add(self, step: int, stats: StepStats) -> None:
        self._unread.append(stats)
        if step % self._read_every == 0 or len(self._unread) >= self._read_every:
            self._read_peaks()

    def take(self, last: StepStats) -> dict[str, float]:
        """Ends the interval. Every rank must call this, as only rank 0 reports all stages."""
        self._read_peaks()
        here, self._peaks = _of_step(last) | self._peaks, defaultdict(dict)
        metrics = {}
        for key, by_layer in _merged(from_each_stage((last.names, here))).items():
            metrics[key] = _OVER_LAYERS.get(key, max)(by_layer.values())
            if self._each_layer:
                metrics |= {f"{key}/{name}": value for name, value in by_layer.items()}
        return metrics

    def _read_peaks(self) -> None:
        for stats in self._unread:
            for key, by_layer in {
                "moe_max_vio_peak": _by_layer(stats, stats.max_vio, stats.tokens > 0),
                "moe_rerouted_peak": _by_layer(stats, stats.rerouted, stats.updated),
            }.items():
                peaks = self._peaks[key]
                peaks |= {name: max(x, peaks.get(name, x)) for name, x in by_layer.items()}
        self._unread = []


def _of_step(stats: StepStats) -> _Values:
    has_tokens = stats.tokens > 0
    return {
        "moe_max_vio": _by_layer(stats, stats.max_vio, has_tokens),
        "moe_max_load": _by_layer(stats, np.array([x.max() for x in stats.load]), has_tokens),
        "moe_min_load": _by_layer(stats, np.array([x.min() for x in stats.load]), has_tokens),
        "moe_rank_peak": _by_layer(stats, stats.rank_peak, np.isfinite(stats.rank_peak)),
        "moe_unplaced_rank_peak": _by_layer(
            stats, stats.unplaced_rank_peak, np.isfinite(stats.unplaced_rank_peak)
        ),
        "moe_shadow_max_vio": _by_layer(
            stats, stats.shadow_max_vio, np.isfinite(stats.shadow_max_vio)
        ),
        "moe_bad_rows": _by_layer(stats, stats.bad_rows, stats.bad_rows > 0),
    }


def _by_layer(stats: StepStats, values: np.ndarray, is_known: np.ndarray) -> dict[str, float]:
    rows = zip(stats.names, values.tolist(), is_known, strict=True)
    return {name: value for name, value, known in rows if known}


def _merged(stages: list[tuple[list[str], _Values]]) -> _Values:
    """Merges the stages' layers and values. Keys for which no layer has a value are left out."""
    names = names_across_stages(
        # A layer that has since been removed may still have a peak.
        {n: set(layers).union(*values.values()) for n, (layers, values) in enumerate(stages)}
    )
    merged: _Values = defaultdict(dict)
    for stage, (_, values) in enumerate(stages):
        for key, by_layer in values.items():
            for name, value in by_layer.items():
                merged[key][names[stage, name]] = value
    return merged
