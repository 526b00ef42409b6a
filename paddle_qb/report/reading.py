"""A run log read into a `Run`, one record at a time."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from paddle_qb.log import printable
from paddle_qb.report.run import (
    OPTIONAL_FIELDS,
    SERIES,
    LoggedEP,
    LoggedLayer,
    LoggedSpike,
    Run,
    Snapshot,
)
from paddle_qb.telemetry.run_log import Record, read_records

_MOST_SNAPSHOTS = 400  # of each layer, routine or not; more than a heat map has columns
_MOST_STAGES = 4096


def read_run(folder: Path, name: str) -> Run:
    reader = _Reader()
    add = {"balance": reader.add_balance, "loads": reader.add_loads, "metrics": reader.add_metrics}
    damaged = 0
    for record in read_records(folder, add):
        try:
            add[record["kind"]](record)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            damaged += 1
    return Run(
        name,
        folder,
        reader.layers(),
        reader.metrics(),
        expert_parallel=reader.expert_parallel,
        missing_stages=reader.missing_stages(),
        damaged_records=damaged,
    )


class _Stage(NamedTuple):
    stages: int
    stage: int


@dataclass
class _Track:
    """One layer as one stage wrote it."""

    attempt: int = 0
    series: list[np.ndarray] = field(default_factory=list)
    spikes: list[LoggedSpike] = field(default_factory=list)
    routine: list[Snapshot] = field(default_factory=list)
    around_spikes: list[Snapshot] = field(default_factory=list)
    last: Snapshot | None = None
    idle_since: dict[int, int] = field(default_factory=dict)
    routine_seen: int = 0
    stride: int = 1

    def add(self, snapshot: Snapshot, idle_since: dict[int, int], watched_from: int) -> None:
        if snapshot.load.any():
            # A resumed run does not know how long an expert had been idle before.
            self.idle_since = {
                expert: self.idle_since.get(expert, step) if step <= watched_from else step
                for expert, step in idle_since.items()
            }
            self.last = snapshot
        if snapshot.is_routine:
            self._add_routine(snapshot)
        else:
            self._add_around_spike(snapshot)

    def _add_routine(self, snapshot: Snapshot) -> None:
        if self.routine_seen % self.stride == 0:
            self.routine.append(snapshot)
        self.routine_seen += 1
        if len(self.routine) > _MOST_SNAPSHOTS:
            self.routine, self.stride = self.routine[::2], 2 * self.stride

    def _add_around_spike(self, snapshot: Snapshot) -> None:
        self.around_spikes.append(snapshot)
        if len(self.around_spikes) > _MOST_SNAPSHOTS:
            worst = sorted(self.around_spikes, key=_unevenness)[-_MOST_SNAPSHOTS // 6 :]
            steps = {each.step + shift for each in [*worst, snapshot] for shift in (-1, 0, 1)}
            self.around_spikes = [each for each in self.around_spikes if each.step in steps]


class _Reader:
    def __init__(self) -> None:
        self.expert_parallel = LoggedEP()
        self._newest = (0, 1)  # the last attempt, and its number of stages
        self._rows: dict[tuple[_Stage, tuple[str, ...]], list[np.ndarray]] = defaultdict(list)
        self._tracks: dict[tuple[_Stage, str], _Track] = defaultdict(_Track)
        self._metrics: dict[str, dict[int, float]] = defaultdict(dict)

    def add_balance(self, record: Record) -> None:
        stage, names = _stage(record), tuple(map(str, record["layers"]))
        row = np.empty(len(names), SERIES)
        for name in SERIES.names or ():
            values = record.get(name) if name in OPTIONAL_FIELDS else record[name]
            row[name] = _numbers(values, SERIES[name])
        spikes = [
            (str(n), LoggedSpike(int(s), float(v), float(u))) for n, s, v, u in record["spikes"]
        ]
        if record["attempt"] >= self._newest[0]:
            self.expert_parallel = _expert_parallel(record)
            self._newest = (record["attempt"], stage.stages)
        self._rows[stage, names].append(row)
        for name in names:
            self._tracks[stage, name].attempt = record["attempt"]
        for name, spike in spikes:
            self._tracks[stage, name].spikes.append(spike)

    def add_loads(self, record: Record) -> None:
        columns = (record[name] for name in ("layers", "load", "bias", "idle_since"))
        for name, load, bias, idle in zip(*columns, strict=True):
            load = _numbers(load, np.float32)
            bias = np.zeros_like(load) if bias is None else _numbers(bias, np.float32)
            if load.ndim != 1 or not load.size or load.shape != bias.shape or not load.min() >= 0:
                raise ValueError("not one load and one bias for each expert")
            self._tracks[_stage(record), str(name)].add(
                Snapshot(record["step"], load, bias, record["why"] != "spike"),
                {int(expert): int(step) for expert, step in idle},
                int(record["watched_from"]),
            )

    def add_metrics(self, record: Record) -> None:
        for name, value in record["values"].items():
            self._metrics[name][record["step"]] = np.nan if value is None else float(value)

    def metrics(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            name: (np.array(sorted(values)), np.array([values[step] for step in sorted(values)]))
            for name, values in self._metrics.items()
            if values
        }

    def missing_stages(self) -> list[int]:
        stages = self._newest[1] if self._rows else 0
        seen = {stage.stage for stage, _ in self._rows if stage.stages == stages}
        return sorted(set(range(min(stages, _MOST_STAGES))) - seen)

    def layers(self) -> list[LoggedLayer]:
        for (stage, names), rows in self._rows.items():
            for name, series in zip(names, np.stack(rows, axis=1), strict=True):
                self._tracks[stage, name].series.append(series)
        tracks = {key: track for key, track in self._tracks.items() if track.series}
        stages_of: dict[tuple[int, str], int] = defaultdict(int)
        for stage, name in tracks:
            stages_of[stage.stages, name] += 1
        # Stages may number their layers alike. But a layer that a resume with another pipeline
        # degree has moved is still the same layer.
        by_name: dict[str, list[_Track]] = defaultdict(list)
        for stage, name in sorted(tracks, key=lambda key: key[0]):
            is_shared = stages_of[stage.stages, name] > 1
            by_name[f"stage {stage.stage}: {name}" if is_shared else name].append(
                tracks[stage, name]
            )
        return [_joined(printable(name), each) for name, each in by_name.items()]


def _stage(record: Record) -> _Stage:
    return _Stage(int(record["stages"]), int(record["stage"]))


def _expert_parallel(record: Record) -> LoggedEP:
    note = record.get("rank_peak_note")
    return LoggedEP(
        max(int(record["expert_parallel"]), 1),
        bool(record.get("expert_parallel_assumed")),
        str(note).rstrip(".") if note else None,
    )


def _numbers(values: Any, dtype: DTypeLike) -> np.ndarray:
    numbers = np.array(values, dtype)
    if np.isinf(numbers).any():
        raise ValueError("the writer never writes an infinity")
    return numbers


def _unevenness(snapshot: Snapshot) -> float:
    return float(snapshot.load.max() / max(snapshot.load.sum(), 1))


def _joined(name: str, tracks: list[_Track]) -> LoggedLayer:
    """The tracks end to end, each cut where the next one begins."""
    series = np.empty(0, SERIES)
    snapshots: list[Snapshot] = []
    spikes: list[LoggedSpike] = []
    idle_since: dict[int, int] = {}
    for track in sorted(tracks, key=lambda track: track.attempt):
        added = np.concatenate(track.series)
        added = added[np.unique(added["step"], return_index=True)[1]]
        first = added["step"][0]
        series = np.concatenate([series[series["step"] < first], added])
        spikes = [each for each in spikes if each.step < first] + track.spikes
        if track.last is None:
            continue
        earlier = [each for each in snapshots if each.step < first]
        by_step = {
            each.step: each
            for each in [*earlier, *track.routine, *track.around_spikes, track.last]
            if each.load.shape == track.last.load.shape and each.load.any()
        }
        snapshots = [by_step[step] for step in sorted(by_step)]
        idle_since = track.idle_since
    spikes.sort(key=lambda spike: -spike.max_vio)
    return LoggedLayer(name, series, snapshots, spikes, idle_since)
