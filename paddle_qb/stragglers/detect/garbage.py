"""Finds collector pauses that are too rare, or too scattered over ranks, to make a rank slow."""

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.case import Case, on_columns
from paddle_qb.stragglers.detect.causes import duration
from paddle_qb.stragglers.detect.episodes import Episode
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.peers import Comparison

_FEWEST_PAUSES = 3
_LEAST_COST = 0.03


def collector_pauses(comparison: Comparison, named: set[int]) -> list[Case]:
    """Of the columns that are not `named` already. Pauses of all at once stall nobody."""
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
    culprits = np.flatnonzero(costly & frequent)
    if len(culprits) and 2 * len(culprits) <= alone.shape[1]:
        return [_case(alone, step, np.array([column]), blamed=True) for column in culprits]
    stalls = alone.max(axis=1)
    # One pause on each of a few ranks is the collector's ordinary work after start-up.
    if stalls.mean() >= _LEAST_COST and np.count_nonzero(stalls) >= 2 * _FEWEST_PAUSES:
        return [_case(alone, step, pausing, blamed=False)]
    return []


def _case(alone: np.ndarray, step: float, columns: np.ndarray, *, blamed: bool) -> Case:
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
