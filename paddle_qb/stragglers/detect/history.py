"""Compares each stage with its own past, which shows what peers cannot: that most slowed."""

from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.case import Case, gather_coinciding, on_columns
from paddle_qb.stragglers.detect.causes import explain
from paddle_qb.stragglers.detect.episodes import HICCUP, SMALLEST, Episode, find_episodes
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.peers import Comparison

_STEPS_OF_HISTORY = 200


def slow_stages(comparison: Comparison) -> list[Case]:
    """All ranks that slow together are nobody's fault; if some did not, the rest are to blame."""
    series = comparison.of_stages(comparison.cost)
    for load in comparison.loads:
        series -= load.doubt(_since_the_start(comparison.of_stages(load.amount)))
    rises = [
        Case(episodes=(episode,), cause=Cause.UNKNOWN, evidence="")
        for episode in rises_over_the_past(series)
    ]
    cases: list[Case] = []
    for together in gather_coinciding(rises):
        cases += _blame(comparison, [case.episodes[0] for case in together])
    return cases


def rises_over_the_past(series: np.ndarray) -> list[Episode]:
    """The episodes in which a column of logarithms [S,N] lies above where it lay before."""
    episodes: list[Episode] = []
    for episode in find_episodes(_since_the_start(series)):
        column = series[:, episode.column]
        past, during = column[_rows_before(episode, episodes)], column[episode.start : episode.stop]
        if len(past) < HICCUP - 1:
            continue
        rise = robust.typical(during) - robust.typical(past)
        if rise > np.fmax(1.2 * SMALLEST, 4 * _error_of_change(past[:, None], during[:, None])):
            episodes.append(episode.at_level(rise))
    return episodes


def _error_of_change(before: np.ndarray, during: np.ndarray) -> float:
    """The standard error of the difference of two medians. A short past is a poor measure too."""
    noise = robust.typical(robust.noise(np.concatenate([before, during])))
    return 1.25 * noise * (1 / len(before) + 1 / len(during)) ** 0.5


def _since_the_start(series: np.ndarray) -> np.ndarray:
    """Over the first steps' level, or that of the next few if warm-up made the first ones high."""
    width = min(max(len(series) // 4, HICCUP - 1), 16)
    starts = range(0, min(max(len(series) // 2, 1), 3 * width), width)
    blocks = np.stack([robust.median(series[row : row + width], axis=0) for row in starts])
    lowest = np.fmin.reduce(blocks, axis=0)
    return series - robust.median(np.where(blocks < lowest + SMALLEST, blocks, np.nan), axis=0)


def _rows_before(episode: Episode, earlier: list[Episode]) -> np.ndarray:
    normal = np.ones(episode.start, bool)
    for other in earlier:
        if other.column == episode.column:
            normal[other.start : other.stop] = False
    return np.flatnonzero(normal)[-_STEPS_OF_HISTORY:]


def _blame(comparison: Comparison, rises: list[Episode]) -> list[Case]:
    """`rises` are by stage, and coincide."""
    timings = comparison.timings
    rise = max(rises, key=lambda episode: episode.level)
    during, before = np.arange(rise.start, rise.stop), _rows_before(rise, [])
    change = robust.median(comparison.cost[during], 0) - robust.median(comparison.cost[before], 0)
    stages = list(comparison.stages.values())
    suspects = np.concatenate([stages[episode.column] for episode in rises])
    rose = suspects[change[suspects] > rise.level / 2]
    if not len(rose):
        return []
    error = _error_of_change(comparison.cost[before], comparison.cost[during])
    if _some_kept_their_pace(change, error, rise.level):
        named = comparison.slow[during].mean(axis=0) > 0.5
        return [
            _one_rank(comparison, replace(rise, column=column).at_level(change[column]), before)
            for column in rose[~named[rose]].tolist()
        ]
    everyone = np.flatnonzero(change == change)
    cause, why = explain(timings, np.ix_(during, rose), np.ix_(before, rose))
    evidence = f"All ranks slowed down together, so no one of them is to blame. {why}"
    return [Case(episodes=on_columns(rise, everyone), cause=cause, evidence=evidence)]


def _some_kept_their_pace(change: np.ndarray, error: float, rise: float) -> bool:
    """Beyond what noise would make of the luckiest rank."""
    luck = error * (np.sqrt(2 * np.log(len(change))) + 2)
    return bool((change < min(rise / 3, rise - luck)).any())


def _one_rank(comparison: Comparison, episode: Episode, before: np.ndarray) -> Case:
    slow, normal = (
        np.ix_(rows, np.array([episode.column])) for rows in (episode.slow_rows, before)
    )
    cause, why = explain(comparison.timings, slow, normal)
    evidence = f"Its own work takes longer than it did, while other ranks kept their pace. {why}"
    return Case(episodes=(episode,), cause=cause, evidence=evidence, bad_worker=True)
