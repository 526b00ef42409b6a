"""Reads the time spent in collectives: who waits for whom, who comes late, which links are slow.

A collective ends at about the same moment on all its ranks. So the rank that spent the least time
in it came last, and its time is the transfer time. We never compare the clocks of two hosts.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.episodes import (
    Episode,
    find_episodes,
    find_pauses,
    rises_over_the_past,
)
from paddle_qb.stragglers.detect.findings import (
    Case,
    Cause,
    duration,
    gather_coinciding,
    on_columns,
)
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.timings import (
    PIPELINE,
    RankLayout,
    Timings,
    grouped_axes,
    usual_step,
)

_LEAST_WAIT = 0.03
"""The shortest wait that counts, as a share of a step."""
_MOST_WALKS = 32
_LEAST_RISE = np.log(1.15)
"""The smallest rise in step time that counts when a group is compared only with its own past."""


def wait_roots(timings: Timings, rows: np.ndarray) -> np.ndarray:
    """[R]: the column that each column finally waits for, or itself if it waits for nobody."""
    layout = timings.layout
    waits_for = np.arange(len(layout.ranks))  # the one that each waits for longest
    longest = np.full(len(layout.ranks), _LEAST_WAIT * usual_step(timings))
    for axis in grouped_axes(timings):
        waits = robust.median(timings.waits[axis][rows], axis=0)
        if axis == PIPELINE:
            for columns in layout.stages().values():  # Each stage has a bubble of its own.
                waits[columns] -= np.fmin.reduce(waits[columns]) if len(columns) > 1 else 0
        for group in (group for group in layout.members(axis) if not np.isnan(waits[group]).all()):
            group = group[np.argsort(layout.stage[group], kind="stable")]
            last, places = np.nanargmin(waits[group]), np.arange(len(group))
            target = group[places + np.sign(last - places) if axis == PIPELINE else last]
            lost = waits[group] - waits[group[last]]
            waits_for[group] = np.where(lost > longest[group], target, waits_for[group])
            longest[group] = np.fmax(longest[group], lost)
    for _ in range(len(waits_for).bit_length()):
        waits_for = waits_for[waits_for]
    return waits_for


def _lateness(timings: Timings) -> np.ndarray:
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
    late, step = _lateness(timings), usual_step(timings)
    measured = timings.seconds + sum(timings.waits.values())
    unmeasured = comparison.of_peers(measured) - measured  # All ranks' steps are equally long.
    unexplained = np.log1p(np.maximum(np.minimum(late, unmeasured) / step, -0.5))
    unexplained[:, sorted(named)] = np.nan
    cases = []
    for episode in find_episodes(unexplained)[:_MOST_WALKS]:
        if wait_roots(timings, episode.slow_rows)[episode.column] == episode.column:
            by = duration(robust.typical(late[episode.slow_rows, episode.column]))
            evidence = (
                f"It reaches collectives {by} after its group, but its measured work does not say "
                "why: the time goes elsewhere, as into logging."
            )
            case = Case(episodes=(episode,), cause=Cause.UNKNOWN, evidence=evidence)
            cases.append(replace(case, bad_worker=True, in_own_work=False))
    return cases


def with_waiting_ranks(cases: list[Case], timings: Timings) -> list[Case]:
    """Add to each bad worker's evidence the ranks that wait for it."""
    for place, case in enumerate(cases[:_MOST_WALKS]):
        if grouped_axes(timings) and case.bad_worker and case.cause is not Cause.SLOW_LINK:
            waiting = np.isin(wait_roots(timings, case.episodes[0].slow_rows), case.columns)
            waiting[case.columns] = False
            if held_up := timings.ranks[waiting].tolist():
                cases[place] = replace(
                    case, evidence=f"{case.evidence} It holds up {name_ranks(held_up)}."
                )
    return cases


