"""The order of arrival at collectives, from durations alone.

A collective ends at about the same moment on all its ranks, so the one that spent least time in it
came last. No two hosts' clocks are ever compared.
"""

from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.case import Case
from paddle_qb.stragglers.detect.causes import duration
from paddle_qb.stragglers.detect.episodes import find_episodes
from paddle_qb.stragglers.detect.findings import Cause, name_ranks
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.timings import PIPELINE, Timings
from paddle_qb.stragglers.detect.wait_graph import WaitGraph, grouped_axes, usual_step

_MOST_WALKS = 32


def lateness(timings: Timings) -> np.ndarray:
    """[S,R]: the seconds by which a rank came after the rest of its group, on its worst axis."""
    late = np.full(timings.seconds.shape, np.nan)
    stage = timings.layout.stage
    for axis in grouped_axes(timings):
        for members in [] if axis == PIPELINE else timings.layout.members(axis):
            if (stage[members] == stage[members[0]]).all():
                waits = timings.waits[axis][:, members]
                late[:, members] = np.fmax(late[:, members], robust.median_of_others(waits) - waits)
    return late


def late_ranks(comparison: Comparison, named: set[int]) -> list[Case]:
    """Ranks that others wait for, though they wait for nobody and their own work looks normal."""
    timings = comparison.timings
    if not grouped_axes(timings):
        return []
    late, step = lateness(timings), usual_step(timings)
    measured = timings.seconds + sum(timings.waits.values())
    unmeasured = comparison.of_peers(measured) - measured  # All ranks' steps are equally long.
    unexplained = np.log1p(np.maximum(np.minimum(late, unmeasured) / step, -0.5))
    unexplained[:, sorted(named)] = np.nan
    cases = []
    for episode in find_episodes(unexplained)[:_MOST_WALKS]:
        if WaitGraph(timings, episode.slow_rows).root(episode.column) == episode.column:
            by = duration(robust.typical(late[episode.slow_rows, episode.column]))
            evidence = (
                f"It reaches collectives {by} after its group, but its measured work does not say "
                "why: the time goes elsewhere, as into logging."
            )
            case = Case(episodes=(episode,), cause=Cause.UNKNOWN, evidence=evidence)
            cases.append(replace(case, bad_worker=True, in_own_work=False))
    return cases


def with_victims(cases: list[Case], timings: Timings) -> list[Case]:
    """Adds to the evidence against each bad worker the ranks that wait for it."""
    if not grouped_axes(timings):
        return cases
    told = [_with_victims(case, timings) for case in cases[:_MOST_WALKS]]
    return told + cases[_MOST_WALKS:]


def _with_victims(case: Case, timings: Timings) -> Case:
    if not case.bad_worker or case.cause is Cause.SLOW_LINK:
        return case
    graph = WaitGraph(timings, case.episodes[0].slow_rows)
    waiting = {other for column in case.columns for other in graph.waiting_for(column)}
    if victims := sorted(waiting - set(case.columns)):
        held_up = name_ranks(timings.ranks[victims].tolist())
        return replace(case, evidence=f"{case.evidence} It holds up {held_up}.")
    return case
