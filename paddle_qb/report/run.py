"""A run as the report sees it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_qb.report.now import current_rows, is_late

# The per-layer fields of a `balance` record, and its `step` and `steps`. NaN is unknown.
OPTIONAL_FIELDS = (
    "rank_peak",
    "rerouted",
    "shadow_max_vio",
    "observed",
    "has_bias",
    "trained",
    "bias_moves",
)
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
        *((name, "f4") for name in OPTIONAL_FIELDS),
    ]
)
DEAD_AFTER_STEPS = 10


class Snapshot(NamedTuple):
    step: int
    load: np.ndarray  # [E]
    bias: np.ndarray  # [E]
    is_routine: bool  # False for those that were kept only for a spike


class LoggedSpike(NamedTuple):
    step: int
    max_vio: float
    usual: float


class LoggedEP(NamedTuple):
    degree: int = 1
    is_assumed: bool = False  # The callback was told this degree; the job had no such group.
    note: str | None = None  # why the job gave no `rank_peak`


@dataclass(frozen=True, eq=False)
class LoggedLayer:
    name: str
    series: np.ndarray  # SERIES, by step
    snapshots: list[Snapshot]  # by step
    spikes: list[LoggedSpike]  # the largest first
    idle_since: dict[int, int]  # expert: step, at the last snapshot

    @cached_property
    def now(self) -> np.ndarray:
        """The records that the verdict is about; none if no token was counted lately."""
        return self.series[current_rows(self.series["step"], self.series["max_vio"])]

    @property
    def max_vio(self) -> float:
        return mean_of_known(self.now["max_vio"])

    @property
    def is_observed(self) -> bool:
        return bool(self.series["observed"][-1] == 1)

    @property
    def is_trained(self) -> bool:
        """Whether the model is known to have come with trained weights."""
        return bool(self.series["trained"][-1] == 1)

    @property
    def has_bias(self) -> bool:
        """Logs that do not say come from a release that took only layers with a bias."""
        said = self.series["has_bias"][-1]
        return not self.is_observed if np.isnan(said) else bool(said)

    @property
    def is_held_back(self) -> bool:
        """Whether `margin` has lately had a gain of 0, as it has while a layer is on probation."""
        gains = self.now["gain"][self.now["updates"] > 0]
        return bool(gains.size) and not gains.any()

    @property
    def bias_still_since(self) -> int | None:
        """The step since which the job has not moved this observed bias, if not lately either."""
        moves, steps = self.series["bias_moves"], self.series["step"]
        if np.isnan(moves[-1]) or not self.now.size or np.nansum(self.now["bias_moves"]):
            return None
        earlier = np.flatnonzero(moves != 0)  # with a move, or where the log does not say
        return int(steps[earlier[-1] if earlier.size else 0])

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


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: Path
    layers: list[LoggedLayer]
    metrics: dict[str, tuple[np.ndarray, np.ndarray]]  # name: (steps, values)
    expert_parallel: LoggedEP = field(default_factory=LoggedEP)
    asked_degree: int | None = None  # `--expert-parallel`
    missing_stages: list[int] = field(default_factory=list)
    damaged_records: int = 0

    @cached_property
    def steps(self) -> np.ndarray:
        """Those at which any layer was logged."""
        return np.unique(np.concatenate([layer.series["step"] for layer in self.layers]))

    @cached_property
    def lately(self) -> "Run":
        """Without layers whose log ends before the last tenth, as when a resume renamed them."""
        if not self.layers:
            return self
        first = self.steps[is_late(self.steps)][0]
        return replace(self, layers=[x for x in self.layers if x.series["step"][-1] >= first])

    @cached_property
    def has_no_rank_figure(self) -> bool:
        """As under a dispatcher whose ranks do not compute their own experts."""
        degree, _, note = self.expert_parallel
        if degree == 1 or note is None:
            return False
        return bool(np.isnan(self.table("rank_peak")[:, is_late(self.steps)]).all())

    @property
    def max_vio(self) -> float:
        return mean_of_known(np.array([layer.max_vio for layer in self.layers]))

    @property
    def worst_layer(self) -> LoggedLayer | None:
        counted = [layer for layer in self.layers if layer.now.size]
        return max(counted, key=lambda layer: layer.max_vio, default=None)

    def table(self, name: str) -> np.ndarray:
        """One field of the series as [layer, step], with NaN where a layer was not logged."""
        table = np.full((len(self.layers), len(self.steps)), np.nan)
        for row, layer in zip(table, self.layers, strict=True):
            row[np.searchsorted(self.steps, layer.series["step"])] = layer.series[name]
        return table


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan
