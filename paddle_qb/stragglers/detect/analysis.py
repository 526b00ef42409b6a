"""Runs every detector on a table of timings and sums up their findings."""

from dataclasses import replace

import numpy as np

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect import communication, imbalance, robust, workers
from paddle_qb.stragglers.detect.episodes import (
    FEWEST_STEPS,
    LONGEST_TRANSIENT,
    LONGEST_WARM_UP,
    Episode,
)
from paddle_qb.stragglers.detect.findings import Case, Cause, Diagnosis, findings_of
from paddle_qb.stragglers.detect.peers import Comparison, Load
from paddle_qb.stragglers.detect.timings import Timings

_SAME_CHANGE = 3
"""Changes within this many steps count as one."""
_WHY_NOBODY_IS_BLAMED = (
    "A step's time includes waiting for other ranks, so it shows when the job slowed, but not who "
    "slowed it. StragglerCallback or a profiler trace of each rank can tell."
)
STEPS_FOR_A_VERDICT = 2 * (LONGEST_TRANSIENT + 1)


def analyse(timings: Timings, *, only_lasting: bool = False, first_row: int = 0) -> Diagnosis:
    """Diagnose the timings. With `only_lasting`, episodes that are over are left out.

    The rows before `first_row` are from an earlier launch, and only show what is normal.
    """
    measured = timings.seconds > 0
    if (steps := int(measured.any(axis=1).sum())) < FEWEST_STEPS:
        note = f"{steps} steps have timings, and a verdict takes {FEWEST_STEPS} or more."
        note = note if steps else "There are no timings."
        return Diagnosis(
            speed=dict.fromkeys(timings.ranks.tolist()),
            notes=(*timings.notes, note),
            timings=timings,
        )
    comparison = Comparison(timings)
    cases = _from_row(_cases(comparison), first_row, len(timings.steps))
    judged = measured.sum(axis=0) >= FEWEST_STEPS
    shown = [case for case in cases if not only_lasting or case.stop == len(timings.steps)]
    comparable = judged.sum() > 1 or (timings.includes_waiting and steps >= STEPS_FOR_A_VERDICT)
    return Diagnosis(
        findings=findings_of(shown, timings),
        change_points=_change_points(cases, timings, first_row),
        slowdown=_slowdown(cases, comparison, first_row) if cases or comparable else None,
        speed={} if timings.includes_waiting else _speeds(cases, timings, judged),
        notes=_notes(comparison, measured, judged),
        timings=timings,
    )


def _cases(comparison: Comparison) -> list[Case]:
    """All detectors' cases. Bad workers come first, and within each kind the worst case."""
    timings = comparison.timings
    cases = workers.slow_workers(comparison)
    cases += workers.slow_stages(comparison)
    for detector in (workers.collector_pauses, communication.late_ranks):
        named = {column for case in cases if case.bad_worker for column in case.columns}
        cases += detector(comparison, named)
    cases += communication.slow_links(timings)
    cases += imbalance.heavy_stage(comparison) + imbalance.uneven_work(comparison)
    cases = workers.merge_hosts(cases, timings.layout)
    cases.sort(key=lambda case: (not case.bad_worker, -case.level))
    return communication.with_waiting_ranks(cases, timings)


def _from_row(cases: list[Case], first: int, rows: int) -> list[Case]:
    """The part of each case that belongs to the launch which begins at row `first`."""
    if not first:
        return cases
    kept = []
    for case in cases:
        is_warm_up = first <= case.start < first + FEWEST_STEPS and not case.bad_worker
        is_warm_up &= case.stop < rows and case.stop <= first + LONGEST_WARM_UP
        cut = tuple(filter(None, (episode.from_row(first) for episode in case.episodes)))
        if cut and case.stop - first >= min(FEWEST_STEPS, rows - first) and not is_warm_up:
            kept.append(replace(case, episodes=cut))
    return kept


def _change_points(cases: list[Case], timings: Timings, first_row: int) -> tuple[int, ...]:
    rows = [row for case in cases for row in (case.start, case.stop)]
    rows += [row for case in cases for row, _ in case.episodes[0].levels[1:]]
    ordered = np.sort(
        [row for row in rows if max(first_row, 2) <= row < len(timings.steps)]
    ).astype(int)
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
    ranks, notes = comparison.timings.ranks, list(comparison.timings.notes)
    if not judged.all():
        notes.append(f"Too few timings to judge {name_ranks(ranks[~judged].tolist())}.")
    if missing := np.count_nonzero(~measured[:, judged]):
        notes.append(f"{missing:,} of {measured[:, judged].size:,} timings are missing.")
    lone = [columns[0] for columns in comparison.stages.values() if len(columns) == 1]
    if comparison.timings.includes_waiting:
        notes.append(_WHY_NOBODY_IS_BLAMED)
    elif lone:
        who = name_ranks(ranks[lone].tolist())
        notes.append(f"No peer does the same work as {who}, so only a change of pace would show.")
    return tuple(notes)


def _slowdown(cases: list[Case], comparison: Comparison, first_row: int) -> float:
    """The measured time over the time with every case removed. Both include the noise."""
    if not cases:
        return 1.0
    seconds = np.where(comparison.cost == comparison.cost, comparison.timings.seconds, 0)
    real = seconds.max(axis=1)
    stretch, of_all = np.zeros((2, len(real)))  # Overlapping delays do not add up.
    loads = {load.cause: load for load in comparison.loads}
    for case in cases:
        rows = slice(case.start, case.stop)
        if not case.in_own_work:
            stretch[rows] = np.maximum(stretch[rows], case.level)
        elif case.cause in loads:
            _share_work_evenly(seconds, loads[case.cause], comparison)
        elif case.cause is Cause.HEAVY_STAGE:
            _make_stages_equal(seconds, comparison)
        elif case.bad_worker or case.episodes[0].pauses:
            for episode in case.episodes:
                seconds[episode.slow_rows, episode.column] /= np.exp(_excess(episode, comparison))
        else:
            of_all[rows] = np.maximum(of_all[rows], _excess(case.episodes[0], comparison))
    real[:first_row] = seconds[:first_row] = 0
    return max(float(real @ np.exp(stretch) / (seconds.max(axis=1) @ np.exp(-of_all))), 1.0)


def _share_work_evenly(seconds: np.ndarray, load: Load, comparison: Comparison) -> None:
    work = np.exp(load.work())
    for columns in comparison.stages.values():
        seconds[:, columns] *= work[:, columns].mean(axis=1, keepdims=True) / work[:, columns]


def _make_stages_equal(seconds: np.ndarray, comparison: Comparison) -> None:
    usual = np.exp(robust.median(comparison.of_stages(comparison.cost), axis=0))
    scales = np.nan_to_num(np.nanmean(usual) / usual, nan=1.0)
    for columns, scale in zip(comparison.stages.values(), scales, strict=True):
        seconds[:, columns] *= scale


def _excess(episode: Episode, comparison: Comparison) -> np.ndarray:
    """The excess in each slow row: the pause's own, or else that of the row's level."""
    if episode.pauses:
        return np.fmax(comparison.excess[episode.slow_rows, episode.column], 0)
    rows, levels = np.array(episode.levels or [(episode.start, episode.level)]).T
    return levels[np.searchsorted(rows[1:], episode.slow_rows, side="right")]
