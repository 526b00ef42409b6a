"""Who waits for whom, over collectives' groups and pipeline links."""

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.timings import PIPELINE, Timings

_LEAST_WAIT = 0.03
"""Of a step."""


class WaitGraph:
    """Over some rows, each column points at the one that it waits for longest."""

    def __init__(self, timings: Timings, rows: np.ndarray) -> None:
        layout = timings.layout
        self._waits_for = np.arange(len(layout.ranks))
        self._longest = np.full(len(layout.ranks), _LEAST_WAIT * usual_step(timings))
        for axis in grouped_axes(timings):
            waits = robust.median(timings.waits[axis][rows], axis=0)
            if axis == PIPELINE:
                for columns in layout.stages().values():  # Each stage has a bubble of its own.
                    waits[columns] -= np.fmin.reduce(waits[columns]) if len(columns) > 1 else 0
            for members in layout.members(axis):
                in_order = members[np.argsort(layout.stage[members], kind="stable")]
                self._add_group(in_order, waits[in_order], chain=axis == PIPELINE)

    def root(self, column: int) -> int:
        """Where the waiting that holds `column` up begins; itself, if it waits for nobody."""
        passed = set()
        while column not in passed:
            passed.add(column)
            column = int(self._waits_for[column])
        return column

    def waiting_for(self, column: int) -> list[int]:
        """All that `column` holds up, directly or through others."""
        ends = self._waits_for
        for _ in range(len(ends).bit_length()):
            ends = ends[ends]
        return [other for other in np.flatnonzero(ends == column).tolist() if other != column]

    def _add_group(self, members: np.ndarray, waits: np.ndarray, *, chain: bool) -> None:
        if np.isnan(waits).all():
            return
        last = int(np.nanargmin(waits))
        places = np.arange(len(members))
        target = members[places + np.sign(last - places)] if chain else members[last]
        lost = waits - waits[last]
        longer = lost > self._longest[members]
        self._waits_for[members] = np.where(longer, target, self._waits_for[members])
        self._longest[members[longer]] = lost[longer]


def grouped_axes(timings: Timings) -> list[str]:
    """The axes for which both the waits and the groups are known."""
    return [axis for axis in timings.waits if axis in timings.layout.groups]


def usual_step(timings: Timings) -> float:
    """The seconds of a whole step, with its waiting."""
    some = slice(None, None, max(1, timings.seconds.size // 10_000))
    parts = (np.nan_to_num(waits[:, some]) for waits in timings.waits.values())
    return robust.typical(timings.seconds[:, some] + sum(parts))
