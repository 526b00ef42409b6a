"""The straggler stream of a run log: the layout, each step's timings, and corruption."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.stragglers.detect.findings import Cause, Finding
from paddle_qb.stragglers.detect.timings import (
    MOST_CELLS,
    SIGNALS,
    RankLayout,
    Timings,
    concatenate,
)
from paddle_qb.telemetry.run_log import Record, RunLogWriter, read_records

_LAYOUT, _TIMINGS, _CORRUPTION = "straggler_layout", "straggler_timings", "straggler_corruption"


class StragglerLog:
    """One rank writes for all."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._writer = RunLogWriter(folder, "stragglers")
        self._has_layout = False

    def write(self, timings: Timings, corruption: Iterable[Finding] = ()) -> None:
        if not self._has_layout:
            layout = timings.layout
            place = {"stage": layout.stage, "hosts": layout.hosts, "groups": layout.groups}
            self._writer.append(_LAYOUT, timings.steps[0], ranks=layout.ranks, **place)
            self._has_layout = True
        signals, waits = _rounded(timings.signals), _rounded(timings.waits)
        for row, step in enumerate(timings.steps.tolist()):
            self._writer.append(_TIMINGS, step, waits=_row(waits, row), **_row(signals, row))
        for finding in corruption:
            fields = {name: getattr(finding, name) for name in ("ranks", "bad_worker", "evidence")}
            self._writer.append(_CORRUPTION, finding.first_step, **fields)

    def close(self) -> None:
        self._writer.close()


class Run(NamedTuple):
    timings: Timings
    corruption: list[Finding]
    notes: tuple[str, ...]


def read_run(folder: Path) -> Run | None:
    """The steps since the layout last changed; None if the folder holds no straggler records."""
    reader = _Reader()
    for record in read_records(folder, (_LAYOUT, _TIMINGS, _CORRUPTION)):
        try:
            reader.add(record)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            where = f"{folder / record['stream']}.jsonl, step {record['step']}"
            raise ValueError(f"{where}: cannot read its {record['kind']}: {cause}") from None
    return reader.run()


class _Reader:
    def __init__(self) -> None:
        self._place: list[Any] = []
        self._layout: RankLayout | None = None
        self._steps: dict[int, Timings] = {}
        self._corruption: list[Finding] = []
        self._notes: tuple[str, ...] = ()

    def add(self, record: Record) -> None:
        if record["kind"] == _LAYOUT:
            self._add_layout(record)
        elif record["kind"] == _CORRUPTION:
            self._corruption.append(_corruption(record))
        elif self._layout is None:
            raise ValueError(f"no {_LAYOUT} comes before it")
        elif len(self._steps) * len(self._layout.ranks) > MOST_CELLS:
            raise ValueError(f"the log passes the limit of {MOST_CELLS:,} timings")
        else:
            self._steps[record["step"]] = _step(record, self._layout)

    def run(self) -> Run | None:
        if self._layout is None:
            return None
        nothing = Timings(np.zeros(0, np.int64), self._layout, np.zeros((0, len(self._place[0]))))
        parts = [self._steps[step] for step in sorted(self._steps)]
        return Run(concatenate(parts or [nothing]), self._corruption, self._notes)

    def _add_layout(self, record: Record) -> None:
        place = [record[name] for name in ("ranks", "stage", "hosts", "groups")]
        if place == self._place:
            return
        if self._steps:  # The same rank number may now be another machine.
            self._notes = (
                f"The layout changed at step {record['step']}; this is what came after.",
            )
        self._place, self._steps, self._corruption = place, {}, []
        count = len(record["ranks"])
        ranks, stage = (_numbers(record[name], count, np.int64) for name in ("ranks", "stage"))
        groups = {axis: _numbers(each, count, np.int64) for axis, each in record["groups"].items()}
        hosts = tuple(None if host is None else str(host) for host in record["hosts"])
        if len(hosts) != count:
            raise ValueError(f"{len(hosts)} hosts for {count} ranks")
        self._layout = RankLayout(ranks, stage, hosts, groups)


def _step(record: Record, layout: RankLayout) -> Timings:
    def tables(rows: Mapping[str, Any]) -> dict[str, np.ndarray]:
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


def _rounded(tables: Mapping[str, np.ndarray]) -> dict[str, list[list[float]]]:
    return {name: table.astype(np.float64).round(6).tolist() for name, table in tables.items()}


def _row(tables: dict[str, list[list[float]]], row: int) -> dict[str, list[float]]:
    return {name: table[row] for name, table in tables.items()}
