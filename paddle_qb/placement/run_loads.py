"""The loads that a run recorded, for a fit: its micro-batches, or else its whole steps.

A resume may come from a renumbered checkpoint, and the log cannot tell. So only the last attempt's
loads are taken, unless the caller knows better.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_qb.telemetry.load_sample import Segment, Source, read_segments
from paddle_qb.telemetry.run_log import Record, damaged_lines, read_records, run_folder

_MOST_WHOLE_STEPS = 256


class LayerLoads(NamedTuple):
    name: str
    num_groups: int
    loads: np.ndarray  # [samples, E], oldest first, each with tokens


@dataclass
class RunLoads:
    layers: list[LayerLoads]
    expert_parallel: int
    missing_stages: list[int]
    notes: list[str]
    rank_peak_note: str | None = None  # why the run measured no busiest rank
    whole_steps: bool = False


def read_loads(
    folder: str | Path, *, across_resumes: bool = False, quick: bool = False
) -> RunLoads:
    """`quick` saves a pass over the log, which only counts its damaged lines."""
    found = list(read_segments(run_folder(folder)))
    run = _joined([segment for segment in found if segment], across_resumes)
    if not run.layers:
        steps = _WholeSteps()
        for record in read_records(folder, ("balance", "loads")):
            steps.add(record)
        run = _joined(steps.segments(), across_resumes)
        run.whole_steps = True
        run.notes += steps.notes()
        for path in [] if quick else sorted(run_folder(folder).glob("balance-*.jsonl")):
            if lines := damaged_lines(path):
                run.notes.append(f"Damaged lines of {path.name} were left out: {len(lines)}.")
    if damaged := found.count(None):
        run.notes.append(f"Damaged files of micro-batches were left out: {damaged}.")
    return run


def _joined(segments: list[Segment], across_resumes: bool) -> RunLoads:
    """Each stage's segments end to end. They come oldest first."""
    if not segments:
        return RunLoads([], 1, [], [])
    newest = max((segment.source for segment in segments), key=lambda source: source.attempt)
    by_stage: dict[int, list[Segment]] = defaultdict(list)
    for segment in segments:
        if segment.source.stages == newest.stages:
            by_stage[segment.source.stage].append(segment)
    # A stage whose last attempt began elsewhere has not logged since the resume.
    by_stage = {
        stage: own
        for stage, own in sorted(by_stage.items())
        if own[-1].source.first_step == newest.first_step
    }
    # If two stages share a name, each counts its own layers, and no name tells its place alone.
    names = [name for own in by_stage.values() for name in own[-1].source.layers]
    are_local = len(set(names)) < len(names)
    layers = [
        layer._replace(name=f"stage {stage}: {layer.name}") if are_local else layer
        for stage, own in by_stage.items()
        for layer in _layers_of(own, across_resumes)
    ]
    notes = []
    if not across_resumes and any(each.source.first_step < newest.first_step for each in segments):
        notes.append(
            f"Only the loads since the resume at step {newest.first_step} were used, as the "
            "checkpoint may have been renumbered. If it was not, `paddle-qb place` takes the "
            "earlier ones with --across-resumes."
        )
    missing = [stage for stage in range(min(newest.stages, 4096)) if stage not in by_stage]
    has_loads = any(len(layer.loads) for layer in layers)
    why = next(filter(None, (own[-1].source.rank_peak_note for own in by_stage.values())), None)
    return RunLoads(layers if has_loads else [], newest.expert_parallel, missing, notes, why)


def _layers_of(segments: list[Segment], across_resumes: bool) -> list[LayerLoads]:
    last = segments[-1].source
    parts: dict[str, list[np.ndarray]] = {name: [] for name in last.layers}
    attempt, repeated_from, first_step = last.attempt, np.inf, last.first_step
    for source, steps, loads in reversed(segments):
        if source.attempt != attempt:
            if not across_resumes:
                break
            attempt, repeated_from = source.attempt, first_step
            first_step = min(first_step, source.first_step)
        for name, step, load in zip(source.layers, steps, loads, strict=True):
            load = load[step < repeated_from]
            later = parts.get(name)
            if later is not None and len(load) and (not later or later[0][0].size == load[0].size):
                later.append(load)
    return [
        LayerLoads(name, groups, np.concatenate(parts[name][::-1] or [np.zeros((0, 0))]))
        for name, groups in zip(last.layers, last.num_groups, strict=True)
    ]


class _WholeSteps:
    """The last routine `loads` records of each stage, as segments of one step."""

    def __init__(self) -> None:
        self._rank_peak_note: str | None = None
        self._segments: dict[int, deque[Segment]] = defaultdict(
            lambda: deque(maxlen=_MOST_WHOLE_STEPS)
        )
        self._layers: dict[tuple[int, int], list[str]] = {}  # by stage and attempt
        self._groups: dict[tuple[int, str], int] = {}  # by stage and layer
        self._damaged = 0

    def add(self, record: Record) -> None:
        try:
            if record["kind"] == "balance":
                self._layers[record["stage"], record["attempt"]] = list(map(str, record["layers"]))
                self._rank_peak_note = record.get("rank_peak_note")
            elif record["why"] == "interval":
                self._add_loads(record)
        except (KeyError, TypeError, ValueError, OverflowError):
            self._damaged += 1

    def segments(self) -> list[Segment]:
        return [segment for own in self._segments.values() for segment in own]

    def notes(self) -> list[str]:
        notes = [
            "The run has no micro-batches, so these figures are of whole steps. A step waits for "
            "the busiest rank of each micro-batch, which is at least as busy."
        ]
        if not self._groups:
            notes.append(
                "The log does not say whether routing is group-limited. If it is, give "
                "`paddle-qb place` the model's n_group as --num-groups."
            )
        if self._damaged:
            notes.append(f"Damaged records were left out: {self._damaged}.")
        return notes

    def _add_loads(self, record: Record) -> None:
        stage, names = int(record["stage"]), list(map(str, record["layers"]))
        loads = {
            name: np.array([load], np.float32)
            for name, load in zip(names, record["load"], strict=True)
        }
        if not all(x.ndim == 2 and np.isfinite(x).all() and x.min() >= 0 for x in loads.values()):
            raise ValueError("not one load for each expert")
        for name, groups in zip(names, record.get("num_groups", ()), strict=False):
            self._groups[stage, name] = max(int(groups), 1)
        # A layer that had a spike in this step is in another record.
        layers = self._layers.get((stage, record["attempt"]), names)
        source = Source(
            stage=stage,
            stages=int(record["stages"]),
            attempt=record["attempt"],
            first_step=int(record["watched_from"]),
            expert_parallel=int(record["expert_parallel"]),
            layers=layers,
            num_groups=[self._groups.get((stage, name), 1) for name in layers],
            rank_peak_note=self._rank_peak_note,
        )
        rows = [loads.get(name, np.zeros((1, 1))) for name in layers]
        rows = [row[row.any(axis=1)] for row in rows]
        steps = [np.full(len(row), record["step"]) for row in rows]
        self._segments[stage].append(Segment(source, steps, rows))
