"""A run as the report sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_qb.telemetry.anomalies import DEAD_AFTER_STEPS

# The per-layer fields of a `balance` record, and its `step` and `steps`. NaN is unknown.
OPTIONAL_FIELDS = (
    *("rank_peak", "rerouted", "shadow_max_vio"),
    *("observed", "has_bias", "trained", "placed", "spare"),
)
BIAS_FIELDS = ("last_moved", "last_still")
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
        *((name, "i8") for name in BIAS_FIELDS),
    ]
)
EACH_STEP = np.dtype([("step", "i8"), ("max_vio", "f4"), ("tokens", "f4")])
RANK_PEAKS = np.dtype([("step", "i8"), ("peak", "f4"), ("ranks", "i4"), ("unplaced", "f4")])

_RECORDS_HELD_BACK = 3
_STEPS_WITHOUT_A_MOVE = 10  # A job's own rule may skip a few.
_LAST_SHARE = 0.1  # of the steps, in which a layer must have been logged to be judged


class Snapshot(NamedTuple):
    step: int
    load: np.ndarray  # [E]
    bias: np.ndarray  # [E]
    is_routine: bool  # False for those that were kept only for a spike
    slots: np.ndarray | None = None  # under live placement, [ranks, slots a rank]: their experts


class LoggedMove(NamedTuple):
    """Experts that changed their ranks after `step`. The peaks are a forecast for those layers."""

    step: int
    layers: int
    experts: int
    size: int  # in bytes
    seconds: float
    peak_before: float
    peak_after: float


class LoggedSpike(NamedTuple):
    step: int
    max_vio: float
    usual: float


class LoggedEP(NamedTuple):
    degree: int = 1
    is_assumed: bool = False  # The callback was told this degree; the job had no such group.
    note: str | None = None  # why the job gave no `rank_peak`


class ShownRanks(NamedTuple):
    """The EP ranks that every figure of the report is for."""

    degree: int
    is_real: bool  # The job ran on them.
    is_lower_bound: bool  # The log has only whole steps' loads.


class Idle(NamedTuple):
    """The experts that have gone without a token, as of the last step that names them."""

    step: int = 0
    since: tuple[tuple[int, int], ...] = ()  # expert, step


@dataclass(frozen=True, eq=False)
class LoggedLayer:
    name: str
    series: np.ndarray  # SERIES, by step
    each_step: np.ndarray  # EACH_STEP; only the log steps in a log of release 0.2 or before
    rank_peaks: np.ndarray  # RANK_PEAKS, of the steps that measured one
    snapshots: list[Snapshot]  # by step
    spikes: list[LoggedSpike]  # the largest first
    idle: Idle
    num_groups: int = 1

    @property
    def experts(self) -> int:
        """Zero if no loads were kept."""
        return len(self.snapshots[-1].load) if self.snapshots else 0

    @property
    def is_observed(self) -> bool:
        return bool(self.series["observed"][-1] == 1)

    @property
    def is_trained(self) -> bool:
        """Whether the model is known to have come with trained weights."""
        return bool(self.series["trained"][-1] == 1)

    @property
    def has_bias(self) -> bool:
        """Older logs do not say, but their release accepted only layers with a bias."""
        said = self.series["has_bias"][-1]
        return not self.is_observed if np.isnan(said) else bool(said)

    @property
    def is_held_back(self) -> bool:
        """Whether `margin` has lately had a gain of 0, as it has while a layer is on probation."""
        gains = self.series["gain"][self.series["updates"] > 0][-_RECORDS_HELD_BACK:]
        return bool(gains.size) and not gains.any()

    @property
    def last_move(self) -> int:
        """The last step that moved the bias; 0 if none did."""
        return int(self.series["last_moved"].max())

    @property
    def is_updated(self) -> bool:
        """Whether quantile balancing still moves the bias."""
        return not self.is_observed and self.last_move > self.series["last_still"].max()

    @property
    def is_still(self) -> bool:
        """Whether the bias is known to have stopped moving, or never to have moved."""
        still_for = self.series["last_still"].max() - self.last_move
        is_sporadic = self.is_observed and self.last_move
        return bool(still_for >= (_STEPS_WITHOUT_A_MOVE if is_sporadic else 1))

    @property
    def drawn_steps(self) -> np.ndarray:
        """`each_step`, and the spikes between the log steps of a log that has only those."""
        steps = self.each_step["step"]
        spikes = np.array([(x.step, x.max_vio, np.nan) for x in self.spikes], EACH_STEP)
        if not (spikes := spikes[~np.isin(spikes["step"], steps)]).size:
            return self.each_step
        return np.sort(np.concatenate([self.each_step, spikes]), order="step")

    @property
    def routine(self) -> list[Snapshot]:
        """The snapshots that were not kept only for a spike, and the last one."""
        return [each for each in self.snapshots[:-1] if each.is_routine] + self.snapshots[-1:]

    @cached_property
    def dead_since(self) -> dict[int, int]:
        """For each dead expert, the step since which it has had no token."""
        later = self._later_than_idle
        if later.size and not later["idle_experts"].all():
            return {}
        latest = self.idle.step + 1 - DEAD_AFTER_STEPS
        return {expert: step for expert, step in self.idle.since if step <= latest}

    @property
    def may_hide_dead_experts(self) -> bool:
        """Logs of release 0.2 and before only count the idle experts of most log steps."""
        counts = self._later_than_idle["idle_experts"]
        return bool(counts.size) and counts[-2:].min() > len(self.dead_since)

    @property
    def _later_than_idle(self) -> np.ndarray:
        return self.series[(self.series["step"] > self.idle.step) & (self.series["tokens"] > 0)]


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: Path
    layers: list[LoggedLayer]
    metrics: dict[str, tuple[np.ndarray, np.ndarray]]  # name: (steps, values)
    expert_parallel: LoggedEP = field(default_factory=LoggedEP)
    ranks: ShownRanks | None = None
    missing_stages: list[int] = field(default_factory=list)
    damaged_records: int = 0
    moves: list[LoggedMove] = field(default_factory=list)  # by step

    @property
    def has_ep(self) -> bool:
        """Whether the job itself ran with expert parallelism."""
        return self.expert_parallel.degree > 1 and not self.expert_parallel.is_assumed

    @property
    def places(self) -> bool:
        """Whether the job, as it last ran, moves its experts between the ranks."""
        return any(layer.series["placed"][-1] == 1 for layer in self.lately.layers)

    @property
    def spare(self) -> float:
        """The slots for copies that each rank had, as the job last ran."""
        return float(np.nanmax([0, *(layer.series["spare"][-1] for layer in self.lately.layers)]))

    @cached_property
    def steps(self) -> np.ndarray:
        """Those at which any layer was logged."""
        return np.unique(np.concatenate([layer.series["step"] for layer in self.layers]))

    @cached_property
    def first_recent_step(self) -> int:
        """A layer that was last logged before this step is out of date, and is not judged."""
        first, last = self.steps[[0, -1]]
        return int(last - _LAST_SHARE * (last - first))

    @cached_property
    def lately(self) -> "Run":
        """The run without the layers whose log ends early, as when a resume renamed them."""
        recent = [x for x in self.layers if x.series["step"][-1] >= self.first_recent_step]
        return replace(self, layers=recent)

    def table(self, name: str) -> np.ndarray:
        """One field of the series as [layer, step], with NaN where a layer was not logged."""
        table = np.full((len(self.layers), len(self.steps)), np.nan)
        for row, layer in zip(table, self.layers, strict=True):
            row[np.searchsorted(self.steps, layer.series["step"])] = layer.series[name]
        return table


def over_layers(rows: Sequence[np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every step of these layers' rows, and the mean and the maximum of a field in each."""
    steps = rows[0]["step"] if rows else np.zeros(0, np.int64)
    for each in rows[1:]:
        if not np.array_equal(each["step"], steps):
            steps = np.union1d(steps, each["step"])
    (sums, counts), highest = np.zeros((2, len(steps))), np.full(len(steps), np.nan)
    for each in rows:
        known = each[~np.isnan(each[name])]
        at = np.searchsorted(steps, known["step"])
        sums[at] += known[name]
        counts[at] += 1
        highest[at] = np.fmax(highest[at], known[name])
    return steps, sums / np.where(counts, counts, np.nan), highest
