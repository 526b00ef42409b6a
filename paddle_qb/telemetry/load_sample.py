"""A bounded sample of recent micro-batches' loads, kept beside the run log for placement.

Early in a run, the steps between log steps fill up the first segment. Later log steps replace these
fillers, since a fit on the run's first steps would soon be out of date.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_qb._writing import write_whole
from paddle_qb.log import warn_once
from paddle_qb.telemetry.run_log import FORMAT, newer_format

FOLDER = "micro-batches"

# A budget for each layer needs no agreement between stages. 92 layers take under 60 MB.
_BYTES_A_LAYER = 640_000
_MOST_MICRO_BATCHES = 1024  # more would not improve a fit, and would be older
_SEGMENTS = 16
_FEWEST_STEPS = 4  # so that one step with much accumulation does not fill the sample
_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.npz")


@dataclass(frozen=True)
class Source:
    """One stage of one attempt at a run."""

    stage: int
    stages: int
    attempt: int
    first_step: int
    expert_parallel: int
    layers: list[str]
    num_groups: list[int]  # 1 where routing is not group-limited
    rank_peak_note: str | None = None


class Segment(NamedTuple):
    source: Source
    steps: list[np.ndarray]  # for each layer, [micro-batches]
    loads: list[np.ndarray]  # for each layer, [micro-batches, E]


class SegmentFile(NamedTuple):
    """Sorting a stage's files puts them in the order in which they were written."""

    stage: int
    attempt: int
    step: int
    path: Path


class _Step(NamedTuple):
    step: int
    loads: list[np.ndarray]  # for each layer, [micro-batches, E]
    is_filler: bool


class SampleWriter:
    """Writes the sample. A disk error gives a warning, and never raises."""

    def __init__(self, run: Path, source: Source) -> None:
        self._run = run
        self._source = source
        self._held: list[_Step] = []  # the newest segment
        self._segment_step = 0  # in that segment's name
        self._budget = _BYTES_A_LAYER * len(source.layers)
        self._has_written = False

    def add(
        self,
        step: int,
        micro_batches: Sequence[np.ndarray | None] | None,
        *,
        is_filler: bool = False,
    ) -> None:
        """Keep one step's `[micro-batches, E]` of each layer; None where nothing was measured."""
        kept = [_thinned(each) for each in micro_batches or [None] * len(self._source.layers)]
        try:
            # Even an empty segment tells readers that the earlier attempt's are out of date.
            if any(map(len, kept)) or (not self._has_written and self._own_files()):
                self._append(_Step(step, kept, is_filler))
            self._has_written = True
        except OSError as error:
            warn_once(
                f"sample in {self._run}",
                f"cannot write micro-batches' loads to {self._run / FOLDER}: "
                f"{error.strerror or error}. Training goes on.",
                this_rank=True,
            )

    def _append(self, step: _Step) -> None:
        has_fillers = any(each.is_filler for each in self._held)
        if not self._held or (not has_fillers and self._is_full(self._held, _SEGMENTS)):
            self._held, self._segment_step = [], step.step
        self._held.append(step)
        self._drop_fillers()
        by_layer = list(zip(*(each.loads for each in self._held), strict=True))
        header = json.dumps({"format": FORMAT, **asdict(self._source)})
        arrays: dict[str, Any] = {
            "header": np.frombuffer(header.encode(), np.uint8),
            "steps": np.array([each.step for each in self._held]),
            "rows": np.array([list(map(len, held)) for held in by_layer], np.int16),
            **{f"loads_{layer}": _joined(held) for layer, held in enumerate(by_layer)},
        }
        name = f"{self._source.stage}-{self._source.attempt}-{self._segment_step}.npz"
        path = self._run / FOLDER / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._make_room(path, sum(array.nbytes for array in arrays.values()))
        with write_whole(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)

    def _drop_fillers(self) -> None:
        """Drop fillers, oldest first, as long as the segment stays full without them."""
        for filler in [each for each in self._held if each.is_filler]:
            others = [each for each in self._held if each is not filler]
            if not self._is_full(others, _FEWEST_STEPS):
                return
            self._held = others

    def _is_full(self, steps: list[_Step], parts_of_budget: int) -> bool:
        by_layer = zip(*(each.loads for each in steps), strict=True)
        rows = max((sum(map(len, held)) for held in by_layer), default=0)
        size = sum(loads.nbytes for each in steps for loads in each.loads)
        return rows * _SEGMENTS >= _MOST_MICRO_BATCHES or size * parts_of_budget >= self._budget

    def _make_room(self, path: Path, size: int) -> None:
        for draft in path.parent.glob(f".{self._source.stage}-*.partial"):  # of killed processes
            draft.unlink(missing_ok=True)
        # The draft and the file that it replaces both take room for a moment.
        files = self._own_files()
        for number, file in enumerate(reversed(files)):
            size += file.path.stat().st_size
            if file.path != path and (size > self._budget or number >= _SEGMENTS):
                file.path.unlink()
        if self._source.stage == 0 and self._source.stages and not self._has_written:
            for file in segment_files(self._run):
                if file.stage >= self._source.stages:  # left by a higher pipeline degree
                    file.path.unlink()

    def _own_files(self) -> list[SegmentFile]:
        return [file for file in segment_files(self._run) if file.stage == self._source.stage]


def segment_files(run: Path) -> list[SegmentFile]:
    matches = ((_NAME.fullmatch(path.name), path) for path in (run / FOLDER).glob("*.npz"))
    return sorted(SegmentFile(int(m[1]), int(m[2]), int(m[3]), path) for m, path in matches if m)


def read_segments(run: Path) -> Iterator[Segment | None]:
    """Each stage's segments, oldest first, with None for a damaged file."""
    for file in segment_files(run):
        try:
            with np.load(file.path) as stored:
                header = json.loads(stored["header"].tobytes())
                version = header.pop("format")
                segment = _segment(Source(**header), stored) if version == FORMAT else None
        except FileNotFoundError:  # A job that is still running has just deleted it.
            continue
        except PermissionError:
            raise
        except Exception:  # A damaged zip or array header can raise many kinds of error.
            version = segment = None
        if type(version) is int and version > FORMAT:
            raise newer_format(file.path, version)
        yield segment


def _segment(source: Source, stored: np.lib.npyio.NpzFile) -> Segment:
    steps = stored["steps"]
    of_rows = [np.repeat(steps, rows) for rows in stored["rows"]]
    loads = [stored[f"loads_{layer}"] for layer in range(len(source.layers))]
    if [each.shape[:-1] for each in loads] != [each.shape for each in of_rows]:
        raise ValueError("not one step for each micro-batch")
    return Segment(source, of_rows, loads)


def _thinned(loads: np.ndarray | None) -> np.ndarray:
    """Evenly spaced micro-batches that have tokens, in the narrowest type that holds them."""
    if loads is None:
        return np.zeros((0, 0), np.uint8)
    loads = loads[loads.any(axis=1)]
    loads = loads.astype(np.min_scalar_type(loads.max(initial=0)))
    room = min(_BYTES_A_LAYER // (loads.shape[1] * loads.itemsize), _MOST_MICRO_BATCHES)
    count = min(len(loads), max(room // _FEWEST_STEPS, 1))
    return loads[np.linspace(0, len(loads) - 1, count).astype(int)]


def _joined(steps: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([loads for loads in steps if len(loads)] or steps[:1])
