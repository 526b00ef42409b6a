"""Per-operation traces with known answers, from clocks of their own rather than the model's."""

import collections

import numpy as np
import pyarrow
from pyarrow import parquet

FORWARD, BACKWARD, TRANSFER, SYNC, OPTIMIZER = 0.1, 0.2, 0.001, 0.05, 0.02


def rank_of(replica, stage):
    """With gaps, as when one rank stands for a tensor-parallel group."""
    return 16 * stage + 2 * replica


def trace_rows(
    replicas=4, stages=2, micro_batches=4, steps=6, *, slow=None, link=None, noise=0.002
):
    """`slow(replica, stage, step)` scales a worker's passes; `link(replica, link, step)` a link."""
    rng, rows = np.random.default_rng(0), []
    for index in range(steps):
        step = _Step(10 * index + 3, rows)

        def pace(replica, stage, index=index):
            return (slow(replica, stage, index) if slow else 1) * (1 + noise * rng.normal())

        def delay(replica, which, index=index):
            return TRANSFER * (link(replica, which, index) if link else 1)

        step.run(replicas, stages, micro_batches, pace, delay)
    return rows


def write_trace(path, rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


class _Step:
    """All forward passes, then all backward passes, with transfers beside the compute stream."""

    def __init__(self, number, rows):
        self.number, self.rows = number, rows
        self.free = collections.defaultdict(float)
        self.issued = collections.Counter()

    def run(self, replicas, stages, micro_batches, pace, delay):
        for stage in range(stages):
            self.meet([(r, stage) for r in range(replicas)], "params-all-gather", SYNC)
        for way, seconds, hop in (("forward", FORWARD, 1), ("backward", BACKWARD, -1)):
            for replica, _ in np.ndindex(replicas, micro_batches):
                arrival = 0.0
                for stage in range(stages)[::hop]:
                    worker = (replica, stage)
                    start = max(self.free[worker], arrival)
                    self.free[worker] = start + seconds * pace(*worker)
                    self.add(worker, f"{way}-compute", start, self.free[worker])
                    if 0 <= stage + hop < stages:
                        takes = delay(replica, min(stage, stage + hop))
                        arrival = self.transfer(worker, (replica, stage + hop), way, takes)
        for stage in range(stages):
            self.meet([(r, stage) for r in range(replicas)], "grads-reduce-scatter", SYNC)
        workers = list(np.ndindex(replicas, stages))
        self.meet(workers, "optimizer-clip-main-grad", TRANSFER)
        for worker in workers:
            self.meet([worker], "optimizer", OPTIMIZER)

    def transfer(self, sender, receiver, way, seconds):
        posted = self.free[sender, way]
        start = max(self.free[sender], posted)
        end = self.free[sender, way] = start + seconds
        self.add(sender, f"{way}-send", start, end)
        self.add(receiver, f"{way}-recv", posted, end)
        return end

    def meet(self, workers, optype, seconds):
        end = max(self.free[worker] for worker in workers) + seconds
        for worker in workers:
            self.add(worker, optype, self.free[worker], end)
            self.free[worker] = end

    def add(self, worker, optype, start, end):
        place = {"dp_rank": worker[0], "stage": worker[1], "rank": rank_of(*worker)}
        what = {"step": self.number, "optype": optype, "seq_id": self.issued[worker, optype]}
        self.rows.append(place | what | {"start_ts": start, "duration": end - start})
        self.issued[worker, optype] += 1
