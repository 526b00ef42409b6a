"""What a detector hands to the analysis: a finding, with its place in the table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from paddle_qb.stragglers.detect.episodes import HICCUP, Episode
from paddle_qb.stragglers.detect.findings import Cause, Finding
from paddle_qb.stragglers.detect.timings import Timings


@dataclass(frozen=True, kw_only=True)
class Case:
    episodes: tuple[Episode, ...]
    """One for each rank concerned."""
    cause: Cause
    evidence: str
    bad_worker: bool = False
    in_own_work: bool = True
    """False if the time is lost outside `Timings.seconds`, as it is on a link."""
    host: str | None = None
    stage: int | None = None

    @property
    def columns(self) -> list[int]:
        return sorted({episode.column for episode in self.episodes})

    @property
    def start(self) -> int:
        return _middle([episode.start for episode in self.episodes])

    @property
    def stop(self) -> int:
        return _middle([episode.stop for episode in self.episodes])

    @property
    def level(self) -> float:
        return float(np.median([episode.level for episode in self.episodes]))

    def coincides_with(self, other: "Case") -> bool:
        """Whether both began and ended at about the same steps."""
        near = max(HICCUP, (self.stop - self.start) // 10)
        return abs(self.start - other.start) <= near and abs(self.stop - other.stop) <= near

    def finding(self, timings: Timings) -> Finding:
        return Finding(
            cause=self.cause,
            ranks=tuple(timings.ranks[self.columns].tolist()),
            bad_worker=self.bad_worker,
            first_step=int(timings.steps[self.start]),
            recovered_step=int(timings.steps[self.stop])
            if self.stop < len(timings.steps)
            else None,
            size=float(np.exp(self.level)),
            evidence=self.evidence,
            host=self.host,
            stage=self.stage,
        )


def on_columns(episode: Episode, columns: np.ndarray | Sequence[int]) -> tuple[Episode, ...]:
    """The same episode on each of these columns."""
    return tuple(replace(episode, column=int(column)) for column in columns)


def gather_coinciding(cases: Sequence[Case]) -> list[list[Case]]:
    """Cases of one cause that began and ended together."""
    together: list[list[Case]] = []
    for case in cases:
        for others in together:
            if others[0].cause is case.cause and others[0].coincides_with(case):
                others.append(case)
                break
        else:
            together.append([case])
    return together


def _middle(rows: list[int]) -> int:
    return sorted(rows)[len(rows) // 2]
