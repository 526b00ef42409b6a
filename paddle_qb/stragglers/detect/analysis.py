"""Runs every detector on a table of timings and sums up, for a whole run or while it goes on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect import communication, imbalance, robust, workers
from paddle_qb.stragglers.detect.corruption import first_of_each
from paddle_qb.stragglers.detect.episodes import FEWEST_STEPS, HICCUP, Episode
from paddle_qb.stragglers.detect.findings import Case, Cause, Diagnosis, Finding, findings_of
from paddle_qb.stragglers.detect.peers import Comparison, Load
from paddle_qb.stragglers.detect.timings import Timings, concatenate

_SAME_CHANGE = 3
"""Changes so few steps apart are one."""
_NOT_WHO = (
    "A step's time includes waiting for other ranks, so it shows when the job slowed, but not who "
    "slowed it. StragglerCallback or a profiler trace of each rank can tell."
)
FIRST_STEPS = 32
"""Kept for good, as the measure of how fast the job once was."""
RECENT_STEPS = 128
STEPS_FOR_A_VERDICT = 2 * (HICCUP + 1)


def analyse(timings: Timings, *, only_lasting: bool = False) -> Diagnosis:
    """With `only_lasting`, the findings leave out the episodes that are over."""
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
    cases = _cases(comparison)
    judged = measured.sum(axis=0) >= FEWEST_STEPS
    shown = [case for case in cases if not only_lasting or case.stop == len(timings.steps)]
    comparable = judged.sum() > 1 or (timings.includes_waiting and steps >= STEPS_FOR_A_VERDICT)
    return Diagnosis(
        findings=findings_of(shown, timings),
        change_points=_change_points(cases, timings),
        slowdown=_slowdown(cases, comparison) if cases or comparable else None,
        speed={} if timings.includes_waiting else _speeds(cases, timings, judged),
        notes=_notes(comparison, measured, judged),
        timings=timings,
    )


def _cases(comparison: Comparison) -> list[Case]:
    """Bad workers first, and the worst first."""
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
    return communication.with_victims(cases, timings)


def _change_points(cases: list[Case], timings: Timings) -> tuple[int, ...]:
    rows = [row for case in cases for row in (case.start, case.stop)]
    rows += [row for case in cases for row, _ in case.episodes[0].levels[1:]]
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
    ranks, notes = comparison.timings.ranks, list(comparison.timings.notes)
    if not judged.all():
        notes.append(f"Too few timings to judge {name_ranks(ranks[~judged].tolist())}.")
    if missing := np.count_nonzero(~measured[:, judged]):
        notes.append(f"{missing:,} of {measured[:, judged].size:,} timings are missing.")
    lone = [columns[0] for columns in comparison.stages.values() if len(columns) == 1]
    if comparison.timings.includes_waiting:
        notes.append(_NOT_WHO)
    elif lone:
        who = name_ranks(ranks[lone].tolist())
        notes.append(f"No peer does the same work as {who}, so only a change of pace would show.")
    return tuple(notes)


def _slowdown(cases: list[Case], comparison: Comparison) -> float:
    """The steps' time as measured, over their time with each case undone. Noise is in both."""
    if not cases:
        return 1.0
    seconds = np.where(comparison.cost == comparison.cost, comparison.timings.seconds, 0)
    real = seconds.max(axis=1)
    stretch, of_all = np.zeros((2, len(real)))  # Cases that overlap here tell of one delay.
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
    """For each slow row: a pause's own excess, or else that of the level that the row is at."""
    if episode.pauses:
        return np.fmax(comparison.excess[episode.slow_rows, episode.column], 0)
    rows, levels = np.array(episode.levels or [(episode.start, episode.level)]).T
    return levels[np.searchsorted(rows[1:], episode.slow_rows, side="right")]


class Monitor:
    def __init__(self) -> None:
        self._window: Timings | None = None
        self._corruption: list[Finding] = []
        self._current: tuple[Finding, ...] = ()

    def update(self, timings: Timings, corruption: Sequence[Finding] = ()) -> Diagnosis:
        """Take the latest steps. The diagnosis holds only the findings that still last."""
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
        """It may have slid out of the window."""
        onsets = [old.first_step for old in self._current if is_same(old, finding)]
        return replace(finding, first_step=min([finding.first_step, *onsets]))


def is_same(one: Finding, other: Finding) -> bool:
    """Whether two gathers' findings tell of one thing. A bad worker's cause may get clearer."""
    same_kind = one.cause is other.cause or (one.bad_worker and None not in (one.size, other.size))
    return same_kind and one.ranks == other.ranks and one.bad_worker == other.bad_worker
