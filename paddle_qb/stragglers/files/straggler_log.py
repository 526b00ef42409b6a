"""The straggler stream of a run log: the layout, each step's timings, and corruption."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb.stragglers.detect.findings import Cause, Finding
from paddle_qb.stragglers.detect.launches import of_launch
from paddle_qb.stragglers.detect.timings import (
    MOST_CELLS,
    SIGNALS,
    RankLayout,
    Timings,
    concatenate,
)
from paddle_qb.telemetry.claims import Claim
from paddle_qb.telemetry.earlier_jobs import set_aside
from paddle_qb.telemetry.run_log import Record, RunLogWriter, damaged_lines, read_all_attempts

_LAYOUT, _TIMINGS, _CORRUPTION = "straggler_layout", "straggler_timings", "straggler_corruption"
_STREAM = "stragglers"
_FIRST_STEP = 2  # the first step that a new job times, since step 1 may only start the clock


class StragglerLog:
    """The log's writer. One rank writes the timings of all ranks."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._writer = RunLogWriter(folder, _STREAM)
        self._claim = Claim(self._writer.path.parent, _STREAM, self.close)
        self._is_open = self._has_layout = False

    def open(self, first_timed_step: int) -> None:
        """Open the log, or only check it if it is open. Raises if another job is writing it."""
        self._claim.hold()
        if not self._is_open:
            folder = self._writer.path.parent
            if first_timed_step <= _FIRST_STEP:
                set_aside(folder, [self._writer.path])
            self._writer = RunLogWriter(folder, _STREAM)  # Each training is a new attempt.
            self._is_open, self._has_layout = True, False

    def write(self, timings: Timings, corruption: Iterable[Finding] = ()) -> None:
        self.open(timings.steps[0])
        if not self._has_layout:
            layout = timings.layout
            place = {"stage": layout.stage, "hosts": layout.hosts, "groups": layout.groups}
            self._writer.append(_LAYOUT, timings.steps[0], ranks=layout.ranks, **place)
            self._has_layout = True
        signals, waits = timings.signals, timings.waits
        for row, step in enumerate(timings.steps.tolist()):
            self._writer.append(_TIMINGS, step, waits=_row(waits, row), **_row(signals, row))
        for finding in corruption:
            fields = {name: getattr(finding, name) for name in ("ranks", "bad_worker", "evidence")}
            self._writer.append(_CORRUPTION, finding.first_step, **fields)

    def close(self) -> None:
        self._writer.close()
        self._claim.release()
        self._is_open = False


def read_straggler_log(folder: Path) -> tuple[list[Timings], list[Finding]] | None:
    """The timings and corruption since the layout last changed; None if there are no records.

    A new launch begins wherever the steps go back.
    """
    place, layout, notes = None, None, []
    launches: list[list[Timings]] = []
    cells = 0
    corruption: list[Finding] = []
    log = folder.expanduser() / f"{_STREAM}.jsonl"
    for record in read_all_attempts(log) if log.is_file() else ():
        try:
            if record["kind"] == _CORRUPTION:
                corruption.append(replace(_corruption(record), launch=max(len(launches), 1)))
            elif record["kind"] == _TIMINGS:
                if layout is None:
                    raise ValueError(f"no {_LAYOUT} comes before it")
                if (cells := cells + len(layout.ranks)) > MOST_CELLS:
                    raise ValueError(f"the log passes the limit of {MOST_CELLS:,} timings")
                if not launches or record["step"] <= launches[-1][-1].steps[0]:
                    launches.append([])
                launches[-1].append(_step(record, layout))
            elif record["kind"] == _LAYOUT and place != (
                place := [record[name] for name in ("ranks", "stage", "hosts", "groups")]
            ):
                if launches:  # The same rank number may now be another machine.
                    notes = [
                        f"The layout changed at step {record['step']}; this is what came after."
                    ]
                layout, launches, corruption, cells = _layout(record), [], [], 0
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            where = f"{log}, step {record['step']}"
            raise ValueError(f"{where}: cannot read its {record['kind']}: {cause}") from None
    if layout is None:
        return None
    if lines := damaged_lines(log):
        notes.append(
            f"Damaged lines of {log.name} are left out: {len(lines)}, from line {lines[0]}."
        )
    nothing = Timings(np.zeros(0, np.int64), layout, np.zeros((0, len(layout.ranks))))
    timings = [replace(concatenate(each), notes=tuple(notes)) for each in launches or [[nothing]]]
    return timings, [_dated(finding, timings) for finding in corruption]


def _dated(corruption: Finding, launches: list[Timings]) -> Finding:
    """Set the finding's launch. It is over only if a later launch resumed from before it."""
    number = corruption.launch or 1
    if any(later.steps[0] <= corruption.first_step for later in launches[number:]):
        return of_launch(corruption, number, launches)
    return replace(corruption, launch=number if launches[1:] else None)


def _layout(record: Record) -> RankLayout:
    count = len(record["ranks"])
    ranks, stage = (_numbers(record[name], count, np.int64) for name in ("ranks", "stage"))
    groups = {axis: _numbers(each, count, np.int64) for axis, each in record["groups"].items()}
    hosts = tuple(None if host is None else str(host) for host in record["hosts"])
    if len(hosts) != count:
        raise ValueError(f"{len(hosts)} hosts for {count} ranks")
    return RankLayout(ranks, stage, hosts, groups)


def _step(record: Record, layout: RankLayout) -> Timings:
    def tables(rows: Mapping[str, Any]) -> dict[str, Any]:
        count = len(layout.ranks)
        return {name: _numbers(row, count, np.float32)[None] for name, row in rows.items()}

    present = {name: record[name] for name in SIGNALS if name in record or name == "seconds"}
    step = np.array([record["step"]], np.int64)
    return Timings(step, layout, waits=tables(record["waits"]), **tables(present))


def _corruption(record: Record) -> Finding:
    return Finding(
        cause=Cause.CORRUPTION,
        ranks=tuple(int(rank) for rank in record["ranks"]),
        bad_worker=bool(record["bad_worker"]),
        first_step=record["step"],
        size=None,
        evidence=str(record["evidence"]),
    )


def _numbers(values: Any, count: int, dtype: type) -> np.ndarray:
    numbers: np.ndarray = np.array(values, dtype)
    if numbers.shape != (count,):
        raise ValueError(f"{numbers.size} values for {count} ranks")
    return numbers


def _row(tables: Mapping[str, np.ndarray], row: int) -> dict[str, np.ndarray]:
    return {name: table[row].astype(np.float64).round(6) for name, table in tables.items()}
