"""The clock of the pipeline model: when operations end, given what each one waits for."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Deadlock(ValueError):
    """Some operations wait for one another in a circle."""


class _Level(NamedTuple):
    """Meetings that do not wait for one another, and so are replayed at once."""

    awaited: np.ndarray  # what the meetings wait for, end to end
    offsets: np.ndarray  # where each meeting starts in `awaited`
    operations: np.ndarray
    meeting: np.ndarray  # of each operation, counted within the level


class StepGraph:
    """Operations 0..N-1, in meetings: a send with its receive, a collective, or a pass alone.

    A meeting starts when all that its members wait for has ended. Each member then takes its
    own duration.
    """

    def __init__(self, waits_for: Sequence[Sequence[int]], meetings: Sequence[Sequence[int]]):
        self.size = len(waits_for)
        awaited = [[other for op in members for other in waits_for[op]] for members in meetings]
        order = _in_dependency_order(meetings, awaited, self.size)
        self.meetings = [meetings[index] for index in order]
        self._awaited = [awaited[index] for index in order]

    def ends(self, durations: Sequence[float]) -> list[float]:
        """When each operation ends. For one scenario this is quicker than `step_times`."""
        ends = [0.0] * self.size
        for members, awaited in zip(self.meetings, self._awaited, strict=True):
            start = max([ends[other] for other in awaited], default=0.0)
            for op in members:
                ends[op] = start + durations[op]
        return ends

    def step_times(self, durations: np.ndarray) -> np.ndarray:
        """durations [operations, scenarios] -> the length of the step [scenarios]."""
        ends = np.zeros((self.size + 1, durations.shape[1]))  # the last row is the step's start
        for level in self._levels:
            starts = np.maximum.reduceat(ends[level.awaited], level.offsets)
            ends[level.operations] = starts[level.meeting] + durations[level.operations]
        return ends.max(axis=0)

    @cached_property
    def _levels(self) -> list[_Level]:
        depths = self.ends([1.0] * self.size)
        by_depth: dict[float, list[int]] = {}
        for index, members in enumerate(self.meetings):
            by_depth.setdefault(depths[members[0]], []).append(index)
        return [self._level(by_depth[depth]) for depth in sorted(by_depth)]

    def _level(self, indices: list[int]) -> _Level:
        awaited = [self._awaited[index] or [self.size] for index in indices]
        members = [self.meetings[index] for index in indices]
        return _Level(
            awaited=np.array([op for ops in awaited for op in ops]),
            offsets=np.cumsum([0, *map(len, awaited[:-1])]),
            operations=np.array([op for ops in members for op in ops]),
            meeting=np.repeat(np.arange(len(members)), [len(ops) for ops in members]),
        )


def _in_dependency_order(
    meetings: Sequence[Sequence[int]], awaited: list[list[int]], size: int
) -> list[int]:
    waiters: list[list[int]] = [[] for _ in range(size)]
    for index, others in enumerate(awaited):
        for other in others:
            waiters[other].append(index)
    missing = [len(others) for others in awaited]
    order = [index for index, count in enumerate(missing) if count == 0]
    for index in order:  # grows as meetings become ready
        for op in meetings[index]:
            for waiter in waiters[op]:
                missing[waiter] -= 1
                if missing[waiter] == 0:
                    order.append(waiter)
    if len(order) < len(meetings):
        raise Deadlock("the operations wait for one another in a circle")
    return order
