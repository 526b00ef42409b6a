"""From the seconds that ranks spent in each phase of a step to their own work and their waits."""

from collections.abc import Mapping

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.timings import Layout

DATA, FORWARD, BACKWARD, UPDATE, GC = OWN_PHASES = "data", "forward", "backward", "update", "gc"
OTHER_AXIS = "other"
"""Stands for all groups that are no axis of the layout. A wait's phase is the name of its axis."""
UNCOUNTED = "uncounted"


def gradient_axis(layout: Layout) -> str:
    return "dp" if "dp" in layout.groups else OTHER_AXIS


def own_work_and_waits(
    phases: Mapping[str, np.ndarray], layout: Layout
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """`phases` are [S,R]. Waiting that no probe could see is taken out of the two passes."""
    own = phases[DATA] + phases[GC] + phases[UPDATE]
    waits = {axis: table for axis, table in phases.items() if axis not in OWN_PHASES}
    for name in (FORWARD, BACKWARD):
        hidden = np.zeros_like(own)
        for columns in layout.stages().values():
            hidden[:, columns] = _hidden_wait(own[:, columns], phases[name][:, columns])
        own = own + phases[name] - hidden
        waits[gradient_axis(layout)] = waits[gradient_axis(layout)] + hidden
    return own, waits


def _hidden_wait(before: np.ndarray, phase: np.ndarray) -> np.ndarray:
    """Some collectives are started from C++, in the middle of a pass.

    They give themselves away when the ranks that enter the pass early stay in it longer by just
    their lead. A rank that is merely slow does so alone, so most of the early ones must agree.
    """
    before = np.where(before == before, before, -np.inf)
    latest = np.arange(len(before)), before.argmax(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        lead = np.where(before > -np.inf, before[latest][:, None] - before, 0)
        longer = phase - phase[latest][:, None]
        early = lead > lead.max(axis=1, keepdims=True) / 2
        agreed = robust.median(np.where(early, longer / lead, np.nan), axis=1) > 0.5
    return np.where(agreed[:, None], np.clip(longer, 0, lead), 0)
