"""The analysis of a running job, on a window of its first and its latest steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect.analysis import STEPS_FOR_A_VERDICT, analyse
from paddle_qb.stragglers.detect.corruption import first_of_each
from paddle_qb.stragglers.detect.findings import Diagnosis, Finding
from paddle_qb.stragglers.detect.timings import Timings, concatenate

FIRST_STEPS = 32
"""The first steps are always kept, to show how fast the job once was."""
RECENT_STEPS = 128


class Monitor:
    def __init__(self) -> None:
        self._window: Timings | None = None
        self._corruption: list[Finding] = []
        self._current: tuple[Finding, ...] = ()

    def update(self, timings: Timings, corruption: Sequence[Finding] = ()) -> Diagnosis:
        """Add the latest steps. The diagnosis holds only the findings that are still going on."""
        window = self._window = self._slide(timings)
        self._corruption = first_of_each([*self._corruption, *corruption])
        if len(window.steps) < STEPS_FOR_A_VERDICT:
            diagnosis = Diagnosis(speed=dict.fromkeys(window.ranks.tolist()))
        else:
            diagnosis = analyse(window, only_lasting=True)
        lasting = diagnosis.findings
        self._current = tuple(map(self._with_true_onset, lasting))
        onsets = {finding.first_step for finding in self._current} - {int(window.steps[0])}
        return Diagnosis(
            findings=(*self._corruption, *self._current),
            change_points=tuple(sorted(onsets)),
            slowdown=diagnosis.slowdown if lasting or diagnosis.slowdown is None else 1.0,
            speed=diagnosis.speed,
        )

    def _slide(self, timings: Timings) -> Timings:
        if self._window is None or timings.steps[0] <= self._window.steps[-1]:  # a resume
            return timings
        rows = np.arange(len(self._window.steps))
        recent = max(RECENT_STEPS - len(timings.steps), 2 * STEPS_FOR_A_VERDICT)
        kept = (rows < FIRST_STEPS) | (rows >= len(rows) - recent)
        return concatenate([self._window.rows(kept), timings])

    def _with_true_onset(self, finding: Finding) -> Finding:
        """Restore the finding's first step, which may no longer be in the window."""
        onsets = [old.first_step for old in self._current if is_same(old, finding)]
        return replace(finding, first_step=min([finding.first_step, *onsets]))


def is_same(one: Finding, other: Finding) -> bool:
    """Whether two gathers found the same problem. A bad worker's cause may change between them."""
    same_kind = one.cause is other.cause or (one.bad_worker and None not in (one.size, other.size))
    return same_kind and one.ranks == other.ranks and one.bad_worker == other.bad_worker
