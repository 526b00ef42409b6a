"""Finds work that is shared out unevenly. The ranks that got more of it are not at fault."""

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.episodes import Episode, find_episodes
from paddle_qb.stragglers.detect.findings import Case, Cause, duration, on_columns
from paddle_qb.stragglers.detect.peers import Comparison, Load

_UNEVEN = np.log(1.1)
_WHAT = {Cause.UNEVEN_TOKENS: "tokens", Cause.UNEVEN_EXPERTS: "expert load"}


def heavy_stage(comparison: Comparison) -> list[Case]:
    """The heaviest stage sets a pipeline's pace; the case's level is its time over the mean."""
    if len(comparison.stages) < 2:
        return []
    seconds = np.exp(robust.median(comparison.of_stages(comparison.cost), axis=0))
    if (seconds == seconds).sum() < 2:
        return []
    heaviest = int(np.nanargmax(seconds))
    others = robust.typical(np.delete(seconds, heaviest))
    level = float(np.log(seconds[heaviest] / np.nanmean(seconds)))
    if max(level, np.log(seconds[heaviest] / others)) < _UNEVEN:
        return []
    stage, columns = list(comparison.stages.items())[heaviest]
    evidence = f"It takes {duration(seconds[heaviest])} a step, other stages {duration(others)}."
    if len(columns) == 1:
        evidence += " It has one rank, so the evidence cannot tell that from a slow machine."
    episodes = on_columns(_whole_run(comparison, level), columns)
    return [Case(episodes=episodes, cause=Cause.HEAVY_STAGE, evidence=evidence, stage=stage)]


def uneven_work(comparison: Comparison) -> list[Case]:
    return [case for load in comparison.loads for case in _uneven(comparison, load)]


def _uneven(comparison: Comparison, load: Load) -> list[Case]:
    work, what = load.work(), _WHAT[load.cause]
    if not (np.ptp(work, axis=1) > _UNEVEN).any():
        return []
    extra = work - comparison.of_peers(work)
    if episodes := [episode for episode in find_episodes(extra) if episode.level > _UNEVEN]:
        episodes.sort(key=lambda episode: episode.stop - episode.start)
        longest = {episode.column: episode for episode in episodes}
        evidence = f"More {what} than peers have, and not a slow machine, takes the extra time."
        return [Case(episodes=tuple(longest.values()), cause=load.cause, evidence=evidence)]
    if (level := robust.typical(np.fmax.reduce(extra, axis=1))) > _UNEVEN:
        evidence = f"Each step waits for whichever rank has the most {what}."
        everyone = on_columns(_whole_run(comparison, level), range(work.shape[1]))
        return [Case(episodes=everyone, cause=load.cause, evidence=evidence)]
    return []


def _whole_run(comparison: Comparison, level: float) -> Episode:
    return Episode(0, 0, len(comparison.cost), level, level)
