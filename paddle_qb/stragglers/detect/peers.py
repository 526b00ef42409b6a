"""Compares each rank with its peers: the ranks of its stage, scaled to the same work."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.episodes import Episode
from paddle_qb.stragglers.detect.timings import Timings
from paddle_qb.stragglers.detect.workload import learn_loads


class Comparison:
    """Arrays are [S,R] logarithms, so a difference of 0.1 is about 10%."""

    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self.stages = timings.layout.stages()
        log_seconds = robust.log_of_positive(timings.seconds)
        self.loads = learn_loads(timings, log_seconds)
        self.cost = log_seconds - sum(load.work() for load in self.loads)
        """The time that the usual work would have taken."""
        self.slow = np.zeros(self.cost.shape, bool)
        """The cells that are no measure for others."""
        self.excess = self.cost - self.of_peers(self.cost)

    def set_aside(self, episodes: Iterable[Episode]) -> None:
        """Compare afresh, against the healthy alone: in a small stage the slow move the median."""
        self.slow[:] = False
        for episode in episodes:
            self.slow[episode.slow_rows, episode.column] = True
        self.excess = self.cost - self.of_peers(np.where(self.slow, np.nan, self.cost))

    def sure_excess(self) -> np.ndarray:
        """The excess that remains when a rank with other work gets the benefit of the doubt."""
        return self.excess - self._doubt if self.loads else self.excess

    def of_peers(self, values: np.ndarray) -> np.ndarray:
        """For each cell, the median of the same step on the other ranks of its stage."""
        if len(self.stages) == 1:
            return robust.median_of_others(values)
        medians = np.empty_like(values)
        for columns in self.stages.values():
            medians[:, columns] = robust.median_of_others(values[:, columns])
        return medians

    def of_stages(self, values: np.ndarray) -> np.ndarray:
        """[S,R] -> [S, stages]: the median of each stage's healthy ranks."""
        healthy = np.where(self.slow, np.nan, values)
        medians = [robust.median(healthy[:, columns], axis=1) for columns in self.stages.values()]
        return np.stack(medians, axis=1)

    def peers_of(self, column: int) -> np.ndarray:
        columns = self.stages[int(self.timings.layout.stage[column])]
        return columns[columns != column]

    @cached_property
    def _doubt(self) -> np.ndarray:
        doubts = [load.doubt(load.amount - self.of_peers(load.amount)) for load in self.loads]
        return sum(doubts[1:], doubts[0])
