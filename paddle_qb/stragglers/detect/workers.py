"""Finds the ranks whose own work is slow, against their peers or their past, and says why."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.episodes import (
    LEAST_RATE,
    Episode,
    error_of_change,
    find_episodes,
    find_pauses,
    over,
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
from paddle_qb.stragglers.detect.timings import RankLayout, Timings

_MOST_PEERS_COMPARED = 64
_FEWEST_PAUSES = 3
_LEAST_COST = 0.03
Cells = tuple[np.ndarray, ...]
"""An index into [S,R] arrays, from `np.ix_`."""

_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_POWER_CAP = 0x04


def slow_workers(comparison: Comparison) -> list[Case]:
    """One case for each rank and episode. Their cells stay marked as slow in `comparison`."""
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


def merge_hosts(cases: list[Case], layout: RankLayout) -> list[Case]:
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
    """Whether the slow ranks are numerous enough to raise their stage's median and hide others."""
    peers = [len(comparison.peers_of(episode.column)) for episode in episodes]
    return any(1 < count < 10 * len(episodes) for count in peers)


def _measured(episode: Episode, comparison: Comparison) -> Episode:
    """`sure_excess` detects a rank, but `excess` is the better estimate of its level."""
    level = robust.typical(comparison.excess[episode.start : episode.stop, episode.column])
    return episode if np.isnan(level) else episode.at_level(level)


