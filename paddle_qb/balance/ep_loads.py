"""Each micro-batch's loads within the EP group, and the resulting load of the busiest rank.

The loads are summed and read only at log steps, and never affect the bias.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_qb.balance.counter import TokenCounter
from paddle_qb.kernels.split_peaks import least_peaks


class MicroBatchLoads:
    """A copy of the counters' rows that are in use, taken before the end of the step clears them.

    It takes one launch for each number of experts. The device is read only when `by_layer` is.
    """

    def __init__(self, counters: Sequence[TokenCounter]) -> None:
        self._shapes: list[tuple[int, int]] = []
        used = defaultdict(list)  # by the number of experts
        for counter in counters:
            table, rows = counter.counts.micro_batches, counter.micro_batches
            experts = table.shape[1]
            self._shapes.append((rows, experts))
            if rows:
                used[experts].append(table[:rows])
        self._copies = {experts: paddle.concat(views) for experts, views in used.items()}

    @cached_property
    def by_layer(self) -> list[np.ndarray]:
        """int64 `[micro-batches, experts]` for each layer."""
        unread = {experts: copy.numpy().astype(np.int64) for experts, copy in self._copies.items()}
        self._copies, loads = {}, []
        for rows, experts in self._shapes:
            rest = unread.get(experts, np.zeros((0, experts), np.int64))
            loads.append(rest[:rows])
            unread[experts] = rest[rows:]
        return loads


def sum_in_group(group: Group, steps: Sequence[MicroBatchLoads]) -> None:
    """Sum several steps' loads at once. Every rank must call this, and it waits for the device."""
    if loads := [layer for step in steps for layer in step.by_layer]:
        sums = iter(_summed(loads, group))
        for step in steps:
            step.by_layer = [next(sums) for _ in step.by_layer]


def rank_peak(
    loads: np.ndarray, ranks: int, slots: np.ndarray | None = None, copies: np.ndarray | None = None
) -> float:
    """The busiest rank's load over the mean rank's, each summed over the micro-batches.

    Args:
        loads: `[micro-batches, experts]`. Without tokens the result is NaN.
        slots: the experts, rank by rank. By default they are in order.
        copies: `[ranks, spare]`, which share their experts' tokens as a job's split does.
    """
    if loads.shape[1] % ranks or not loads.any():
        return np.nan
    owners = (np.arange(loads.shape[1]) if slots is None else slots).reshape(ranks, -1)
    if copies is None:
        busiest = loads[:, owners].sum(-1).max(1)
    else:
        busiest = least_peaks(loads, np.hstack([owners, copies]))
    return float(busiest.sum() * ranks / loads.sum())


def _summed(loads: list[np.ndarray], group: Group) -> list[np.ndarray]:
    # A rank that skipped a call must still send a message of the same size.
    rows = _all_reduce(np.array([len(each) for each in loads], np.int64), dist.ReduceOp.MAX, group)
    padded = [
        np.pad(each, [(0, n - len(each)), (0, 0)]) for each, n in zip(loads, rows, strict=True)
    ]
    if not rows.any():
        return padded
    flat = _all_reduce(np.concatenate(padded, axis=None), dist.ReduceOp.SUM, group)
    parts = np.split(flat, np.cumsum([each.size for each in padded])[:-1])
    return [part.reshape(each.shape) for part, each in zip(parts, padded, strict=True)]


def _all_reduce(values: np.ndarray, op: dist.ReduceOp, group: Group) -> np.ndarray:
    tensor = paddle.to_tensor(values)
    dist.all_reduce(tensor, op=op, group=group)
    return tensor.numpy()
