"""A run as the report sees it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The per-layer fields of a `balance` record, and its `step` and `steps`. NaN is unknown.
SERIES = np.dtype(
    [
        ("step", "i8"),
        ("steps", "i4"),
        ("max_vio", "f4"),
        ("peak_max_vio", "f4"),
        ("tokens", "f4"),
        ("idle_experts", "f4"),
        ("gain", "f4"),
        ("bias_change", "f4"),
        ("bad_rows", "f8"),
        ("updates", "f4"),
        ("skipped", "f4"),
    ]
)
DEAD_AFTER_STEPS = 10

_LATE_SHARE = 0.1


class Snapshot(NamedTuple):
    step: int
    load: np.ndarray  # [E]
    bias: np.ndarray  # [E]
    is_routine: bool  # False for those that were kept only for a spike


class Spike(NamedTuple):
    step: int
    max_vio: float
    usual: float


@dataclass
class Layer:
    name: str
    series: np.ndarray  # SERIES, by step
    snapshots: list[Snapshot] = field(default_factory=list)  # by step
    spikes: list[Spike] = field(default_factory=list)
    idle_since: dict[int, int] = field(default_factory=dict)  # expert: step, at the last snapshot

    @property
    def late(self) -> np.ndarray:
        """The last tenth of `series`, which the verdict is about."""
        return self.series[is_late(self.series["step"])]

    @property
    def late_max_vio(self) -> float:
        return mean_of_known(self.late["max_vio"])

    @property
    def routine(self) -> list[Snapshot]:
        """The snapshots that were not kept for a spike alone, and the last."""
        return [each for each in self.snapshots[:-1] if each.is_routine] + self.snapshots[-1:]

    @property
    def dead_since(self) -> dict[int, int]:
        return {
            expert: step
            for expert, step in self.idle_since.items()
            if self.snapshots[-1].step - step + 1 >= DEAD_AFTER_STEPS
        }


@dataclass
class Run:
    name: str
    folder: Path
    layers: list[Layer]
    metrics: dict[str, tuple[np.ndarray, np.ndarray]]  # name: (steps, values)
    expert_parallel: int = 1
    missing_stages: list[int] = field(default_factory=list)
    damaged_records: int = 0

    @property
    def steps(self) -> np.ndarray:
        """Those at which any layer was logged."""
        return np.unique(np.concatenate([layer.series["step"] for layer in self.layers]))

    def lately(self) -> "Run":
        """Without layers whose log ends before the last tenth, as when a resume renamed them."""
        if not self.layers:
            return self
        steps = self.steps
        first = steps[is_late(steps)][0]
        return replace(self, layers=[x for x in self.layers if x.series["step"][-1] >= first])

    def table(self, name: str) -> np.ndarray:
        """One field of the series as [layer, step], with NaN where a layer was not logged."""
        steps = self.steps
        table = np.full((len(self.layers), len(steps)), np.nan)
        for row, layer in zip(table, self.layers, strict=True):
            row[np.searchsorted(steps, layer.series["step"])] = layer.series[name]
        return table


def is_late(steps: np.ndarray) -> np.ndarray:
    return steps >= steps[-1] - _LATE_SHARE * (steps[-1] - steps[0])


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan
