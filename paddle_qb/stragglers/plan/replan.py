"""Fits the work to the ranks' speeds, after Malleus (SIGMOD 2025).

Paddle syncs gradients stage by stage, so all replicas share one split of the layers and one
TP degree. Within that, slow ranks are grouped together, groups are placed, layers are
split and micro-batches are assigned.
"""

import functools
import heapq
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_qb.stragglers.pipeline import Kind, StepGraph
from paddle_qb.stragglers.plan.job import Job, even_split
from paddle_qb.stragglers.plan.schedule import graph_of, one_f_one_b

# Ranks and layers move only if the step then takes less than this share of its time.
_WORTHWHILE = 0.995
_ROUNDS = 40
# Operations replayed in a round. Counting them, not time, gives the same search on any machine.
_BUDGET = 2_500_000
_MOST_MOVES = 60  # of each sort, from one arrangement


@dataclass(frozen=True, eq=False)
class Plan:
    """Who does what, and the predicted seconds of a step's forward and backward passes."""

    ranks: np.ndarray
    """[replicas, stages, TP ranks]: which of today's ranks takes each place."""
    layers: list[int]
    """[stages]."""
    micro_batches: list[int]
    """[replicas]."""
    seconds: float

    def seg_method(self, *, leading: int = 0) -> list[int]:
        """`PipelineLayer`'s argument, if `leading` entries such as an embedding precede the layers.

        The last stage also takes whatever follows them.
        """
        return [0, *(leading + start for start in itertools.accumulate(self.layers[:-1]))]


def current_plan(job: Job) -> Plan:
    stage_seconds = job.group_slowness(job.ranks) * job.stage_seconds
    seconds = pipeline_seconds(stage_seconds, job.even_share, job.forward_share)[:, -1].max()
    return Plan(
        job.ranks, list(job.layers), even_split(job.micro_batches, job.replicas), float(seconds)
    )


def reassign(job: Job) -> Plan:
    """The best plan without a restart: only micro-batches move."""
    return _assigned(job, job.ranks, np.array(job.layers))


def rearrange(job: Job) -> Plan:
    """The best plan found with a restart. Ranks and layers move only if that saves time."""
    options = [reassign(job)] if (job.layers <= max_layers(job)).all() else []
    arrangement = _best_arrangement(job, job.group_slowness(job.ranks), move_groups=False)
    options.append(_assigned(job, job.ranks, arrangement.layers))
    if job.slowness:
        groups = _regrouped(job)
        arrangement = _best_arrangement(job, job.group_slowness(groups), move_groups=True)
        options.append(_assigned(job, _placed(job, groups, arrangement.pace), arrangement.layers))
    best = options[0]
    for option in options[1:]:
        if option.seconds < best.seconds * _WORTHWHILE:
            best = option
    return best


def _assigned(job: Job, ranks: np.ndarray, layers: np.ndarray) -> Plan:
    pace = job.group_slowness(ranks)
    most = job.most_for_one(pace)
    seconds = pipeline_seconds(pace * job.seconds_with(layers), most, job.forward_share)
    counts = assign_microbatches(seconds, job.micro_batches)
    slowest = seconds[np.arange(job.replicas), counts - 1].max()
    return Plan(ranks, layers.tolist(), counts.tolist(), float(slowest))


def _regrouped(job: Job) -> np.ndarray:
    """Regroup each host's ranks by speed. No other grouping makes any group faster."""
    groups = job.ranks.reshape(-1, job.ranks.shape[2]).copy()
    by_host = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        host, *others = {job.hosts.get(rank) for rank in group}
        if host is not None and not others:
            by_host[host].append(index)
    for indices in by_host.values():
        members = groups[indices].ravel().tolist()
        members.sort(key=lambda rank: job.slowness.get(rank, 1.0))
        regrouped = np.sort(np.reshape(members, (len(indices), -1)), axis=1)
        if job.group_slowness(regrouped).sum() < job.group_slowness(groups[indices]).sum():
            groups[indices] = regrouped
    return groups.reshape(job.ranks.shape)


