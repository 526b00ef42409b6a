"""Small random cases for the planners, and their true optima by trying everything."""

import collections
import contextlib
import itertools
import math
import operator
from graphlib import CycleError

import numpy as np

from paddle_qb.stragglers.pipeline import Kind
from paddle_qb.stragglers.plan.job import Job, Memory, even_split
from paddle_qb.stragglers.plan.replan import one_f_one_b_seconds
from paddle_qb.stragglers.plan.schedule import StageTimes, predict

SHAPES = [(2, 2, 1), (2, 3, 1), (3, 2, 1), (2, 2, 2), (1, 4, 2), (4, 1, 2), (1, 5, 1)]


def small_job(seed):
    """Up to 8 ranks on hosts of 4, half of them slow, with a heavy last stage and tight memory."""
    rng = np.random.default_rng(seed)
    replicas, stages, width = shape = SHAPES[seed % len(SHAPES)]
    ranks = range(math.prod(shape))
    layers = even_split(int(rng.integers(2 * stages, 3 * stages + 4)), stages)
    stage_seconds = np.array(layers, float)
    stage_seconds[-1] += rng.uniform(0, 2)
    limit = (max(layers) + rng.integers(0, 3)) * (1 + 0.2 * stages)
    return Job(
        ranks=np.reshape(ranks, (replicas, stages, width)),
        slowness={rank: rng.uniform(1.1, 4) for rank in ranks if rng.random() < 0.5},
        hosts={rank: f"host{rank // 4}" for rank in ranks},
        stage_seconds=stage_seconds,
        layers=layers,
        micro_batches=replicas * int(rng.integers(2, 7)),
        memory=Memory(limit=limit, layer=1, activations=0.2),
    )


def best_plan_seconds(job):
    """Every grouping within hosts, placement, split and deal, each replayed in the model."""
    total, room = job.micro_batches, job.memory.max_layers(job.stages)
    splits = [s for s in _compositions(sum(job.layers), job.stages) if (s <= room).all()]
    paces = {
        placement
        for groups in _groupings(job, job.ranks.ravel().tolist())
        for placement in itertools.permutations(job.group_slowness(np.array(groups)))
    }
    pace = np.reshape(list(paces), (-1, 1, job.replicas, job.stages))
    rows = (pace * job.seconds_with(np.array(splits))[:, None]).reshape(-1, job.stages)
    counts = range(1, total - job.replicas + 2)
    seconds = np.array([one_f_one_b_seconds(rows, count, job.forward_share) for count in counts])
    seconds = seconds.reshape(len(counts), -1, job.replicas)
    return min(
        seconds[dealt - 1, :, range(job.replicas)].max(axis=0).min()
        for dealt in _compositions(total, job.replicas)
    )


def _compositions(total, parts):
    for cuts in itertools.combinations(range(1, total), parts - 1):
        yield np.diff([0, *cuts, total])


def _groupings(job, ranks):
    if not ranks:
        yield []
        return
    neighbours = [rank for rank in ranks[1:] if job.hosts[rank] == job.hosts[ranks[0]]]
    for others in itertools.combinations(neighbours, job.ranks.shape[2] - 1):
        for rest in _groupings(job, [rank for rank in ranks[1:] if rank not in others]):
            yield [(ranks[0], *others), *rest]


def small_pipeline(seed):
    """(times, micro-batches, limit of micro-batches in flight), with one slow link."""
    rng = np.random.default_rng(seed)
    stages, micro_batches = [(2, 5), (3, 4), (2, 4), (4, 3)][seed % 4]
    delays = rng.uniform(0, 0.3, stages - 1)
    delays[rng.integers(stages - 1)] = rng.uniform(0.3, 3)
    times = StageTimes(rng.uniform(0.5, 1.5, stages), rng.uniform(1, 3, stages), delays)
    return times, micro_batches, int(rng.integers(2, micro_batches + 1))


def best_schedule_seconds(times, micro_batches, limit, overlap):
    search = _best_overlapped if overlap else best_blocking
    return search(times, micro_batches, limit)


def _best_overlapped(times, micro_batches, limit):
    """Every order of passes on every stage."""
    best = math.inf
    for words in itertools.product(list(_words("", micro_batches, limit)), repeat=times.stages):
        orders = [[Kind.FORWARD if c == "F" else Kind.BACKWARD for c in word] for word in words]
        for upstream, downstream in itertools.pairwise(orders):
            upstream += [Kind.FORWARD_SEND, Kind.BACKWARD_RECV] * micro_batches
            downstream += [Kind.FORWARD_RECV, Kind.BACKWARD_SEND] * micro_batches
        with contextlib.suppress(CycleError):
            best = min(best, predict(orders, times, overlap=True).seconds)
    return best


def _words(start, micro_batches, limit):
    forwards, backwards = start.count("F"), start.count("B")
    if backwards == micro_batches:
        yield start
    if forwards < min(micro_batches, backwards + limit):
        yield from _words(start + "F", micro_batches, limit)
    if backwards < forwards:
        yield from _words(start + "B", micro_batches, limit)


def best_blocking(times, micro_batches, limit, *, prune=True):
    """Every order of passes and transfers, on clocks of its own rather than the model's.

    With `prune`, a beginning is dropped if another did the same work sooner on every stage.
    """
    down = [([0], times.forward[0])]
    up = [([0], times.backward[0])]
    for stage, delay in enumerate(times.link_delays, start=1):
        down += [([stage - 1, stage], delay), ([stage], times.forward[stage])]
        up += [([stage - 1, stage], delay), ([stage], times.backward[stage])]
    legs = down + up[::-1]
    beginnings = {(0,) * len(legs): {(0.0,) * times.stages}}
    for _ in range(len(legs) * micro_batches):
        longer = collections.defaultdict(set)
        for done, all_clocks in beginnings.items():
            for leg, (stages, seconds) in enumerate(legs):
                # The first stage holds the most, so its limit is everyone's.
                if done[leg] == (done[leg - 1] if leg else min(micro_batches, done[-1] + limit)):
                    continue
                for clocks in all_clocks:
                    end = max(clocks[stage] for stage in stages) + seconds
                    after = tuple(end if s in stages else clock for s, clock in enumerate(clocks))
                    longer[(*done[:leg], done[leg] + 1, *done[leg + 1 :])].add(after)
        beginnings = {done: _not_behind(its) if prune else its for done, its in longer.items()}
    return min(max(clocks) for all_clocks in beginnings.values() for clocks in all_clocks)


def _not_behind(all_clocks):
    kept = []
    for clocks in sorted(all_clocks):
        if not any(all(map(operator.le, other, clocks)) for other in kept):
            kept.append(clocks)
    return kept
