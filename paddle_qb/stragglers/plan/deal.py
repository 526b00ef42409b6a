"""Deals a global batch's micro-batches to replicas that run at different speeds."""

import functools

import numpy as np

from paddle_qb.stragglers.plan.graph import StepGraph
from paddle_qb.stragglers.plan.pipeline import Kind
from paddle_qb.stragglers.plan.schedule import graph_of, one_f_one_b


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
    replayed = np.stack([replay(stage_seconds, n, forward_share) for n in counts], axis=1)
    wanted = np.arange(1, most + 1)
    weights = np.array([np.interp(wanted, counts, unit) for unit in np.eye(len(counts))])
    return replayed @ weights + np.outer(stage_seconds.max(axis=1), np.maximum(wanted - last, 0))


def replay(stage_seconds: np.ndarray, micro_batches: int, forward_share: float) -> np.ndarray:
    """[pipelines, stages] -> [pipelines]: 1F1B's time in the pipeline model, on instant links."""
    graph, kinds, stages = _one_f_one_b(stage_seconds.shape[1], micro_batches)
    share = forward_share * (kinds == Kind.FORWARD) + (1 - forward_share) * (kinds == Kind.BACKWARD)
    return graph.step_times(stage_seconds.T[stages] * share[:, None])


def deal(seconds: np.ndarray, total: int) -> np.ndarray:
    """The best micro-batch counts [replicas], given each count's time [replicas, 1 to most].

    Every replica gets at least one, since it must have gradients to bring to the all-reduce.
    """
    replicas = len(seconds)
    further = seconds[:, 1:].T  # count by count, so that equal replicas get equal shares
    quickest = np.argsort(further, axis=None, kind="stable")[: total - replicas]
    return 1 + np.bincount(quickest % replicas, minlength=replicas)


def dealt_seconds(seconds: np.ndarray, total: int) -> np.ndarray:
    """[plans, replicas, 1 to most] -> [plans]: the step's time under `deal`."""
    plans, replicas, _ = seconds.shape
    slowest_first = seconds[:, :, 0].max(axis=1)
    if total == replicas:
        return slowest_first
    last = total - replicas - 1
    further = np.partition(seconds[:, :, 1:].reshape(plans, -1), last, axis=1)
    return np.maximum(slowest_first, further[:, last])


@functools.lru_cache(maxsize=32)
def _one_f_one_b(stages: int, micro_batches: int) -> tuple[StepGraph, np.ndarray, np.ndarray]:
    operations, graph = graph_of(one_f_one_b(stages, micro_batches), overlap=True)
    kinds, stage_of, _, _ = np.array(operations).T
    return graph, kinds, stage_of
