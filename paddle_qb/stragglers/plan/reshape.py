"""Chooses a schedule that absorbs slow links, after PipeMorph (NSDI 2026).

More warm-up passes ahead of a slow link give its transfers time to arrive. The search settles
the warm-up counts first, and then reorders single passes and transfers.
"""

import math
import operator
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from paddle_qb.stragglers.pipeline import BACKWARDS, FORWARDS, PASSES, Kind, Operation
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

# Operations replayed in each phase. It takes about a second, and gives the same result anywhere.
_BUDGET = 250_000
_FEWEST_MOVES, _MOST_MOVES = 30, 3000  # fewer would not improve a long schedule
# At first, a move that costs this share of the step is accepted with probability 1/e.
_TEMPERATURE = 0.01
_REACHES = (1, 2, 3, 5, 8, 13)  # how many neighbours a move passes
_WORTHWHILE = 0.999  # an irregular order must beat the regular one by more than rounding
_Clocks = tuple[float, ...]  # when each stage is next free
_Prefixes = dict[_Clocks, tuple[int, ...]]  # maps the clocks to the ops that led to them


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
    # A micro-batch that a later stage holds is also held by all earlier stages.
    limits = list(accumulate((min(limit, micro_batches) for limit in limits), min))
    search = ScheduleSearch(times, micro_batches, limits, overlap)
    best = search.best_warm_ups()
    usual = predict(one_f_one_b(stages, micro_batches), times, overlap=overlap)
    if all(held <= limit for held, limit in zip(usual.in_flight, limits, strict=True)):
        best = _quicker(usual, best)
    best = _quicker(best, search.reorder(best))
    return replace(best, orders=beside_their_passes(best.orders)) if overlap else best


def _quicker(simple: Schedule, other: Schedule) -> Schedule:
    return other if other.seconds < simple.seconds * _WORTHWHILE else simple


