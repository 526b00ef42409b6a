"""The loads that a run recorded, for a fit: its micro-batches, or else its whole steps.

A resume may start from a renumbered checkpoint, or use other data. So by default we take only the
last attempt's loads.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from paddle_qb.placement.loads import WHOLE_STEPS, LayerLoads, RunLoads, summed
from paddle_qb.placement.whole_steps import WholeSteps
from paddle_qb.telemetry import model_record
from paddle_qb.telemetry.load_sample import Segment, Source, read_segments
from paddle_qb.telemetry.model_record import ORIGINAL, ModelRecord, RouterRecord, whole_model
from paddle_qb.telemetry.run_log import damaged_lines, read_records, run_folder
from paddle_qb.telemetry.stage_names import names_across_stages


def read_loads(
    folder: str | Path, *, across_resumes: bool = False, quick: bool = False
) -> RunLoads:
    """`quick` skips a pass over the log whose only purpose is to count damaged lines."""
    found, records = list(read_segments(run_folder(folder))), _model_records(folder)
    run = _Attempts([segment for segment in found if segment], records).joined(across_resumes)
    if not run.layers:
        steps = WholeSteps()
        for record in read_records(folder, ("balance", "loads")):
            steps.add(record)
        run = _Attempts(steps.segments(), records).joined(across_resumes)
        run.samples = WHOLE_STEPS
        run.notes += steps.notes()
        for path in [] if quick else sorted(run_folder(folder).glob("balance-*.jsonl")):
            if lines := damaged_lines(path):
                run.notes.append(f"Damaged lines of {path.name} were left out: {len(lines)}.")
    if damaged := found.count(None):
        run.notes.append(f"Damaged files of micro-batches were left out: {damaged}.")
    return run


def _model_records(folder: str | Path) -> dict[int, ModelRecord]:
    """The record of each attempt, since a resume may change the numbering or the layers' names."""
    records = list(read_records(folder, [model_record.KIND]))
    try:
        return {record["attempt"]: ModelRecord.from_dict(record) for record in records}
    except ValueError as error:
        raise ValueError(f"cannot use the run log in {folder}: {error}") from None


class _Attempts:
    """The segments of every attempt and stage. Each stage of a launch is an attempt of its own."""

    def __init__(self, segments: list[Segment], records: dict[int, ModelRecord]) -> None:
        self._segments = sorted(segments, key=lambda segment: segment.source.attempt)
        self._records = records
        self._renumbered_at: int | None = None

    def joined(self, across_resumes: bool) -> RunLoads:
        if not self._segments:
            return RunLoads([])
        newest = self._segments[-1].source
        sources = (segment.source for segment in self._segments)
        lasts = {each.stage: each for each in sources if each.stages == newest.stages}
        # If a stage's last attempt began at another step, it has not logged since the resume.
        stages = [last for _, last in sorted(lasts.items()) if last.first_step == newest.first_step]
        layers = [(last, each) for last in stages for each in self._layers(last, across_resumes)]
        records = [self._records[last.attempt] for last in stages if last.attempt in self._records]
        is_recorded = all(self._router(last, layer.name) for last, layer in layers)
        named = self._as_stored(layers) if is_recorded else _as_logged(layers)
        return RunLoads(
            named if any(len(layer.loads) for layer in named) else [],
            newest.expert_parallel,
            sorted(set(range(min(newest.stages, 4096))) - {last.stage for last in stages}),
            self._notes(newest, across_resumes),
            next(filter(None, (last.rank_peak_note for last in stages)), None),
            model=whole_model(records),
            samples_a_step=self._samples_a_step(),
        )

    def _samples_a_step(self) -> float:
        newest = (steps for steps in self._segments[-1].steps if len(steps))
        return max((len(steps) / len(np.unique(steps)) for steps in newest), default=1.0)

    def _notes(self, newest: Source, across_resumes: bool) -> list[str]:
        if self._renumbered_at is not None:
            return [
                f"The loads from before step {self._renumbered_at} were left out, as the model's "
                "experts had other numbers then."
            ]
        if across_resumes or all(s.source.first_step >= newest.first_step for s in self._segments):
            return []
        return [
            f"Only the loads since the resume at step {newest.first_step} were used, as the "
            "checkpoint may have been renumbered. If it was not, `paddle-qb place` takes the "
            "earlier ones with --across-resumes."
        ]

    def _layers(self, last: Source, across_resumes: bool) -> Iterator[LayerLoads]:
        for name, groups in zip(last.layers, last.num_groups, strict=True):
            parts: list[np.ndarray] = []
            attempt, repeated_from, first_step = last.attempt, np.inf, last.first_step
            for source, steps, loads in self._history(last, name):
                if source.attempt != attempt:
                    if not across_resumes:
                        break
                    if self._numbering(source) != self._numbering(last):
                        self._renumbered_at = first_step
                        break
                    attempt, repeated_from = source.attempt, first_step
                    first_step = min(first_step, source.first_step)
                loads = loads[steps < repeated_from]
                if len(loads) and (not parts or parts[0].shape[1] == loads.shape[1]):
                    parts.append(loads)
            yield LayerLoads(name, groups, np.concatenate(parts[::-1] or [np.zeros((0, 0))]))

    def _history(self, last: Source, name: str) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """The steps and loads of one layer in each segment that has it, newest first."""
        router = self._router(last, name)
        for source, steps, loads in reversed(self._segments):
            # A job without fleet gives no number of stages, and has one.
            has_same_stages = max(source.stages, 1) == max(last.stages, 1)
            if source.attempt > last.attempt or (has_same_stages and source.stage != last.stage):
                continue
            index = None
            if has_same_stages and name in source.layers:
                index = source.layers.index(name)
            elif router:
                routers = enumerate(self._router(source, each) for each in source.layers)
                index = next((n for n, r in routers if r and r.stored_as == router.stored_as), None)
            if index is not None:
                yield source, steps[index], loads[index]

    def _router(self, source: Source, name: str) -> RouterRecord | None:
        record = self._records.get(source.attempt)
        return record.routers.get(name) if record else None

    def _numbering(self, source: Source) -> str:
        """The attempt's numbering. An unknown one counts as original, on the caller's word."""
        record = self._records.get(source.attempt)
        return (record and record.numbering) or ORIGINAL

    def _as_stored(self, layers: list[tuple[Source, LayerLoads]]) -> list[LayerLoads]:
        """The layers under their checkpoint names. A router that two stages share becomes one."""
        found: dict[str, list[LayerLoads]] = defaultdict(list)
        for last, layer in layers:
            router = self._router(last, layer.name)
            assert router is not None
            groups = max(router.num_groups, layer.num_groups)
            found[router.stored_as].append(
                LayerLoads(router.stored_as, groups, layer.loads, router.tie)
            )
        return [
            same[0]._replace(loads=summed([each.loads for each in same])) for same in found.values()
        ]


def _as_logged(layers: list[tuple[Source, LayerLoads]]) -> list[LayerLoads]:
    names = names_across_stages({last.stage: last.layers for last, _ in layers})
    return [layer._replace(name=names[last.stage, layer.name]) for last, layer in layers]
