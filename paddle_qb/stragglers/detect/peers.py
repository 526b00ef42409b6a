"""Compares each rank with its peers: the ranks of its stage, scaled to the same work.

Time is seldom proportional to tokens or expert load, so the share that grows with each is learnt
from the run.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.episodes import Episode
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.timings import Timings

_MOST_SAMPLES = 200_000
_CURVATURE = 0.04


@dataclass(frozen=True)
class WorkShare:
    """The part of the time that grows with an amount of work: the best guess, and its range."""

    best: float
    least: float
    most: float


_UNLEARNT = {
    Cause.UNEVEN_TOKENS: WorkShare(1.0, 0.65, 1.0),
    Cause.UNEVEN_EXPERTS: WorkShare(0.5, 0.0, 1.0),
}


@dataclass(frozen=True, eq=False)
class Load:
    """One kind of work."""

    cause: Cause
    amount: np.ndarray
    """[S,R]: the logarithm of the amount over its stage's usual one."""
    share: WorkShare

    def work(self) -> np.ndarray:
        """The logarithm of the time that the amount should take, over the usual time."""
        if self.share.best >= 1:
            return self.share.best * self.amount
        return np.log1p(self.share.best * np.expm1(self.amount))

    def tolerance(self, difference: np.ndarray) -> np.ndarray:
        """How much `work` may underestimate the time of an amount `difference` above usual."""
        over, under = self.share.most - self.share.best, self.share.least - self.share.best
        return np.maximum(over * difference, under * difference) + _CURVATURE * difference**2


def learn_loads(timings: Timings, log_seconds: np.ndarray) -> list[Load]:
    """The kinds of work that were measured and that vary."""
    stages = list(timings.layout.stages().values())
    amounts = {
        Cause.UNEVEN_TOKENS: _relative(timings.tokens, stages),
        Cause.UNEVEN_EXPERTS: _relative(timings.expert_load, stages),
    }
    loads = {
        cause: Load(cause, amount, _UNLEARNT[cause])
        for cause, amount in amounts.items()
        if amount is not None and np.abs(amount).max() > 0.01
    }
    for cause in [*loads] * len(loads):  # Two kinds are fitted in turn, twice.
        rest = log_seconds - sum(load.work() for load in loads.values() if load.cause != cause)
        amount = loads[cause].amount
        share = _from_step_to_step(rest, amount) or _from_rank_to_rank(rest, amount, stages)
        loads[cause] = Load(cause, amount, share or _UNLEARNT[cause])
    return list(loads.values())


def _relative(amounts: np.ndarray | None, stages: list[np.ndarray]) -> np.ndarray | None:
    """A missing amount is taken to be the rank's usual one, or else its stage's."""
    if amounts is None or not (amounts != amounts.flat[0]).any():
        return None
    logs = robust.log_of_positive(amounts)
    usual = robust.median(logs, axis=0)
    logs = np.where(logs == logs, logs, usual)
    for columns in stages:
        logs[:, columns] -= robust.typical(usual[columns])
    return np.where(logs == logs, logs, 0)


def _from_step_to_step(log_seconds: np.ndarray, amount: np.ndarray) -> WorkShare | None:
    """Fit the share to changes between steps.

    A slow machine does not bias this, as it stays slow.
    """
    some = slice(None, None, max(1, amount.size // _MOST_SAMPLES))
    rise, run = (np.diff(values[:, some], axis=0).ravel() for values in (log_seconds, amount))
    return _slope(rise, run, fewest=8)


def _from_rank_to_rank(
    log_seconds: np.ndarray, amount: np.ndarray, stages: list[np.ndarray]
) -> WorkShare | None:
    rise, run = robust.median(log_seconds, axis=0), robust.median(amount, axis=0)
    for columns in stages:
        rise[columns] -= robust.typical(rise[columns])
    return _slope(rise, run, fewest=4)


def _slope(rise: np.ndarray, run: np.ndarray, *, fewest: int) -> WorkShare | None:
    """The median slope of the pairs that differ most. None if it is too uncertain."""
    length = np.where((np.abs(run) > 0.01) & (rise == rise), np.abs(run), np.nan)
    informative = length >= robust.typical(length) / 2
    slopes = rise[informative] / run[informative]
    if len(slopes) < fewest:
        return None
    error = 3 * robust.spread(slopes) / len(slopes) ** 0.5
    best = float(np.clip(robust.typical(slopes), 0, 2))
    return WorkShare(best, best - error, best + error) if error < 0.25 else None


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
        """The cells that are left out of their peers' medians."""
        self.excess = self.cost - self.of_peers(self.cost)

    def set_aside(self, episodes: Iterable[Episode]) -> None:
        """Compare again with only the healthy cells, as slow ranks move a small stage's median."""
        self.slow[:] = False
        for episode in episodes:
            self.slow[episode.slow_rows, episode.column] = True
        self.excess = self.cost - self.of_peers(np.where(self.slow, np.nan, self.cost))

    def sure_excess(self) -> np.ndarray:
        """The excess that no error in scaling the ranks to equal work could explain."""
        return self.excess - self._tolerance if self.loads else self.excess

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
    def _tolerance(self) -> np.ndarray:
        tolerances = [
            load.tolerance(load.amount - self.of_peers(load.amount)) for load in self.loads
        ]
        return sum(tolerances[1:], tolerances[0])
