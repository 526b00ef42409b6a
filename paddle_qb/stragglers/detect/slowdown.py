"""What the findings cost together. A step lasts as long as its slowest rank."""

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.case import Case
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.workload import Load


def slowdown(cases: list[Case], comparison: Comparison) -> float:
    """The steps' time as measured, over their time with each case undone. Noise is in both."""
    if not cases:
        return 1.0
    seconds = np.where(comparison.cost == comparison.cost, comparison.timings.seconds, 0)
    real = seconds.max(axis=1)
    stretch = np.ones(len(real))
    loads = {load.cause: load for load in comparison.loads}
    for case in cases:
        if not case.in_own_work:
            rows = slice(case.start, case.stop)
            stretch[rows] = np.maximum(stretch[rows], np.exp(case.level))
        elif case.cause in loads:
            _share_work_evenly(seconds, loads[case.cause], comparison)
        elif case.cause is Cause.HEAVY_STAGE:
            _make_stages_equal(seconds, comparison)
        else:
            _restore_pace(seconds, case, comparison)
    return max(float((real * stretch).sum() / seconds.max(axis=1).sum()), 1.0)


def _share_work_evenly(seconds: np.ndarray, load: Load, comparison: Comparison) -> None:
    work = np.exp(load.work())
    for columns in comparison.stages.values():
        seconds[:, columns] *= work[:, columns].mean(axis=1, keepdims=True) / work[:, columns]


def _make_stages_equal(seconds: np.ndarray, comparison: Comparison) -> None:
    usual = np.exp(robust.median(comparison.of_stages(comparison.cost), axis=0))
    scales = np.nan_to_num(np.nanmean(usual) / usual, nan=1.0)
    for columns, scale in zip(comparison.stages.values(), scales, strict=True):
        seconds[:, columns] *= scale


def _restore_pace(seconds: np.ndarray, case: Case, comparison: Comparison) -> None:
    for episode in case.episodes:
        cells = episode.slow_rows, episode.column
        uneven = episode.pauses or (episode.shifts and comparison.slow[cells].all())
        excess = np.fmax(comparison.excess[cells], 0) if uneven else episode.level
        seconds[cells] /= np.exp(excess)
