"""What-if replay: how long the traced steps would take if some operations ran at normal speed."""

from collections.abc import Collection
from typing import Any

import numpy as np

from paddle_qb.stragglers.pipeline import (
    GRADIENT_SYNC,
    PASSES,
    TRANSFERS,
    Kind,
    link_of,
    step_graph,
)
from paddle_qb.stragglers.trace.read import OPTYPES, Trace

_LOCAL = (Kind.FORWARD, Kind.BACKWARD, Kind.GC, Kind.OPTIMIZER)
MOST_SUSPECTS = 64  # each costs a replay of the whole trace
_WORTH_SHARING = 1.01


class TraceReplay:
    """A trace in the pipeline model. All times are in seconds, and arrays of them [ops, steps].

    `real` holds each operation's own time, without its wait for peers. `ideal` holds the mean of
    its kind for a computation, as if work were spread evenly, and the median for a transfer.
    """

    def __init__(self, trace: Trace):
        self.trace = trace
        self.graph = step_graph(trace.operations)
        self.kind, self.stage, self.replica, self.chunk = np.array(trace.operations).T
        self.rank = trace.ranks[self.replica, self.stage]
        self.link = np.array([link_of(operation) for operation in trace.operations])
        self.real = self._own_times()
        self.ideal = np.empty_like(self.real)
        for kind in np.unique(self.kind):
            typical = np.mean if kind in _LOCAL else np.median
            self.ideal[self.kind == kind] = typical(self.real[self.kind == kind])
        self.real_times = self.graph.step_times(self.real)
        self.ideal_time = float(self.graph.step_times(self.ideal[:, :1])[0])
        if not all(self.real[self.kind == kind].any() for kind in PASSES):
            raise ValueError("its forward or backward passes take no time")

    @property
    def slowdown(self) -> float:
        return float(self.real_times.mean() / self.ideal_time)

    @property
    def traced_times(self) -> np.ndarray:
        """The steps' lengths as traced [steps]: what `real_times` should come close to."""
        return (self.trace.starts + self.trace.durations).max(0) - self.trace.starts.min(0)

    @property
    def micro_batches(self) -> np.ndarray:
        """[replicas]."""
        first_passes = (self.kind == Kind.FORWARD) & (self.stage == 0) & (self.chunk == 0)
        counts = np.bincount(self.replica[first_passes], minlength=len(self.trace.ranks))
        return np.maximum(counts, 1)

    def of_kinds(self, kinds: Collection[Kind]) -> np.ndarray:
        return np.isin(self.kind, list(kinds))

    def slowdown_from(self, chosen: np.ndarray) -> float:
        """The slowdown if only the `chosen` [ops] operations took their real time."""
        return self.slowdown_with(np.where(chosen[:, None], self.real, self.ideal))

    def slowdown_with(self, durations: np.ndarray) -> float:
        return float(self.graph.step_times(durations).mean() / self.ideal_time)

    def share_of(self, slowdown: float) -> float | None:
        """How much of the lost time a part with this slowdown causes. Shares can overlap."""
        if self.slowdown < _WORTH_SHARING:
            return None
        return round(min(max((slowdown - 1) / (self.slowdown - 1), 0.0), 1.0), 4)

    def evened_out(self, chosen: np.ndarray, *keys: np.ndarray) -> np.ndarray:
        """`real`, but in each step the `chosen` operations that agree in `keys` take their mean."""
        group = np.unique(np.stack(keys)[:, chosen], axis=1, return_inverse=True)[1].ravel()
        totals = np.zeros((group.max() + 1, self.real.shape[1]))
        np.add.at(totals, group, self.real[chosen])
        durations = self.real.copy()
        durations[chosen] = (totals / np.bincount(group)[:, None])[group]
        return durations

    def per_worker(self, kinds: Collection[Kind]) -> np.ndarray:
        """Each worker's own time in operations of these kinds [replicas, stages, steps]."""
        chosen = self.of_kinds(kinds)
        totals = np.zeros((*self.trace.ranks.shape, len(self.trace.steps)))
        np.add.at(totals, (self.replica[chosen], self.stage[chosen]), self.real[chosen])
        return totals

    def _own_times(self) -> np.ndarray:
        """Each operation's end minus the latest start in its sync group."""
        starts, sync_groups = self.trace.starts, self.graph.sync_groups
        sizes = [len(members) for members in sync_groups]
        members = np.array([op for ops in sync_groups for op in ops])
        latest = np.maximum.reduceat(starts[members], np.cumsum([0, *sizes[:-1]]))
        waited = np.empty_like(starts)
        waited[members] = np.repeat(latest, sizes, axis=0) - starts[members]
        # This can be negative: a buffered send ends before its receive starts, and clocks differ.
        return np.maximum(self.trace.durations - waited, 0)


def summarise(replay: TraceReplay) -> dict[str, Any]:
    """For JSON: each part's share of the slowdown, and what the planners need."""
    excess = np.maximum(replay.real - replay.ideal, 0).sum(axis=1)
    ranks, worker = np.unique(replay.rank, return_inverse=True)
    suspects = np.sort(ranks[np.argsort(-np.bincount(worker, excess))[:MOST_SUSPECTS]])
    parts = {
        "rank": ((rank, replay.rank == rank) for rank in suspects),
        "stage": ((stage, replay.stage == stage) for stage in np.unique(replay.stage)),
        "operation": ((name, replay.kind == kind) for name, kind in OPTYPES.items()),
    }
    slowdowns = {
        by: {str(name): round(replay.slowdown_from(ops), 4) for name, ops in named if ops.any()}
        for by, named in parts.items()
    }
    shares = {
        f"share_by_{by}": {
            name: share
            for name, slowdown in named.items()
            if (share := replay.share_of(slowdown)) is not None
        }
        for by, named in slowdowns.items()
    }
    return {**shares, "replay": {**_measurements(replay), "slowdown_by": slowdowns}}


def _measurements(replay: TraceReplay) -> dict[str, Any]:
    """What the planners need to know besides the ranks' own times. Seconds are means."""
    replicas, stages = replay.trace.ranks.shape
    forward, backward = (replay.real[replay.kind == kind] for kind in PASSES)
    transfers_each = 4 * len(forward) / (replicas * stages)  # two ends, in two directions
    transfers = replay.of_kinds(TRANSFERS) & (replay.link >= 0)
    by_link = np.zeros((replicas, stages))
    where = (replay.replica[transfers], replay.link[transfers])
    np.add.at(by_link, where, replay.real[transfers].mean(axis=1) / transfers_each)
    return {
        "traced_seconds": float(replay.traced_times.mean()),
        "replayed_seconds": float(replay.real_times.mean()),
        "ideal_seconds": replay.ideal_time,
        "micro_batches": int(replay.micro_batches.sum()),
        "chunks": 1 + int(replay.chunk.max()),
        "forward_share": float(forward.sum() / (forward.sum() + backward.sum())),
        "link_delays": by_link.max(axis=0)[:-1].tolist(),
        "all_reduce_seconds": float(replay.per_worker(GRADIENT_SYNC).mean()),
    }