def _case(comparison: Comparison, episode: Episode) -> Case:
    timings, rows = comparison.timings, episode.slow_rows
    peers = comparison.peers_of(episode.column)
    healthy = peers[~comparison.slow[rows[len(rows) // 2], peers]]
    compared = (healthy if len(healthy) else peers)[:_MOST_PEERS_COMPARED]
    slow = np.ix_(rows, np.array([episode.column]))
    cause, why = explain(timings, slow, np.ix_(rows, compared))
    took = robust.typical(timings.seconds[slow])
    expected = took / np.exp(robust.typical(comparison.excess[slow]))
    steps = episode.stop - episode.start
    when = f"In {len(rows)} of {steps} steps its" if episode.pauses else "Its"
    what = f"{when} own work takes {duration(took)}, where peers would take {duration(expected)}."
    return Case(episodes=(episode,), cause=cause, evidence=f"{what} {why}", bad_worker=True)


def _may_be_checkpoints(case: Case, comparison: Comparison) -> bool:
    """Rank 0 usually logs and saves for all, so it may pause somewhat more often."""
    (episode,) = case.episodes
    if not episode.pauses or case.cause is Cause.GARBAGE_COLLECTION:
        return False
    rate = len(episode.pauses) / (episode.stop - episode.start)
    return comparison.timings.ranks[episode.column] == 0 and rate < 1.6 * LEAST_RATE


def slow_stages(comparison: Comparison) -> list[Case]:
    """Compare each stage with its own past, since peers cannot show that most of them slowed."""

    def tolerance(usual: np.ndarray) -> np.ndarray | float:
        amounts = ((load, comparison.of_stages(load.amount)) for load in comparison.loads)
        return sum(load.tolerance(over(amount, usual)) for load, amount in amounts)

    episodes = rises_over_the_past(comparison.of_stages(comparison.cost), tolerance)
    rises = [Case(episodes=(one,), cause=Cause.UNKNOWN, evidence="") for one in episodes]
    cases: list[Case] = []
    for together in gather_coinciding(rises):
        rise = max(together, key=lambda case: case.level).episodes[0]
        stages = [case.episodes[0].column for case in together]
        cases += _blame(comparison, rise, stages, episodes[rise])
    return cases


def _blame(
    comparison: Comparison, rise: Episode, stages: list[int], before: np.ndarray
) -> list[Case]:
    """Blame the ranks that slowed, but only if some others did not."""
    timings, during = comparison.timings, rise.slow_rows
    was, now = (
        np.where(comparison.slow[rows], np.nan, comparison.cost[rows]) for rows in (before, during)
    )
    change = robust.median(now, axis=0) - robust.median(was, axis=0)
    change[comparison.slow[during].mean(axis=0) > 0.5] = np.nan  # They have cases of their own.
    columns = list(comparison.stages.values())
    suspects = np.concatenate([columns[stage] for stage in stages])
    rose = suspects[change[suspects] > rise.level / 2]
    if not len(rose):
        return []
    if _some_kept_their_pace(change[change == change], error_of_change(was, now), rise.level):
        cases = []
        for column in rose.tolist():
            cause, why = explain(timings, np.ix_(during, [column]), np.ix_(before, [column]))
            evidence = f"Its own work takes longer than it did, while others kept their pace. {why}"
            its = (replace(rise, column=column).at_level(change[column]),)
            cases.append(Case(episodes=its, cause=cause, evidence=evidence, bad_worker=True))
        return cases
    cause, why = explain(timings, np.ix_(during, rose), np.ix_(before, rose))
    evidence = f"All ranks slowed down together, so no one of them is to blame. {why}"
    if timings.includes_waiting:
        took = robust.typical(timings.seconds[during])
        usual = duration(took / np.exp(rise.level))  # on the same batch size, which may have grown
        evidence = f"A step takes {duration(took)} against {usual}, or {np.exp(rise.level):.2f}x."
    everyone = np.flatnonzero((comparison.cost == comparison.cost).any(axis=0))
    return [Case(episodes=on_columns(rise, everyone), cause=cause, evidence=evidence)]


def _some_kept_their_pace(change: np.ndarray, error: float, rise: float) -> bool:
    """Whether at least a tenth of the ranks did not slow, beyond what noise would explain."""
    by_chance = error * (np.sqrt(2 * np.log(len(change))) + 2)
    return bool((change < min(rise / 3, rise - by_chance)).mean() >= 0.1)


def collector_pauses(comparison: Comparison, named: set[int]) -> list[Case]:
    """Garbage collector pauses on the columns that are not already `named`.

    Pauses on all ranks at once are ignored, since no rank then waits for another.
    """
    timings = comparison.timings
    if timings.gc is None or not (timings.gc > 0).any():
        return []
    step = robust.typical(timings.seconds)
    alone = np.nan_to_num(timings.gc - comparison.of_peers(timings.gc)) / step
    alone[:, sorted(named)] = 0
    alone[alone < 0.1] = 0
    costly = alone.sum(axis=0) >= _LEAST_COST * len(alone)
    frequent = np.count_nonzero(alone, axis=0) >= _FEWEST_PAUSES
    pausing = np.flatnonzero(alone.any(axis=0))
    blamed = np.flatnonzero(costly & frequent)
    if len(blamed) and 2 * len(blamed) <= alone.shape[1]:
        return [_collector_case(alone, step, np.array([column]), blamed=True) for column in blamed]
    stalls = alone.max(axis=1)
    # A single pause on each of a few ranks is normal after start-up.
    if stalls.mean() >= _LEAST_COST and np.count_nonzero(stalls) >= 2 * _FEWEST_PAUSES:
        return [_collector_case(alone, step, pausing, blamed=False)]
    return []


def _collector_case(alone: np.ndarray, step: float, columns: np.ndarray, *, blamed: bool) -> Case:
    stalls = alone[:, columns].max(axis=1)
    rows = np.flatnonzero(stalls)
    start = int(rows[0])
    over = len(stalls) - rows[-1] > 4 * np.diff(rows).max()
    stop = int(rows[-1]) + 1 if over else len(stalls)
    level = float(np.log1p(stalls[start:stop].mean()))
    episode = Episode(0, start, stop, level, level, pauses=tuple(rows.tolist()))
    pause = duration(robust.typical(stalls[rows]) * step)
    evidence = f"The collector stalls {len(rows)} of {stop - start} steps, by {pause} each."
    if not blamed:
        evidence += " Ranks collect at different steps: gc.disable(), and collect on all at once."
    return Case(
        episodes=on_columns(episode, columns),
        cause=Cause.GARBAGE_COLLECTION,
        evidence=evidence,
        bad_worker=blamed,
    )


def explain(timings: Timings, slow: Cells, normal: Cells) -> tuple[Cause, str]:
    """The likely cause of the `slow` cells, and a sentence of evidence."""
    if timings.data is None or timings.gc is None:
        return Cause.UNKNOWN, "Timings alone cannot tell why; StragglerCallback records more."
    compute = timings.seconds[slow] - timings.data[slow] - timings.gc[slow]
    usual_compute = timings.seconds[normal] - timings.data[normal] - timings.gc[normal]
    parts = {
        Cause.DATA_LOADING: ("Loading data", timings.data[slow], timings.data[normal]),
        Cause.GARBAGE_COLLECTION: ("Garbage collection", timings.gc[slow], timings.gc[normal]),
        Cause.SLOW_COMPUTE: ("Compute", compute, usual_compute),
    }
    extra, sentences = {}, {}
    for cause, (name, values, usual_values) in parts.items():
        took, usual = robust.typical(values), robust.typical(usual_values)
        extra[cause] = float(np.fmax(took - usual, 0))
        sentences[cause] = f"{name} takes {duration(took)} against {duration(usual)}."
    cause = max(extra, key=extra.__getitem__)
    if extra[cause] <= sum(extra.values()) / 2:
        return Cause.UNKNOWN, "No one part of the step holds most of the extra time."
    if cause is not Cause.SLOW_COMPUTE:
        return cause, sentences[cause]
    cause, clocks = _read_clocks(timings, slow, normal)
    return cause, f"{sentences[Cause.SLOW_COMPUTE]} {clocks}"


def _read_clocks(timings: Timings, slow: Cells, normal: Cells) -> tuple[Cause, str]:
    clock = np.nan if timings.gpu_clock is None else robust.typical(timings.gpu_clock[slow])
    if timings.gpu_clock is None or np.isnan(clock):
        return Cause.SLOW_COMPUTE, "Without GPU clocks, throttling and contention look the same."
    usual = robust.typical(timings.gpu_clock[normal])
    masks = np.zeros(0) if timings.throttle is None else timings.throttle[slow]
    known = masks[masks == masks].astype(np.int64)
    reasons = [bit for bit in _THROTTLE_REASONS if 2 * np.count_nonzero(known & bit) > len(known)]
    # Healthy GPUs under full load sit at their power cap, so that alone proves nothing.
    if clock < 0.95 * usual or any(bit != _POWER_CAP for bit in reasons):
        why = ", ".join(_THROTTLE_REASONS[bit] for bit in reasons) or "no reason given"
        return Cause.THROTTLING, f"The GPU runs at {clock:.0f} MHz against {usual:.0f} ({why})."
    return Cause.SLOW_COMPUTE, f"The GPU is not throttled ({clock:.0f} MHz)."
