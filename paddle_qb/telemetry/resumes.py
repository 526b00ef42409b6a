"""Which records of a run log are still valid, once later attempts have repeated some steps."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Head(NamedTuple):
    """Where a record belongs."""

    line: int
    attempt: int
    kind: str
    step: int
    stages: int | None  # the pipeline degree, if the record gives it


def standing(streams: Sequence[Sequence[Head]]) -> list[list[Head]]:
    """For each stream, the records that no later attempt has replaced."""
    layouts = _Layouts(head for heads in streams for head in heads)
    kept = []
    for heads in streams:
        ends, lowest = {}, math.inf
        for attempt, first_step in reversed(_first_steps(heads).items()):
            ends[attempt] = min(lowest, layouts.end_of(attempt))
            lowest = min(lowest, first_step)
        kept.append([head for head in heads if head.step < ends[head.attempt]])
    return kept


def _first_steps(heads: Iterable[Head]) -> dict[int, int]:
    first_steps: dict[int, int] = {}
    for head in heads:
        first_steps[head.attempt] = min(head.step, first_steps.get(head.attempt, head.step))
    return first_steps


class _Layouts:
    """A resume with another pipeline degree also replaces the streams that it no longer writes."""

    def __init__(self, heads: Iterable[Head]) -> None:
        staged = [head for head in heads if head.stages is not None]
        stages = {head.attempt: head.stages for head in staged}
        first_steps = _first_steps(staged)
        self._attempts = sorted(stages)
        ends, lowest, next_stages = [math.inf], math.inf, None
        for attempt in reversed(self._attempts):
            ends.append(ends[-1] if stages[attempt] == next_stages else lowest)
            lowest, next_stages = min(lowest, first_steps[attempt]), stages[attempt]
        self._ends = ends[::-1]

    def end_of(self, attempt: int) -> float:
        """The step from which a launch with another PP degree replaced this attempt.

        Streams that give no degree, such as the metrics, are opened before the same launch's
        balance stream. So their degree is that of the next attempt that gives one.
        """
        return self._ends[bisect.bisect_left(self._attempts, attempt)]
