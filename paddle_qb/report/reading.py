"""A run log read into a `Run`, one record at a time."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from paddle_qb.log import printable
from paddle_qb.report.ranks import on_shown_ranks
from paddle_qb.report.run import (
    BIAS_FIELDS,
    EACH_STEP,
    OPTIONAL_FIELDS,
    RANK_PEAKS,
    SERIES,
    Idle,
    LoggedEP,
    LoggedLayer,
    LoggedMove,
    LoggedSpike,
    Run,
    Snapshot,
)
from paddle_qb.telemetry.run_log import Record, read_records
from paddle_qb.telemetry.stage_names import names_across_stages

_MOST_SNAPSHOTS = 400  # of each layer, routine or not; more than a heat map has columns
_MOST_STAGES = 4096


def read_run(folder: Path, name: str, expert_parallel: int | None = None) -> Run:
    """With `expert_parallel`, its figures are for that many ranks, whatever the run had."""
    reader = _Reader()
    add = {"balance": reader.add_balance, "loads": reader.add_loads, "metrics": reader.add_metrics}
    add["move"] = reader.add_move
    damaged = 0
    for record in read_records(folder, add):
        try:
            add[record["kind"]](record)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            damaged += 1
    run = Run(
        name,
        folder,
        reader.layers(),
        reader.metrics(),
        expert_parallel=reader.expert_parallel,
        missing_stages=reader.missing_stages(),
        damaged_records=damaged,
        moves=sorted(reader.moves),
    )
    return on_shown_ranks(run, expert_parallel)


class _Rows(NamedTuple):
    """What a `balance` record says of its layers. Each is [rows, layers]."""

    series: np.ndarray
    each_step: np.ndarray
    rank_peaks: np.ndarray


class _Stage(NamedTuple):
    stages: int
    stage: int


@dataclass
class _Track:
    """One layer as one stage wrote it."""

    attempt: int = 0
    series: list[np.ndarray] = field(default_factory=list)
    each_step: list[np.ndarray] = field(default_factory=list)
    rank_peaks: list[np.ndarray] = field(default_factory=list)
    spikes: list[LoggedSpike] = field(default_factory=list)
    routine: list[Snapshot] = field(default_factory=list)
    around_spikes: list[Snapshot] = field(default_factory=list)
    last: Snapshot | None = None
    idle: Idle = field(default_factory=Idle)
    num_groups: int = 1
    routine_seen: int = 0
    stride: int = 1

    def note_idle(self, step: int, since: list[tuple[int, int]], watched_from: int) -> None:
        # A resumed run does not know how long an expert had been idle before.
        known = dict(self.idle.since) if since else {}
        dated = ((x, known.get(x, at) if at <= watched_from else at) for x, at in since)
        self.idle = Idle(step, tuple(dated))

    def add(self, snapshot: Snapshot) -> None:
        if snapshot.load.any():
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
        self.moves: list[LoggedMove] = []
        self._newest = (0, 1)  # the last attempt, and its number of stages
        # The bytes of the `_Rows` tables. Joining each record's arrays at the end would double the
        # memory.
        self._rows: dict[tuple[_Stage, tuple[str, ...]], list[bytearray]] = {}
        self._tracks: dict[tuple[_Stage, str], _Track] = defaultdict(_Track)
        self._metrics: dict[str, dict[int, float]] = defaultdict(dict)

    def add_balance(self, record: Record) -> None:
        stage, names = _stage(record), tuple(map(str, record["layers"]))
        rows = _rows(record, len(names))
        idle = list(map(_pairs, record.get("idle_since", ())))
        watched_from = int(record["watched_from"]) if idle else 0
        spikes = [
            (str(n), LoggedSpike(int(s), float(v), float(u))) for n, s, v, u in record["spikes"]
        ]
        if record["attempt"] >= self._newest[0]:
            self.expert_parallel = _expert_parallel(record)
            self._newest = (record["attempt"], stage.stages)
        tables = self._rows.setdefault((stage, names), [bytearray() for _ in rows])
        for table, more in zip(tables, rows, strict=True):
            table += more.tobytes()
        for name, since, tokens in zip(names, idle, rows.series["tokens"][0], strict=False):
            if tokens > 0:
                self._tracks[stage, name].note_idle(record["step"], since, watched_from)
        for name in names:
            self._tracks[stage, name].attempt = record["attempt"]
        for name, spike in spikes:
            self._tracks[stage, name].spikes.append(spike)

    def add_loads(self, record: Record) -> None:
        columns = (record[name] for name in ("layers", "load", "bias", "idle_since"))
        groups = record.get("num_groups") or [1] * len(record["layers"])
        tables = record.get("slots") or [None] * len(record["layers"])
        for name, load, bias, idle, num_groups, table in zip(*columns, groups, tables, strict=True):
            load = _numbers(load, np.float32)
            bias = np.zeros_like(load) if bias is None else _numbers(bias, np.float32)
            if load.ndim != 1 or not load.size or load.shape != bias.shape or not load.min() >= 0:
                raise ValueError("not one load and one bias for each expert")
            slots = None if table is None else _slots(table, len(load), record["expert_parallel"])
            track = self._tracks[_stage(record), str(name)]
            if load.any() and record["step"] >= track.idle.step:
                track.note_idle(record["step"], _pairs(idle), int(record["watched_from"]))
            track.num_groups = int(num_groups)
            track.add(Snapshot(record["step"], load, bias, record["why"] != "spike", slots))

    def add_move(self, record: Record) -> None:
        counts = [int(record[name]) for name in ("step", "layers", "experts", "size")]
        figures = [float(record[name]) for name in ("seconds", "peak_before", "peak_after")]
        _numbers([*counts, *figures], np.float64)
        self.moves.append(LoggedMove._make([*counts, *figures]))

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
        for (stage, names), stored in self._rows.items():
            typed = map(np.frombuffer, stored, (SERIES, EACH_STEP, RANK_PEAKS))
            tables = [table.reshape(-1, len(names)).T for table in typed if names]
            for name, series, each_step, rank_peaks in zip(names, *tables, strict=True):
                track = self._tracks[stage, name]
                track.series.append(series)
                track.each_step.append(each_step)
                track.rank_peaks.append(rank_peaks)
        tracks = {key: track for key, track in self._tracks.items() if track.series}
        # We name the layers of each pipeline degree separately. A layer that a resume with another
        # degree has moved to another stage is still the same layer.
        pipelines: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for stage, name in tracks:
            pipelines[stage.stages][stage.stage].append(name)
        unique = {degree: names_across_stages(each) for degree, each in pipelines.items()}
        by_name: dict[str, list[_Track]] = defaultdict(list)
        for stage, name in sorted(tracks, key=lambda key: key[0]):
            by_name[unique[stage.stages][stage.stage, name]].append(tracks[stage, name])
        return [_joined(printable(name), each) for name, each in by_name.items()]


def _rows(record: Record, layers: int) -> _Rows:
    row = np.zeros((1, layers), SERIES)
    for name in SERIES.names or ():
        if name in record or name not in BIAS_FIELDS:
            values = record.get(name) if name in OPTIONAL_FIELDS else record[name]
            row[name] = _numbers(values, SERIES[name])
    if BIAS_FIELDS[0] not in record:
        _infer_bias_moves(row)
    # Release 0.2 and those before it logged only the log step itself.
    logged = record.get("each_step") or [[record["step"], record["tokens"], record["max_vio"]]]
    each_step = np.empty((len(logged), layers), EACH_STEP)
    for cells, (step, tokens, max_vio) in zip(each_step, logged, strict=True):
        cells["step"], cells["tokens"], cells["max_vio"] = step, tokens, max_vio
    logged = record.get("rank_peaks", [[record["step"], record.get("rank_peak")]])
    peaks = np.empty((len(logged), layers), RANK_PEAKS)
    peaks["ranks"] = record["expert_parallel"]
    for cells, (step, peak) in zip(peaks, logged, strict=True):
        cells["step"], cells["peak"] = step, np.array(peak, np.float32)
    peaks["unplaced"] = np.nan
    for cells, (_, peak) in zip(peaks, record.get("unplaced_rank_peaks", ()), strict=False):
        cells["unplaced"] = np.array(peak, np.float32)
    for values in (each_step["tokens"], each_step["max_vio"], peaks["peak"], peaks["unplaced"]):
        _numbers(values, np.float32)
    return _Rows(row, each_step, peaks)


def _infer_bias_moves(row: np.ndarray) -> None:
    """Older logs only count the updates. We assume that they came first in a frozen interval."""
    left_out: np.ndarray = row["steps"] - np.nan_to_num(row["updates"] + row["skipped"]).astype(
        np.int64
    )
    is_still = (left_out > 0) & (row["tokens"] > 0) & (row["observed"] != 1)
    is_still &= (row["bias_change"] == 0) | (row["updates"] == 0)
    row["last_still"] = np.where(is_still, row["step"], 0)
    row["last_moved"] = np.where(row["updates"] > 0, row["step"] - left_out * is_still, 0)


def _slots(table: Any, experts: int, ranks: Any) -> np.ndarray:
    slots = np.array(table, np.int32).reshape(int(ranks), -1)
    if not np.array_equal(np.unique(slots), np.arange(experts)):
        raise ValueError("not a slot for each expert")
    return slots


def _pairs(logged: Any) -> list[tuple[int, int]]:
    return [(int(expert), int(step)) for expert, step in logged]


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
    series, each_step, peaks = (np.empty(0, dtype) for dtype in (SERIES, EACH_STEP, RANK_PEAKS))
    snapshots: list[Snapshot] = []
    spikes: list[LoggedSpike] = []
    idle, num_groups = Idle(), 1
    for track in sorted(tracks, key=lambda track: track.attempt):
        first = min(each["step"].min() for each in track.series)
        series = _continued(series, first, track.series)
        each_step = _continued(each_step, first, track.each_step)
        peaks = _continued(peaks, first, track.rank_peaks)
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
        idle, num_groups = track.idle, track.num_groups
    spikes.sort(key=lambda spike: -spike.max_vio)
    peaks = peaks[~np.isnan(peaks["peak"])]
    return LoggedLayer(name, series, each_step, peaks, snapshots, spikes, idle, num_groups)


def _continued(earlier: np.ndarray, first: int, parts: list[np.ndarray]) -> np.ndarray:
    """The earlier rows before step `first`, and then the parts' rows, with one for each step."""
    parts = [each for each in (earlier[earlier["step"] < first], *parts) if each.size] or parts
    rows = np.concatenate(parts) if parts[1:] else parts[0]  # A copy would double the memory.
    if (np.diff(rows["step"]) > 0).all():
        return rows
    return rows[np.unique(rows["step"], return_index=True)[1]]
