"""Finds slow communication. The last rank to arrive waits for nobody: its time is the transfer."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.case import Case, gather_coinciding, on_columns
from paddle_qb.stragglers.detect.causes import duration
from paddle_qb.stragglers.detect.episodes import Episode, find_episodes
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.history import rises_over_the_past
from paddle_qb.stragglers.detect.pauses import find_pauses
from paddle_qb.stragglers.detect.timings import Layout, Timings
from paddle_qb.stragglers.detect.wait_graph import grouped_axes, usual_step

_LEAST_RISE = np.log(1.15)
"""Of the step, where a group has only its own past to be compared with."""


def slow_links(timings: Timings) -> list[Case]:
    cases = []
    for axis in grouped_axes(timings):
        siblings = defaultdict(list)
        for members in timings.layout.members(axis):
            siblings[int(timings.layout.stage[members].min())].append(members)
        for groups in siblings.values():
            cases += _Siblings(timings, axis, groups).cases()
    together = gather_coinciding(cases)
    return [case for some in together for case in _narrowed(some, timings.layout)]


class _Siblings:
    """The groups of one axis and stage, which all move the same bytes."""

    def __init__(self, timings: Timings, axis: str, groups: list[np.ndarray]) -> None:
        self._layout, self._axis, self._groups = timings.layout, axis, groups
        self._step = usual_step(timings)
        waits = timings.waits[axis]
        self._transfer = np.stack([waits[:, members].min(axis=1) for members in groups], axis=1)

    def cases(self) -> list[Case]:
        return self._against_the_past() + (self._against_each_other() if self._groups[1:] else [])

    def _against_each_other(self) -> list[Case]:
        usual = robust.median_of_others(self._transfer)
        excess = self._in_steps(self._transfer - usual)
        episodes = find_episodes(excess)
        for episode in episodes:
            excess[episode.slow_rows, episode.column] = np.nan
        return [
            self._case(episode, robust.typical(usual[episode.slow_rows, episode.column]))
            for episode in episodes + find_pauses(excess)
        ]

    def _against_the_past(self) -> list[Case]:
        transfer = robust.median(self._transfer, axis=1)
        cases = []
        for rise in rises_over_the_past(self._in_steps(transfer[:, None])):
            if rise.level > _LEAST_RISE:
                case = self._case(rise, robust.typical(transfer[: rise.start]))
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


def _narrowed(cases: list[Case], layout: Layout) -> list[Case]:
    """A bad NIC slows each group that it is in, so it lies where the slow groups cross."""
    if cases[0].cause is Cause.ASYMMETRIC_TOPOLOGY:
        return cases
    suspects = _crossing(cases, layout) if len(cases) > 1 else []
    if not suspects:
        unsure = "The evidence cannot tell which of the group's links it is."
        return [replace(case, evidence=f"{case.evidence} {unsure}") for case in cases]
    evidence = f"{cases[0].evidence} All {len(cases)} slow groups pass through here."
    episodes = on_columns(cases[0].episodes[0], suspects)
    return [replace(cases[0], episodes=episodes, evidence=evidence, bad_worker=True)]


def _crossing(cases: list[Case], layout: Layout) -> list[int]:
    """The one rank, or else the ranks of the one host, that is in all of the groups."""
    groups = [set(case.columns) for case in cases]
    if len(shared := set.intersection(*groups)) == 1:
        return list(shared)
    hosts = set.intersection(*({layout.hosts[column] for column in group} for group in groups))
    if len(hosts) != 1 or None in hosts or len(set(layout.hosts)) == 1:
        return []
    return sorted(column for column in set.union(*groups) if layout.hosts[column] in hosts)
