"""What-if replay: how long the traced steps would take had some operations been ordinary."""

from collections.abc import Collection

import numpy as np

from paddle_qb.stragglers.plan.pipeline import PASSES, Kind, link_of, step_graph
from paddle_qb.stragglers.trace.read import Trace

_LOCAL = (Kind.FORWARD, Kind.BACKWARD, Kind.GC, Kind.OPTIMIZER)


class Replay:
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
        durations = np.where(chosen[:, None], self.real, self.ideal)
        return float(self.graph.step_times(durations).mean() / self.ideal_time)

    def per_worker(self, kinds: Collection[Kind]) -> np.ndarray:
        """Each worker's own time in operations of these kinds [replicas, stages, steps]."""
        chosen = self.of_kinds(kinds)
        totals = np.zeros((*self.trace.ranks.shape, len(self.trace.steps)))
        np.add.at(totals, (self.replica[chosen], self.stage[chosen]), self.real[chosen])
        return totals

    def _own_times(self) -> np.ndarray:
        """An operation's end, less the latest start in its meeting."""
        starts, meetings = self.trace.starts, self.graph.meetings
        sizes = [len(members) for members in meetings]
        members = np.array([op for ops in meetings for op in ops])
        latest = np.maximum.reduceat(starts[members], np.cumsum([0, *sizes[:-1]]))
        waited = np.empty_like(starts)
        waited[members] = np.repeat(latest, sizes, axis=0) - starts[members]
        # A buffered send ends before its receive starts, and so may anything by another's clock.
        return np.maximum(self.trace.durations - waited, 0)
