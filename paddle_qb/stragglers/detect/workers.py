"""Finds the ranks that are slower than their peers on the same work."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.case import Case, gather_coinciding
from paddle_qb.stragglers.detect.causes import duration, explain
from paddle_qb.stragglers.detect.episodes import Episode, find_episodes
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.pauses import LEAST_RATE, find_pauses
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.timings import Layout

_PEERS_AS_EVIDENCE = 64


def slow_workers(comparison: Comparison) -> list[Case]:
    """One case for each rank and episode. Their cells are left set aside in `comparison`."""
    episodes = find_episodes(comparison.sure_excess())
    if _may_hide_others(episodes, comparison):
        comparison.set_aside(episodes)
        episodes = find_episodes(comparison.sure_excess())
    if episodes:
        comparison.set_aside(episodes)
    pauses = find_pauses(np.where(comparison.slow, np.nan, comparison.sure_excess()))
    cases = [_case(comparison, _measured(episode, comparison)) for episode in episodes]
    cases += [_case(comparison, episode) for episode in pauses]
    return [case for case in cases if not _may_be_checkpoints(case, comparison)]


def merge_hosts(cases: list[Case], layout: Layout) -> list[Case]:
    """Slow ranks of one host, at one time and for one cause, become one case."""
    by_host = defaultdict(list)
    merged = []
    for case in cases:
        hosts = {layout.hosts[column] for column in case.columns}
        if case.bad_worker and len(hosts) == 1 and None not in hosts:
            by_host[hosts.pop()].append(case)
        else:
            merged.append(case)
    for host, its_cases in by_host.items():
        for together in gather_coinciding(its_cases):
            case = replace(together[0], episodes=sum((one.episodes for one in together), ()))
            if len(case.columns) > 1:
                share = f"{len(case.columns)} of its {layout.hosts.count(host)} ranks are slow."
                case = replace(case, host=host, evidence=f"{share} {case.evidence}")
            merged.append(case)
    return merged


def _may_hide_others(episodes: list[Episode], comparison: Comparison) -> bool:
    """Slow ranks raise the median that others are held to, if they are a fair part of a stage."""
    peers = [len(comparison.peers_of(episode.column)) for episode in episodes]
    return any(1 < count < 10 * len(episodes) for count in peers)


def _measured(episode: Episode, comparison: Comparison) -> Episode:
    """Doubt decides whether a rank is slow; how slow it is is our best guess."""
    level = robust.typical(comparison.excess[episode.start : episode.stop, episode.column])
    return episode if np.isnan(level) else episode.at_level(level)


def _case(comparison: Comparison, episode: Episode) -> Case:
    timings, rows = comparison.timings, episode.slow_rows
    peers = comparison.peers_of(episode.column)
    healthy = peers[~comparison.slow[rows[len(rows) // 2], peers]]
    witnesses = (healthy if len(healthy) else peers)[:_PEERS_AS_EVIDENCE]
    slow = np.ix_(rows, np.array([episode.column]))
    cause, why = explain(timings, slow, np.ix_(rows, witnesses))
    took = robust.typical(timings.seconds[slow])
    expected = took / np.exp(robust.typical(comparison.excess[slow]))
    when = (
        f"In {len(rows)} of {episode.stop - episode.start} steps its" if episode.pauses else "Its"
    )
    what = f"{when} own work takes {duration(took)}, where peers would take {duration(expected)}."
    return Case(episodes=(episode,), cause=cause, evidence=f"{what} {why}", bad_worker=True)


def _may_be_checkpoints(case: Case, comparison: Comparison) -> bool:
    """Rank 0 usually logs and saves for all, so it may pause somewhat more often."""
    (episode,) = case.episodes
    if not episode.pauses or case.cause is Cause.GARBAGE_COLLECTION:
        return False
    rate = len(episode.pauses) / (episode.stop - episode.start)
    return comparison.timings.ranks[episode.column] == 0 and rate < 1.6 * LEAST_RATE
