"""A schedule as one list of legs for the whole pipeline.

Every micro-batch makes the same journey, down the stages and back. A leg of it is a pass, or the
two ends of a transfer. Each stage follows its part of the list, so no two can wait for each other.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence

from paddle_qb.stragglers.plan.pipeline import BACKWARDS, FORWARDS, Kind, Operation
from paddle_qb.stragglers.plan.schedule import Orders, StageTimes

_Clocks = tuple[float, ...]  # when each stage is next free
_Beginnings = dict[_Clocks, tuple[int, ...]]  # to the legs that led there


class Journey:
    def __init__(self, micro_batches: int, limits: Sequence[int]):
        """`limits` [stages]: the most micro-batches in flight."""
        self.micro_batches, self.limits = micro_batches, limits
        stages = range(len(limits))
        self.legs: list[list[Operation]] = []
        for way in (FORWARDS, BACKWARDS):
            for stage in stages[:: way.hop]:
                self.legs.append([Operation(way.compute, stage)])
                if (peer := stage + way.hop) in stages:
                    self.legs.append([Operation(way.send, stage), Operation(way.recv, peer)])

    def can_run(self, leg: int, done: Sequence[int]) -> bool:
        """Whether a micro-batch has arrived and has room, once each leg has run `done` times."""
        kind, stage, _, _ = self.legs[leg][0]
        if kind is Kind.FORWARD and done[leg] - done[-1 - leg] >= self.limits[stage]:
            return False
        return done[leg] < (done[leg - 1] if leg else self.micro_batches)

    def feasible(self, legs: list[int]) -> list[int]:
        """The same legs, each held back until it can run."""
        done = [0] * len(self.legs)
        ordered: list[int] = []
        held: list[int] = []
        for leg in legs:
            held.append(leg)
            while (ready := next((one for one in held if self.can_run(one, done)), -1)) >= 0:
                held.remove(ready)
                ordered.append(ready)
                done[ready] += 1
        return ordered

    def mirrored(self, legs: list[int]) -> list[int]:
        """Run backwards, a schedule is a schedule again."""
        return [len(self.legs) - 1 - leg for leg in reversed(legs)]

    def orders(self, legs: Sequence[int]) -> Orders:
        orders: list[list[Kind]] = [[] for _ in self.limits]
        for leg in legs:
            for operation in self.legs[leg]:
                orders[operation.stage].append(operation.kind)
        return tuple(map(tuple, orders))

    def best_blocking(self, times: StageTimes, budget: int) -> Orders | None:
        """The optimum with blocking transfers, or None if it takes more than `budget` steps.

        Of two beginnings that did the same work, one that is ahead on every stage stands for both.
        """
        by_work: dict[tuple[int, ...], _Beginnings] = {
            (0,) * len(self.legs): {(0.0,) * times.stages: ()}
        }
        for _ in range(len(self.legs) * self.micro_batches):
            budget -= len(self.legs) * sum(map(len, by_work.values()))
            if budget < 0:
                return None
            longer: dict[tuple[int, ...], _Beginnings] = defaultdict(dict)
            for done, beginnings in by_work.items():
                for leg in (leg for leg in range(len(done)) if self.can_run(leg, done)):
                    then = longer[(*done[:leg], done[leg] + 1, *done[leg + 1 :])]
                    for clocks, legs in beginnings.items():
                        then[self._after(leg, clocks, times)] = (*legs, leg)
            by_work = {done: _not_behind(beginnings) for done, beginnings in longer.items()}
        (finished,) = by_work.values()
        return self.orders(finished[min(finished, key=max)])

    def _after(self, leg: int, clocks: _Clocks, times: StageTimes) -> _Clocks:
        stages = [operation.stage for operation in self.legs[leg]]
        end = max(clocks[stage] for stage in stages) + times.of(self.legs[leg][0])
        return tuple(end if stage in stages else clock for stage, clock in enumerate(clocks))


def _not_behind(beginnings: _Beginnings) -> _Beginnings:
    kept: _Beginnings = {}
    for clocks in sorted(beginnings):
        if not any(all(map(operator.le, other, clocks)) for other in kept):
            kept[clocks] = beginnings[clocks]
    return kept