def _placed(job: Job, groups: np.ndarray, wanted_pace: np.ndarray) -> np.ndarray:
    """Move the groups so that each place has its wanted pace. A group stays where it can."""
    pace = job.group_slowness(groups)
    wanted = np.empty_like(pace)
    wanted[np.argsort(pace.sum(axis=1))] = wanted_pace[np.argsort(wanted_pace.sum(axis=1))]
    moving = np.flatnonzero(pace != wanted)
    sources = moving[np.argsort(pace.ravel()[moving])]
    targets = moving[np.argsort(wanted.ravel()[moving])]
    placed = groups.reshape(pace.size, -1).copy()
    placed[targets] = placed[sources]
    return placed.reshape(groups.shape)


def pipeline_seconds(stage_seconds: np.ndarray, most: int, forward_share: float) -> np.ndarray:
    """[pipelines, stages] -> [pipelines, most]: 1F1B's time for 1 to `most` micro-batches.

    The pipeline model gives every count up to 8, and some up to twice the stages. Between
    those the time is interpolated, and beyond them the slowest stage sets the pace.
    """
    stages = stage_seconds.shape[1]
    last = min(most, max(8, 2 * stages))
    counts = [1]
    while counts[-1] < last:
        counts.append(min(last, counts[-1] + 1 if counts[-1] < 8 else counts[-1] * 3 // 2))
    replayed = np.stack(
        [one_f_one_b_seconds(stage_seconds, n, forward_share) for n in counts], axis=1
    )
    wanted = np.arange(1, most + 1)
    weights = np.array([np.interp(wanted, counts, unit) for unit in np.eye(len(counts))])
    return replayed @ weights + np.outer(stage_seconds.max(axis=1), np.maximum(wanted - last, 0))


def one_f_one_b_seconds(
    stage_seconds: np.ndarray, micro_batches: int, forward_share: float
) -> np.ndarray:
    """[pipelines, stages] -> [pipelines]: 1F1B's time in the pipeline model, on instant links."""
    graph, kinds, stages = _one_f_one_b_graph(stage_seconds.shape[1], micro_batches)
    share = forward_share * (kinds == Kind.FORWARD) + (1 - forward_share) * (kinds == Kind.BACKWARD)
    return graph.step_times(stage_seconds.T[stages] * share[:, None])


def assign_microbatches(seconds: np.ndarray, total: int) -> np.ndarray:
    """The best micro-batch counts [replicas], given each count's time [replicas, 1 to most].

    Every replica gets at least one, since it must have gradients to bring to the all-reduce.
    """
    replicas = len(seconds)
    further = seconds[:, 1:].T  # count by count, so that equal replicas get equal shares
    quickest = np.argsort(further, axis=None, kind="stable")[: total - replicas]
    return 1 + np.bincount(quickest % replicas, minlength=replicas)


def _assigned_seconds(seconds: np.ndarray, total: int) -> np.ndarray:
    """[plans, replicas, 1 to most] -> [plans]: the step's time under `assign_microbatches`."""
    plans, replicas, _ = seconds.shape
    slowest_first = seconds[:, :, 0].max(axis=1)
    if total == replicas:
        return slowest_first
    last = total - replicas - 1
    further = np.partition(seconds[:, :, 1:].reshape(plans, -1), last, axis=1)
    return np.maximum(slowest_first, further[:, last])


@functools.lru_cache(maxsize=32)
def _one_f_one_b_graph(stages: int, micro_batches: int) -> tuple[StepGraph, np.ndarray, np.ndarray]:
    operations, graph = graph_of(one_f_one_b(stages, micro_batches), overlap=True)
    kinds, stage_of, _, _ = np.array(operations).T
    return graph, kinds, stage_of


class Arrangement(NamedTuple):
    pace: np.ndarray  # [replicas, stages]: the slowness of the group in each place
    layers: np.ndarray  # [stages]

    @property
    def key(self) -> bytes:
        """The same for arrangements that differ only in the order of their replicas."""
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


def _best_arrangement(job: Job, pace: np.ndarray, *, move_groups: bool) -> Arrangement:
    """A best-first search. A formula shortlists the moves, and the pipeline model judges them."""
    rng, limits = random.Random(0), max_layers(job)
    cost = job.replicas * (job.most_for_one(pace) + 72 * job.stages**2)
    shortlist = max(2, _BUDGET // cost)
    fresh = list(_starts(job, pace, limits, move_groups))
    seen: dict[bytes, tuple[float, Arrangement]] = {}
    unexplored: list[tuple[float, bytes]] = []
    for _ in range(_ROUNDS):
        unseen = {key: arrangement for arrangement in fresh if (key := arrangement.key) not in seen}
        for key, seconds in _judge(job, unseen, shortlist if seen else len(unseen)):
            seen[key] = (seconds, unseen[key])
            heapq.heappush(unexplored, (seconds, key))
        if not unexplored:
            break
        _, arrangement = seen[heapq.heappop(unexplored)[1]]
        moves = _moves(arrangement, rng, move_groups)
        fresh = [new for new in moves if new.layers.min() >= 1 and (new.layers <= limits).all()]
    return min(seen.values(), key=lambda scored: scored[0])[1]


def _judge(
    job: Job, arrangements: dict[bytes, Arrangement], most: int
) -> Iterator[tuple[bytes, float]]:
    if not arrangements:
        return
    keys, total = list(arrangements), job.micro_batches
    pace, layers = map(np.array, zip(*arrangements.values(), strict=True))
    times = pace * job.seconds_with(layers)[:, None, :]  # [arrangements, replicas, stages]
    # If micro-batches were divisible, a replica would take sum + (count - 1) * slowest stage.
    slowest = times.max(axis=2)
    estimates = (total + (times.sum(axis=2) / slowest - 1).sum(axis=1)) / (1 / slowest).sum(axis=1)
    chosen = np.argsort(estimates, kind="stable")[:most]
    distinct, rows = np.unique(times[chosen].reshape(-1, job.stages), axis=0, return_inverse=True)
    table = pipeline_seconds(distinct, job.most_for_one(pace), job.forward_share)
    seconds = _assigned_seconds(table[rows.reshape(len(chosen), job.replicas)], total)
    # Whole micro-batches make many arrangements tie, and the estimate breaks those ties.
    for index, score in zip(chosen, seconds + 1e-4 * estimates[chosen], strict=True):
        yield keys[index], score


def _starts(
    job: Job, pace: np.ndarray, limits: np.ndarray, move_groups: bool
) -> Iterator[Arrangement]:
    """Starting points: the slow groups stay, or are gathered in few replicas, or in few stages."""
    placements = [pace]
    if move_groups:
        ordered = np.sort(pace, axis=None)
        gathered = [ordered.reshape(pace.shape), ordered.reshape(pace.shape[::-1]).T]
        placements += [grid[:, ::way] for grid in gathered for way in (1, -1)]
    for grid in placements:
        if (job.layers <= limits).all():
            yield Arrangement(grid, np.array(job.layers))
        for stage_pace in (grid.max(axis=0), np.median(grid, axis=0)):
            yield Arrangement(grid, _level_split(job, stage_pace, limits))


def _level_split(job: Job, stage_pace: np.ndarray, limits: np.ndarray) -> np.ndarray:
    layers = np.ones(job.stages, np.int64)
    for _ in range(sum(job.layers) - job.stages):
        with_one_more = stage_pace * job.seconds_with(layers + 1)
        layers[np.where(layers < limits, with_one_more, math.inf).argmin()] += 1
    return layers


def _moves(
    arrangement: Arrangement, rng: random.Random, move_groups: bool
) -> Iterator[Arrangement]:
    pace, layers = arrangement
    stages, one = len(layers), np.eye(len(layers), dtype=np.int64)
    for giver, taker in _some_pairs(stages, rng):
        yield Arrangement(pace, layers - one[giver] + one[taker])
        yield Arrangement(pace, layers + one[giver] - one[taker])
    if not move_groups:
        return
    for a, b in _some_pairs(stages, rng):
        yield Arrangement(_swapped(pace.T, a, b).T, _swapped(layers, a, b))
    # Swapping two healthy groups changes nothing, so one of each pair is drawn from the slow.
    places = np.argsort(-pace, axis=None, kind="stable")
    slow = max(1, int((pace > pace.min()).sum()))
    for first, second in _some_pairs(pace.size, rng, first_below=slow):
        a, b = places[first], places[second]
        swapped = _swapped(pace.ravel(), a, b).reshape(pace.shape)
        yield Arrangement(swapped, layers)
        yield Arrangement(swapped, _swapped(layers, a % stages, b % stages))
        yield Arrangement(swapped, layers + one[a % stages] - one[b % stages])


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
