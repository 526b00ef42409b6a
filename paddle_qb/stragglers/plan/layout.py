"""Searches where tensor-parallel groups of known pace go, and how many layers each stage gets."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paddle_qb.stragglers.plan.deal import dealt_seconds, pipeline_seconds
from paddle_qb.stragglers.plan.job import Job

_ROUNDS = 40
_BUDGET = 2_500_000  # operations replayed in a round: the same search on any machine
_MOST_MOVES = 60  # of each sort, from one layout


class Layout(NamedTuple):
    pace: np.ndarray  # [replicas, stages]: the slowness of the group in each place
    layers: np.ndarray  # [stages]

    @property
    def key(self) -> bytes:
        """The same for layouts that differ only in the order of their replicas."""
        return self.pace[np.lexsort(self.pace.T)].tobytes() + self.layers.tobytes()


def max_layers(job: Job) -> np.ndarray:
    """[stages]. Raises a ValueError if no split fits the memory."""
    total = sum(job.layers)
    if job.memory is None:
        return np.full(job.stages, total)
    most = job.memory.max_layers(job.stages)
    if most.min() < 1 or most.sum() < total:
        raise ValueError(
            f"{total} layers do not fit a memory limit of {job.memory.limit:g}: "
            f"the stages have room for {most.tolist()}"
        )
    return most


def best_layout(job: Job, pace: np.ndarray, *, move_groups: bool) -> Layout:
    """A best-first search. A formula shortlists the moves, and the pipeline model judges them."""
    rng, limits = random.Random(0), max_layers(job)
    cost = job.replicas * (job.most_for_one(pace) + 72 * job.stages**2)
    shortlist = max(2, _BUDGET // cost)
    fresh = list(_starts(job, pace, limits, move_groups))
    seen: dict[bytes, tuple[float, Layout]] = {}
    unexplored: list[tuple[float, bytes]] = []
    for _ in range(_ROUNDS):
        unseen = {key: layout for layout in fresh if (key := layout.key) not in seen}
        for key, seconds in _judge(job, unseen, shortlist if seen else len(unseen)):
            seen[key] = (seconds, unseen[key])
            heapq.heappush(unexplored, (seconds, key))
        if not unexplored:
            break
        _, layout = seen[heapq.heappop(unexplored)[1]]
        moves = _moves(layout, rng, move_groups)
        fresh = [new for new in moves if new.layers.min() >= 1 and (new.layers <= limits).all()]
    return min(seen.values(), key=lambda scored: scored[0])[1]


def _judge(job: Job, layouts: dict[bytes, Layout], most: int) -> Iterator[tuple[bytes, float]]:
    if not layouts:
        return
    keys, total = list(layouts), job.micro_batches
    pace, layers = map(np.array, zip(*layouts.values(), strict=True))
    times = pace * job.seconds_with(layers)[:, None, :]  # [layouts, replicas, stages]
    # If micro-batches could be cut, a replica would take its sum + (count - 1) * its slowest.
    slowest = times.max(axis=2)
    estimates = (total + (times.sum(axis=2) / slowest - 1).sum(axis=1)) / (1 / slowest).sum(axis=1)
    chosen = np.argsort(estimates, kind="stable")[:most]
    distinct, rows = np.unique(times[chosen].reshape(-1, job.stages), axis=0, return_inverse=True)
    table = pipeline_seconds(distinct, job.most_for_one(pace), job.forward_share)
    seconds = dealt_seconds(table[rows.reshape(len(chosen), job.replicas)], total)
    # Whole micro-batches make many layouts tie, and the estimate then shows the way on.
    for index, score in zip(chosen, seconds + 1e-4 * estimates[chosen], strict=True):
        yield keys[index], score


def _starts(job: Job, pace: np.ndarray, limits: np.ndarray, move_groups: bool) -> Iterator[Layout]:
    """Slow groups where they are, gathered in few replicas, or gathered in few stages."""
    placements = [pace]
    if move_groups:
        ordered = np.sort(pace, axis=None)
        gathered = [ordered.reshape(pace.shape), ordered.reshape(pace.shape[::-1]).T]
        placements += [grid[:, ::way] for grid in gathered for way in (1, -1)]
    for grid in placements:
        if (job.layers <= limits).all():
            yield Layout(grid, np.array(job.layers))
        for stage_pace in (grid.max(axis=0), np.median(grid, axis=0)):
            yield Layout(grid, _level_split(job, stage_pace, limits))


def _level_split(job: Job, stage_pace: np.ndarray, limits: np.ndarray) -> np.ndarray:
    layers = np.ones(job.stages, np.int64)
    for _ in range(sum(job.layers) - job.stages):
        with_one_more = stage_pace * job.seconds_with(layers + 1)
        layers[np.where(layers < limits, with_one_more, math.inf).argmin()] += 1
    return layers


def _moves(layout: Layout, rng: random.Random, move_groups: bool) -> Iterator[Layout]:
    pace, layers = layout
    stages, one = len(layers), np.eye(len(layers), dtype=np.int64)
    for giver, taker in _some_pairs(stages, rng):
        yield Layout(pace, layers - one[giver] + one[taker])
        yield Layout(pace, layers + one[giver] - one[taker])
    if not move_groups:
        return
    for a, b in _some_pairs(stages, rng):
        yield Layout(_swapped(pace.T, a, b).T, _swapped(layers, a, b))
    # Swapping two healthy groups changes nothing, so one of each pair is drawn from the slow.
    places = np.argsort(-pace, axis=None, kind="stable")
    slow = max(1, int((pace > pace.min()).sum()))
    for first, second in _some_pairs(pace.size, rng, first_below=slow):
        a, b = places[first], places[second]
        swapped = _swapped(pace.ravel(), a, b).reshape(pace.shape)
        yield Layout(swapped, layers)
        yield Layout(swapped, _swapped(layers, a % stages, b % stages))
        yield Layout(swapped, layers + one[a % stages] - one[b % stages])


def _some_pairs(
    count: int, rng: random.Random, first_below: int | None = None
) -> list[tuple[int, int]]:
    if math.comb(count, 2) <= 2 * _MOST_MOVES:
        return list(itertools.combinations(range(count), 2))
    return [(rng.randrange(first_below or count), rng.randrange(count)) for _ in range(_MOST_MOVES)]


def _swapped(values: np.ndarray, a: int, b: int) -> np.ndarray:
    swapped = values.copy()
    swapped[[a, b]] = values[[b, a]]
    return swapped
