"""Chooses a schedule that absorbs slow links, after PipeMorph (NSDI 2026).

More warm-up passes ahead of a slow link give its transfers time to arrive. The search settles
the warm-up counts first, and then reorders single passes and transfers.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from paddle_qb.stragglers.plan.journey import Journey
from paddle_qb.stragglers.plan.pipeline import PASSES
from paddle_qb.stragglers.plan.schedule import (
    Orders,
    Schedule,
    StageTimes,
    alternating,
    beside_their_passes,
    graph_of,
    one_f_one_b,
    predict,
)

_BUDGET = 250_000  # operations replayed in each phase: about a second, and the same on any machine
_MOST_MOVES = 3000
_TEMPERATURE = 0.01  # a move that costs this share of the step is at first taken one time in e
_REACHES = (1, 2, 3, 5, 8, 13)  # how many neighbours a move passes
_WORTHWHILE = 0.999  # an irregular order must beat the regular one by more than rounding


def plan_schedule(
    times: StageTimes, micro_batches: int, *, max_in_flight: int | Sequence[int], overlap: bool
) -> Schedule:
    """The quickest schedule found in which no stage holds more than `max_in_flight` micro-batches.

    Wherever 1F1B fits that limit, the result is no slower than 1F1B.
    """
    stages = times.stages
    given = np.asarray(max_in_flight).tolist()
    limits = given if isinstance(given, list) else [given] * stages
    if len(limits) != stages or not all(isinstance(n, int) and n >= 1 for n in limits):
        raise ValueError(
            f"max_in_flight must be a whole number from 1, or {stages} of them: {max_in_flight}"
        )
    if micro_batches < 1:
        raise ValueError(f"micro_batches must be at least 1: {micro_batches}")
    # What a later stage holds, all earlier ones hold too.
    limits = list(accumulate((min(limit, micro_batches) for limit in limits), min))
    search = _Search(times, micro_batches, limits, overlap)
    best = search.best_warm_ups()
    usual = predict(one_f_one_b(stages, micro_batches), times, overlap=overlap)
    if all(held <= limit for held, limit in zip(usual.in_flight, limits, strict=True)):
        best = _quicker(usual, best)
    best = _quicker(best, search.reorder(best))
    return replace(best, orders=beside_their_passes(best.orders)) if overlap else best


def _quicker(simple: Schedule, other: Schedule) -> Schedule:
    return other if other.seconds < simple.seconds * _WORTHWHILE else simple


class _Search:
    def __init__(self, times: StageTimes, micro_batches: int, limits: list[int], overlap: bool):
        self.times, self.micro_batches = times, micro_batches
        self.limits, self.overlap = limits, overlap
        self.journey = Journey(micro_batches, limits)
        self.leg_of = {op: leg for leg, members in enumerate(self.journey.legs) for op in members}
        self.tries = max(8, _BUDGET // (len(self.leg_of) * micro_batches))

    def best_warm_ups(self) -> Schedule:
        """A descent from 1F1B's counts, and from those that would hide every delay."""
        usual = range(self.times.stages - 1, -1, -1)
        queue = [self._within_limits(counts) for counts in (usual, _ample_warm_ups(self.times))]
        tried: dict[tuple[int, ...], Schedule] = {}
        best = queue[0]
        while queue and len(tried) < self.tries:
            counts = queue.pop(0)
            if counts not in tried:
                tried[counts] = self._with_warm_ups(counts)
                if len(tried) == 1:
                    queue += self._near(counts)
                elif tried[counts].seconds < tried[best].seconds * _WORTHWHILE:
                    best, queue = counts, list(self._near(counts))
        return tried[best]

    def reorder(self, start: Schedule) -> Schedule:
        """The optimum where that is within reach. Else annealing, which moves one leg at a time."""
        if not self.overlap and (optimum := self.journey.best_blocking(self.times, 2 * _BUDGET)):
            return predict(optimum, self.times, overlap=False)
        rng, moves = random.Random(0), min(self.tries, _MOST_MOVES)
        legs = self._legs(start.orders, overlap=self.overlap, late=False)
        best = current = start
        mirrored = self.journey.mirrored
        for move in range(moves):
            if rng.random() < 0.5:
                changed = self._put_off(legs, rng)
            else:  # what is put off in the mirror is brought forward
                changed = mirrored(self._put_off(mirrored(legs), rng))
            schedule = self._predict(changed)
            heat = _TEMPERATURE * (1 - move / moves) * start.seconds
            if schedule.seconds <= current.seconds + heat * rng.expovariate(1):
                legs, current = changed, schedule
                best = min(best, current, key=lambda one: one.seconds)
        return best

    def _near(self, counts: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for change in (+1, -1):
            for stage in range(len(counts)):
                for changed in (range(stage + 1), [stage]):
                    yield self._within_limits(
                        [count + change * (s in changed) for s, count in enumerate(counts)]
                    )

    def _within_limits(self, counts: Sequence[int]) -> tuple[int, ...]:
        pairs = zip(counts, self.limits, strict=True)
        return tuple(accumulate((max(0, min(count, limit - 1)) for count, limit in pairs), min))

    def _with_warm_ups(self, counts: tuple[int, ...]) -> Schedule:
        orders = alternating(counts, self.micro_batches)
        if self.overlap:
            return predict(orders, self.times, overlap=True)
        # Blocking transfers need a place that suits both ends.
        placed = (self._legs(orders, overlap=True, late=late) for late in (True, False))
        return min(map(self._predict, placed), key=lambda schedule: schedule.seconds)

    def _legs(self, orders: Orders, *, overlap: bool, late: bool) -> list[int]:
        """The legs by start time. With `late`, a transfer stands just before the pass it feeds."""
        operations, graph = graph_of(orders, overlap=overlap)
        durations = [self.times.of(op) for op in operations]
        ends = graph.ends(durations)
        starts: list[list[float]] = [[] for _ in self.journey.legs]
        for op, *_ in graph.meetings:
            starts[self.leg_of[operations[op]]].append(ends[op] - durations[op])
        if late:
            starts = [starts[leg + len(ops) - 1] for leg, ops in enumerate(self.journey.legs)]
        timed = sorted((start, leg) for leg, times in enumerate(starts) for start in times)
        return self.journey.feasible([leg for _, leg in timed])

    def _put_off(self, legs: list[int], rng: random.Random) -> list[int]:
        source = rng.randrange(len(legs))
        while not (stages := self._occupied(legs[source])):
            source = rng.randrange(len(legs))
        target, to_pass = source, rng.choice(_REACHES)
        while to_pass and target < len(legs) - 1:
            target += 1
            to_pass -= legs[target] != legs[source] and bool(stages & self._occupied(legs[target]))
        passed = legs[source + 1 : target + 1]
        return self.journey.feasible([*legs[:source], *passed, legs[source], *legs[target + 1 :]])

    def _occupied(self, leg: int) -> set[int]:
        """The stages whose compute stream the leg takes up."""
        return {op.stage for op in self.journey.legs[leg] if op.kind in PASSES or not self.overlap}

    def _predict(self, legs: list[int]) -> Schedule:
        return predict(self.journey.orders(legs), self.times, overlap=self.overlap)


def _ample_warm_ups(times: StageTimes) -> list[int]:
    """A stage leads the next by as many micro-batches as fit into the round trip between them."""
    work = [sum(pair) for pair in zip(times.forward, times.backward, strict=True)]
    leads = [1 + math.ceil(2 * delay / max(work)) for delay in times.link_delays]
    return [sum(leads[stage:]) for stage in range(times.stages)]