def slow_links(timings: Timings) -> list[Case]:
    cases = []
    for axis in grouped_axes(timings):
        by_stage = defaultdict(list)
        for members in timings.layout.members(axis):
            by_stage[int(timings.layout.stage[members].min())].append(members)
        for groups in by_stage.values():
            alike = _PeerGroups(timings, axis, groups)
            cases += alike.against_the_past() + (alike.against_each_other() if groups[1:] else [])
    together = gather_coinciding(cases)
    return [case for some in together for case in _narrowed(some, timings.layout)]


class _PeerGroups:
    """The groups of one axis and stage, which all move the same bytes."""

    def __init__(self, timings: Timings, axis: str, groups: list[np.ndarray]) -> None:
        self._layout, self._axis, self._groups = timings.layout, axis, groups
        self._step = usual_step(timings)
        waits = timings.waits[axis]
        self._transfer = np.stack([waits[:, members].min(axis=1) for members in groups], axis=1)

    def against_each_other(self) -> list[Case]:
        usual = robust.median_of_others(self._transfer)
        excess = self._in_steps(self._transfer - usual)
        episodes = find_episodes(excess)
        for episode in episodes:
            excess[episode.slow_rows, episode.column] = np.nan
        return [
            self._case(episode, robust.typical(usual[episode.slow_rows, episode.column]))
            for episode in episodes + find_pauses(excess)
        ]

    def against_the_past(self) -> list[Case]:
        transfer = robust.median(self._transfer, axis=1)
        cases = []
        for rise, before in rises_over_the_past(self._in_steps(transfer[:, None])).items():
            if rise.level > _LEAST_RISE:
                case = self._case(rise, robust.typical(transfer[before]))
                cases.append(replace(case, episodes=on_columns(rise, np.concatenate(self._groups))))
        return cases

    def _in_steps(self, seconds: np.ndarray) -> np.ndarray:
        return np.log1p(np.maximum(seconds / self._step, -0.5))

    def _case(self, episode: Episode, usual: float) -> Case:
        members = self._groups[episode.column]
        transfers = self._transfer[episode.slow_rows, episode.column]
        took = robust.typical(transfers)
        evidence = (
            f"Once all have arrived, {self._axis} transfers take {duration(took)} a step against "
            f"{duration(usual)}."
        )
        spans = [len({self._layout.hosts[column] for column in group}) for group in self._groups]
        if episode.pauses or robust.spread(transfers) > (took - usual) / 2:
            cause = Cause.LINK_JITTER
            evidence += " The delay comes and goes."
        elif episode.start == 0 and spans[episode.column] > min(spans):
            cause = Cause.ASYMMETRIC_TOPOLOGY
            evidence += f" The group spans {spans[episode.column]} hosts, others {min(spans)}."
        else:
            cause = Cause.SLOW_LINK
        episodes = on_columns(episode, members)
        return Case(episodes=episodes, cause=cause, evidence=evidence, in_own_work=False)


def _narrowed(cases: list[Case], layout: RankLayout) -> list[Case]:
    """Locate a bad NIC.

    It slows every group that it is in, so it is where the slow groups cross.
    """
    if cases[0].cause is Cause.ASYMMETRIC_TOPOLOGY:
        return cases
    suspects = _crossing(cases, layout) if len(cases) > 1 else []
    if not suspects:
        unsure = "The evidence cannot tell which of the group's links it is."
        return [replace(case, evidence=f"{case.evidence} {unsure}") for case in cases]
    evidence = f"{cases[0].evidence} All {len(cases)} slow groups pass through here."
    episodes = on_columns(cases[0].episodes[0], suspects)
    return [replace(cases[0], episodes=episodes, evidence=evidence, bad_worker=True)]


def _crossing(cases: list[Case], layout: RankLayout) -> list[int]:
    """The one rank, or else the ranks of the one host, that is in all of the groups."""
    groups = [set(case.columns) for case in cases]
    if len(shared := set.intersection(*groups)) == 1:
        return list(shared)
    hosts = set.intersection(*({layout.hosts[column] for column in group} for group in groups))
    if len(hosts) != 1 or None in hosts or len(set(layout.hosts)) == 1:
        return []
    return sorted(column for column in set.union(*groups) if layout.hosts[column] in hosts)