class ScheduleSearch:
    """Holds a schedule as one list of ops for the whole pipeline.

    Every micro-batch runs the same `ops`, down the stages and back: a pass, or both ends of a
    transfer. Each stage follows its part of the list, so no two can wait for each other.
    """

    def __init__(self, times: StageTimes, micro_batches: int, limits: list[int], overlap: bool):
        self.times, self.micro_batches = times, micro_batches
        self.limits, self.overlap = limits, overlap
        stages = range(times.stages)
        self.ops: list[list[Operation]] = []
        for way in (FORWARDS, BACKWARDS):
            for stage in stages[:: way.hop]:
                self.ops.append([Operation(way.compute, stage)])
                if (peer := stage + way.hop) in stages:
                    self.ops.append([Operation(way.send, stage), Operation(way.recv, peer)])
        self.op_of = {end: op for op, ends in enumerate(self.ops) for end in ends}
        self.durations = [times.of(ends[0]) for ends in self.ops]
        self.occupied = [
            {end.stage for end in ends if end.kind in PASSES or not overlap} for ends in self.ops
        ]
        """The stages whose compute stream each op takes up."""
        self.room = [
            limits[end.stage] if end.kind is Kind.FORWARD else math.inf for end, *_ in self.ops
        ]
        self.tries = max(2, _BUDGET // (len(self.op_of) * micro_batches))

    def best_warm_ups(self) -> Schedule:
        """Search locally, from 1F1B's counts and from those that would hide every delay."""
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
        """Find the optimum if the budget allows. Otherwise anneal, moving one op at a time."""
        if not self.overlap and (optimum := self._best_blocking(2 * _BUDGET)):
            return self._predict(optimum)
        if self.tries < _FEWEST_MOVES:
            return start
        rng, moves = random.Random(0), min(self.tries, _MOST_MOVES)
        best = current = (start.seconds, self._in_order(self._starts(start.orders, self.overlap)))
        for move in range(moves):
            if rng.random() < 0.5:
                changed = self._put_off(current[1], rng)
            else:  # to delay an op in the mirrored schedule is to bring it forward
                changed = self._mirrored(self._put_off(self._mirrored(current[1]), rng))
            temperature = _TEMPERATURE * (1 - move / moves) * start.seconds
            if (seconds := self._seconds(changed)) <= current[0] + temperature * rng.expovariate(1):
                current = (seconds, changed)
                best = min(best, current, key=lambda scored: scored[0])
        return self._predict(best[1])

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
        # A blocking transfer must suit both ends. We try it just before the pass that it feeds, and
        # as soon as it can go.
        early = self._starts(orders, overlap=True)
        late = [early[op + len(ends) - 1] for op, ends in enumerate(self.ops)]
        return self._predict(min(self._in_order(late), self._in_order(early), key=self._seconds))

    def _starts(self, orders: Orders, overlap: bool) -> list[list[float]]:
        """The start time of each op, for each micro-batch."""
        operations, graph = graph_of(orders, overlap=overlap)
        ends = graph.ends([self.times.of(operation) for operation in operations])
        starts: list[list[float]] = [[] for _ in self.ops]
        for first, *_ in graph.sync_groups:
            op = self.op_of[operations[first]]
            starts[op].append(ends[first] - self.durations[op])
        return starts

    def _in_order(self, starts: list[list[float]]) -> list[int]:
        timed = sorted((start, op) for op, times in enumerate(starts) for start in times)
        return self._feasible([op for _, op in timed])

    def _seconds(self, ops: Sequence[int]) -> float:
        """The same time as `predict` gives.

        The list is in dependency order, so no graph is needed.
        """
        clocks = [0.0] * self.times.stages
        ends = [[0.0] for _ in self.ops]
        for op in ops:
            end = max(ends[op][-1], ends[op - 1][len(ends[op])] if op else 0.0)
            for stage in self.occupied[op]:
                end = max(end, clocks[stage])
            ends[op].append(end := end + self.durations[op])
            for stage in self.occupied[op]:
                clocks[stage] = end
        return ends[-1][-1]

    def _put_off(self, ops: list[int], rng: random.Random) -> list[int]:
        source = rng.randrange(len(ops))
        while not (stages := self.occupied[ops[source]]):
            source = rng.randrange(len(ops))
        target, to_pass = source, rng.choice(_REACHES)
        while to_pass and target < len(ops) - 1:
            target += 1
            to_pass -= ops[target] != ops[source] and bool(stages & self.occupied[ops[target]])
        passed = ops[source + 1 : target + 1]
        return self._feasible([*ops[:source], *passed, ops[source], *ops[target + 1 :]])

    def _predict(self, ops: Sequence[int]) -> Schedule:
        orders: list[list[Kind]] = [[] for _ in self.limits]
        for operation in (operation for op in ops for operation in self.ops[op]):
            orders[operation.stage].append(operation.kind)
        return Schedule(tuple(map(tuple, orders)), self.overlap, self._seconds(ops))

    def _can_run(self, op: int, done: Sequence[int]) -> bool:
        """Whether a micro-batch has arrived and has room, once each op has run `done` times."""
        arrived = done[op - 1] if op else self.micro_batches
        return done[op] < arrived and done[op] - done[-1 - op] < self.room[op]

    def _feasible(self, ops: list[int]) -> list[int]:
        """The same ops, each held back until it can run."""
        done = [0] * len(self.ops)
        ordered: list[int] = []
        held: list[int] = []
        for op in ops:
            ready = op if self._can_run(op, done) else None
            held.append(op)
            while ready is not None:
                held.remove(ready)
                ordered.append(ready)
                done[ready] += 1
                ready = (
                    next((one for one in held if self._can_run(one, done)), None) if held else None
                )
        return ordered

    def _mirrored(self, ops: list[int]) -> list[int]:
        """Reverse the schedule in time, which gives another valid schedule."""
        return [len(self.ops) - 1 - op for op in reversed(ops)]

    def _best_blocking(self, budget: int) -> Sequence[int] | None:
        """The optimum with blocking transfers, or None if it takes more than `budget` steps.

        If two prefixes did the same work and one is behind on every stage, it is dropped.
        """
        by_work: dict[tuple[int, ...], _Prefixes] = {
            (0,) * len(self.ops): {(0.0,) * self.times.stages: ()}
        }
        for _ in range(len(self.ops) * self.micro_batches):
            budget -= len(self.ops) * sum(map(len, by_work.values()))
            if budget < 0:
                return None
            longer: dict[tuple[int, ...], _Prefixes] = defaultdict(dict)
            for done, prefixes in by_work.items():
                for op in (op for op in range(len(done)) if self._can_run(op, done)):
                    then = longer[(*done[:op], done[op] + 1, *done[op + 1 :])]
                    for clocks, ops in prefixes.items():
                        then[self._after(op, clocks)] = (*ops, op)
            by_work = {done: _not_behind(prefixes) for done, prefixes in longer.items()}
        (finished,) = by_work.values()
        return finished[min(finished, key=max)]

    def _after(self, op: int, clocks: _Clocks) -> _Clocks:
        stages = self.occupied[op]
        end = max(clocks[stage] for stage in stages) + self.durations[op]
        return tuple(end if stage in stages else clock for stage, clock in enumerate(clocks))


def _ample_warm_ups(times: StageTimes) -> list[int]:
    """A stage leads the next by as many micro-batches as fit into the round trip between them."""
    work = [sum(pair) for pair in zip(times.forward, times.backward, strict=True)]
    leads = [1 + math.ceil(2 * delay / max(work)) for delay in times.link_delays]
    return [sum(leads[stage:]) for stage in range(times.stages)]


def _not_behind(prefixes: _Prefixes) -> _Prefixes:
    kept: _Prefixes = {}
    for clocks in sorted(prefixes):
        if not any(all(map(operator.le, other, clocks)) for other in kept):
            kept[clocks] = prefixes[clocks]
    return kept
