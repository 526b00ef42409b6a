"""Runs every detector on a table of timings, and sums up."""

import numpy as np

from paddle_qb.stragglers.detect.arrival import late_ranks, with_victims
from paddle_qb.stragglers.detect.case import Case
from paddle_qb.stragglers.detect.episodes import FEWEST_STEPS
from paddle_qb.stragglers.detect.findings import Diagnosis, name_ranks
from paddle_qb.stragglers.detect.garbage import collector_pauses
from paddle_qb.stragglers.detect.history import slow_stages
from paddle_qb.stragglers.detect.imbalance import heavy_stage, uneven_work
from paddle_qb.stragglers.detect.links import slow_links
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.slowdown import slowdown
from paddle_qb.stragglers.detect.timings import Timings
from paddle_qb.stragglers.detect.workers import merge_hosts, slow_workers

_SAME_CHANGE = 3
"""Changes so few steps apart are one."""


def analyse(timings: Timings) -> Diagnosis:
    measured = timings.seconds > 0
    if (steps := int(measured.any(axis=1).sum())) < FEWEST_STEPS:
        note = f"{steps} steps have timings, and a verdict takes {FEWEST_STEPS} or more."
        note = note if steps else "There are no timings."
        return Diagnosis(
            speed=dict.fromkeys(timings.ranks.tolist()), notes=(note,), timings=timings
        )
    comparison = Comparison(timings)
    cases = _cases(comparison)
    judged = measured.sum(axis=0) >= FEWEST_STEPS
    return Diagnosis(
        findings=tuple(case.finding(timings) for case in cases),
        change_points=_change_points(cases, timings),
        slowdown=slowdown(cases, comparison) if cases or judged.sum() > 1 else None,
        speed=_speeds(cases, timings, judged),
        notes=_notes(comparison, measured, judged),
        timings=timings,
    )


def _cases(comparison: Comparison) -> list[Case]:
    """Bad workers first, and the worst first."""
    timings = comparison.timings
    cases = slow_workers(comparison)
    cases += slow_stages(comparison)
    cases += collector_pauses(comparison, _blamed(cases))
    cases += late_ranks(comparison, _blamed(cases))
    cases += slow_links(timings) + heavy_stage(comparison) + uneven_work(comparison)
    cases = merge_hosts(cases, timings.layout)
    cases.sort(key=lambda case: (not case.bad_worker, -case.level))
    return with_victims(cases, timings)


def _blamed(cases: list[Case]) -> set[int]:
    return {column for case in cases if case.bad_worker for column in case.columns}


def _change_points(cases: list[Case], timings: Timings) -> tuple[int, ...]:
    rows = [row for case in cases for row in (case.start, case.stop, *case.episodes[0].shifts)]
    ordered = np.sort([row for row in rows if 1 < row < len(timings.steps)]).astype(int)
    clusters = np.split(ordered, np.flatnonzero(np.diff(ordered) > _SAME_CHANGE) + 1)
    return tuple(int(timings.steps[rows[(len(rows) - 1) // 2]]) for rows in clusters if len(rows))


def _speeds(cases: list[Case], timings: Timings, judged: np.ndarray) -> dict[int, float | None]:
    speeds = np.ones(len(judged))
    for episode in (episode for case in cases if case.bad_worker for episode in case.episodes):
        if episode.stop == len(timings.steps):
            speeds[episode.column] = min(speeds[episode.column], np.exp(-episode.last_level))
    known = zip(timings.ranks.tolist(), speeds.tolist(), judged.tolist(), strict=True)
    return {rank: speed if is_judged else None for rank, speed, is_judged in known}


def _notes(comparison: Comparison, measured: np.ndarray, judged: np.ndarray) -> tuple[str, ...]:
    ranks, notes = comparison.timings.ranks, []
    if not judged.all():
        notes.append(f"Too few timings to judge {name_ranks(ranks[~judged].tolist())}.")
    if missing := np.count_nonzero(~measured[:, judged]):
        notes.append(f"{missing:,} of {measured[:, judged].size:,} timings are missing.")
    lone = [columns[0] for columns in comparison.stages.values() if len(columns) == 1]
    if lone:
        who = name_ranks(ranks[lone].tolist())
        notes.append(f"No peer does the same work as {who}, so only a change of pace would show.")
    return tuple(notes)
