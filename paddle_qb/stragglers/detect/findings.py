"""What the detectors conclude: a `Case` in rows and columns, a `Finding` in steps and ranks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from statistics import median_high
from typing import Any

import numpy as np

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect.episodes import LONGEST_TRANSIENT, Episode
from paddle_qb.stragglers.detect.timings import Timings

JSON_FORMAT = 1


class Cause(str, Enum):
    """A finding's likely cause. Members equal their strings, which are what JSON holds."""

    THROTTLING = "throttling"
    SLOW_COMPUTE = "slow compute"
    DATA_LOADING = "host contention or data loading"
    GARBAGE_COLLECTION = "garbage collection"
    LINK_JITTER = "link jitter"
    SLOW_LINK = "slow link or NIC"
    ASYMMETRIC_TOPOLOGY = "asymmetric topology"
    CORRUPTION = "corruption"
    HEAVY_STAGE = "heavy stage"
    UNEVEN_TOKENS = "uneven tokens"
    UNEVEN_EXPERTS = "uneven experts"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem that slows the job down or corrupts it."""

    cause: Cause
    ranks: tuple[int, ...]
    """Empty if the timings are those of the job as a whole."""
    bad_worker: bool
    """Whether the ranks themselves are at fault, rather than the work that they were given."""
    first_step: int
    recovered_step: int | None = None
    """The first step that was normal again; None while the finding lasts."""
    size: float | None
    """How many times longer the work takes than it should; None where that has no meaning."""
    evidence: str
    host: str | None = None
    """Set when several slow ranks share this host."""
    stage: int | None = None
    """Set when the finding is about a whole stage."""
    breaks: tuple[tuple[int, int], ...] = ()
    """For each gap between episodes: the first normal step, and the next slow one."""
    share: float | None = None
    """The part of a traced job's lost time that this finding alone would cause."""
    launch: int | None = None
    """The launch, counted from 1. It is set only if restarts repeated some steps."""
    ended_with_launch: bool = False
    """Whether it lasted until its launch ended. `recovered_step` is then the step after that."""

    @property
    def episodes(self) -> tuple[tuple[int, int | None], ...]:
        """Each episode's `first_step` and `recovered_step`."""
        ends, starts = [end for end, _ in self.breaks], [start for _, start in self.breaks]
        return tuple(zip([self.first_step, *starts], [*ends, self.recovered_step], strict=True))

    @property
    def subject(self) -> str:
        if self.host is not None:
            return f"host {self.host} ({name_ranks(self.ranks)})"
        if self.stage is not None:
            return f"stage {self.stage} ({name_ranks(self.ranks)})"
        return name_ranks(self.ranks) if self.ranks else "the job"

    @property
    def headline(self) -> str:
        size = "" if self.size is None else f"{self.size:.2f}x slower "
        end = "" if self.recovered_step is None else f", recovered at step {self.recovered_step}"
        if self.ended_with_launch:
            end = ", until the launch ended"
        of = "" if self.launch is None else f" of launch {self.launch}"
        cause = "cause unknown" if self.cause is Cause.UNKNOWN else f"likely cause: {self.cause}"
        times = f"in {len(self.episodes)} episodes " if self.breaks else ""
        return f"{self.subject}: {size}{times}from step {self.first_step}{of}{end}; {cause}"

    def __str__(self) -> str:
        return f"{self.headline}. {self.evidence}"

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "breaks"}
        lists = {"ranks": list(self.ranks), "episodes": [list(one) for one in self.episodes]}
        rounded = {"size": _rounded(self.size), "share": _rounded(self.share)}
        return {**fields, "cause": self.cause.value, **lists, **rounded}


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """All that is known of a job's stragglers. An empty diagnosis means "no verdict"."""

    findings: tuple[Finding, ...] = ()
    change_points: tuple[int, ...] = ()
    """The steps at which a slowdown began, changed or ended, in order."""
    slowdown: float | None = None
    """The job's time over its time without the findings; None if unknown."""
    speed: Mapping[int, float | None] = field(default_factory=dict)
    """By rank, at the last step: 1 when it keeps up with its peers on the same work, 0.5 when it
    takes twice as long, None if unknown."""
    notes: tuple[str, ...] = ()
    """What could not be judged, and why."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """More keys for the JSON, such as a trace's shares of the slowdown."""
    timings: Timings | None = field(default=None, repr=False, compare=False)
    """The timings. If restarts repeated a step, this holds its last run."""

    @property
    def slow_ranks(self) -> list[int]:
        """The bad workers, including those that have recovered."""
        return sorted({rank for one in self.findings if one.bad_worker for rank in one.ranks})

    @property
    def verdict(self) -> str:
        """The outcome in a sentence or two."""
        whole_steps = self.timings is not None and self.timings.includes_waiting
        if self.slowdown is None and not self.findings:
            return "No verdict: there is too little to compare."
        if not self.findings:
            return "The job never slowed down." if whole_steps else "No stragglers."
        who = "These times cannot tell who is at fault." if whole_steps else "No worker is bad."
        who = f"At fault: {name_ranks(self.slow_ranks)}." if self.slow_ranks else who
        if self.slowdown is None or self.slowdown < 1.005:
            return who
        return f"{who} The job takes {self.slowdown:.2f}x as long as it could."

    def to_json(self) -> dict[str, Any]:
        return {
            "format": JSON_FORMAT,
            "slow_ranks": self.slow_ranks,
            "change_points": list(self.change_points),
            "slowdown": _rounded(self.slowdown),
            "findings": [finding.to_json() for finding in self.findings],
            "notes": list(self.notes),
            **self.details,
        }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(float(value), 4)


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

    @cached_property
    def columns(self) -> list[int]:
        return sorted({episode.column for episode in self.episodes})

    @property
    def start(self) -> int:
        return median_high([episode.start for episode in self.episodes])

    @property
    def stop(self) -> int:
        return median_high([episode.stop for episode in self.episodes])

    @property
    def level(self) -> float:
        return float(np.median([episode.level for episode in self.episodes]))

    def coincides_with(self, other: "Case") -> bool:
        """Whether both began and ended at about the same steps."""
        near = max(LONGEST_TRANSIENT, (self.stop - self.start) // 10)
        return abs(self.start - other.start) <= near and abs(self.stop - other.stop) <= near


def findings_of(cases: Sequence[Case], timings: Timings) -> tuple[Finding, ...]:
    """Merge the cases with the same cause and ranks into one finding with several episodes."""
    kinds: dict[Hashable, list[Case]] = {}
    for case in cases:
        kinds.setdefault((case.cause, case.bad_worker, case.stage, *case.columns), []).append(case)
    return tuple(_finding(alike, timings) for alike in kinds.values())


def _finding(cases: list[Case], timings: Timings) -> Finding:
    slow = np.zeros(len(timings.steps), bool)
    for case in cases:
        slow[case.start : case.stop] = True
    edges = timings.steps[np.diff(slow, prepend=False)].tolist()
    lengths = [case.stop - case.start for case in cases]
    longest = cases[int(np.argmax(lengths))]
    return Finding(
        cause=longest.cause,
        ranks=() if timings.includes_waiting else tuple(timings.ranks[longest.columns].tolist()),
        bad_worker=longest.bad_worker,
        first_step=edges[0],
        recovered_step=None if slow[-1] else edges[-1],
        size=float(np.average([np.exp(case.level) for case in cases], weights=lengths)),
        evidence=f"In the longest: {longest.evidence}" if edges[2:] else longest.evidence,
        host=longest.host,
        stage=longest.stage,
        breaks=tuple(zip(edges[1::2], edges[2::2], strict=False)),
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


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
