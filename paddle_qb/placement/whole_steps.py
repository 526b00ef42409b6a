"""The loads of whole steps, for a run log that has no sample of micro-batches."""

from collections import defaultdict, deque

import numpy as np

from paddle_qb.telemetry.load_sample import Segment, Source
from paddle_qb.telemetry.run_log import Record

_MOST_WHOLE_STEPS = 256


class WholeSteps:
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
