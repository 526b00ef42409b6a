"""A pipeline's schedule, and how long the pipeline model says that it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from paddle_qb.stragglers.pipeline import (
    BACKWARDS,
    FORWARDS,
    PASSES,
    Kind,
    Operation,
    StepGraph,
    link_of,
    step_graph,
)

Orders = tuple[tuple[Kind, ...], ...]
"""For each stage, its passes and transfers in the order in which it issues them."""


@dataclass(frozen=True)
class StageTimes:
    """Seconds for one micro-batch."""

    forward: Sequence[float]  # [stages]
    backward: Sequence[float]  # [stages]
    link_delays: Sequence[float]  # [stages - 1]: one transfer, either way

    def __post_init__(self) -> None:
        for name, needed in (("backward", self.stages), ("link_delays", self.stages - 1)):
            if (given := len(getattr(self, name))) != needed:
                raise ValueError(f"{self.stages} stages need {needed} of {name}, not {given}")
        for name in ("forward", "backward"):
            if not all(0 < seconds < math.inf for seconds in getattr(self, name)):
                raise ValueError(f"{name} must be positive seconds: {getattr(self, name)}")
        if not all(0 <= seconds < math.inf for seconds in self.link_delays):
            raise ValueError(f"link_delays must be seconds from 0: {self.link_delays}")

    @property
    def stages(self) -> int:
        return len(self.forward)

    def lower_bound(self, micro_batches: int) -> float:
        """A bound on any schedule's time.

        A stage cannot start before a micro-batch reaches it, and the step cannot end before its
        last one has gone back.
        """
        bound = there_and_back = 0.0
        for *passes, delay in zip(self.forward, self.backward, [*self.link_delays, 0], strict=True):
            bound = max(bound, there_and_back + micro_batches * sum(passes))
            there_and_back += sum(passes) + 2 * delay
        return bound

    def of(self, operation: Operation) -> float:
        if operation.kind is Kind.FORWARD:
            return self.forward[operation.stage]
        if operation.kind is Kind.BACKWARD:
            return self.backward[operation.stage]
        return self.link_delays[link_of(operation)]


@dataclass(frozen=True)
class Schedule:
    """The order of work on each stage."""

    orders: Orders
    overlap: bool
    """Whether transfers run beside the compute stream, rather than on it."""
    seconds: float
    """The predicted time from the first forward pass to the last backward pass."""

    @property
    def micro_batches(self) -> int:
        return self.orders[0].count(Kind.FORWARD)

    @property
    def passes(self) -> list[str]:
        """For each stage, a word like "FFBFBB"."""
        return ["".join(kind.name[0] for kind in order if kind in PASSES) for order in self.orders]

    @property
    def warm_ups(self) -> list[int]:
        """Forward passes before the first pair of forward and backward. 1F1B has ..., 2, 1, 0."""
        return [word.index("B") - 1 for word in self.passes]

    @property
    def in_flight(self) -> list[int]:
        """The most micro-batches whose activations each stage holds at once."""
        return [max(accumulate(1 if c == "F" else -1 for c in word)) for word in self.passes]


def predict(orders: Orders, times: StageTimes, *, overlap: bool) -> Schedule:
    operations, graph = graph_of(orders, overlap=overlap)
    return Schedule(orders, overlap, max(graph.ends([times.of(op) for op in operations])))


def beside_their_passes(orders: Orders) -> Orders:
    """Each receive just before its pass, and each send just after it.

    Overlapped transfers take the same time wherever they are listed. But a stage that follows the
    list stops at a receive until its data is there, and must not hold back a send meanwhile.
    """
    around = {way.compute: way[:3] for way in (FORWARDS, BACKWARDS)}
    return tuple(
        tuple(kind for one in order for kind in around.get(one, ()) if kind in order)
        for order in orders
    )


def graph_of(orders: Orders, *, overlap: bool) -> tuple[list[Operation], StepGraph]:
    operations = [Operation(kind, stage) for stage, order in enumerate(orders) for kind in order]
    return operations, step_graph(operations, blocking=not overlap)


def one_f_one_b(stages: int, micro_batches: int) -> Orders:
    """The orders that `PipelineParallel` follows by itself."""
    return alternating(range(stages - 1, -1, -1), micro_batches)


def alternating(warm_ups: Sequence[int], micro_batches: int) -> Orders:
    """Each stage warms up, then alternates forward and backward passes, then drains."""
    orders = []
    for stage, wanted in enumerate(warm_ups):
        warm_up = min(wanted, micro_batches - 1)
        forward = [Kind.FORWARD, Kind.FORWARD_SEND]
        backward = [Kind.BACKWARD_RECV, Kind.BACKWARD]
        steady = [*backward, Kind.FORWARD_RECV, Kind.BACKWARD_SEND, *forward]
        order = (
            [Kind.FORWARD_RECV, *forward] * (warm_up + 1)
            + steady * (micro_batches - warm_up - 1)
            + [*backward, Kind.BACKWARD_SEND] * (warm_up + 1)
        )
        unlinked = [Kind.FORWARD_RECV, Kind.BACKWARD_SEND] if stage == 0 else []
        if stage == len(warm_ups) - 1:
            unlinked += [Kind.FORWARD_SEND, Kind.BACKWARD_RECV]
        orders.append(tuple(kind for kind in order if kind not in unlinked))
    return tuple(orders)
