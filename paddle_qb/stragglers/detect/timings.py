"""What was measured: one row a step, one column a rank. NaN always means "not measured"."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

PIPELINE = "pp"
"""The axis whose groups are chains, in order of stage, rather than collectives."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Each rank's place. Arrays are [R], in the order of `ranks`."""

    ranks: np.ndarray
    """Increasing; there may be gaps."""
    stage: np.ndarray
    """Zeros without a pipeline. Ranks of one stage do the same work, and are called peers."""
    hosts: tuple[str | None, ...]
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By axis ("dp", "sharding", "mp", "ep", "sep", "pp"): equal labels mean the same group."""

    def stages(self) -> dict[int, np.ndarray]:
        """The columns of each stage."""
        return _columns_by_label(self.stage)

    def members(self, axis: str) -> list[np.ndarray]:
        """The columns of each group on `axis`."""
        return list(_columns_by_label(self.groups[axis]).values())


@dataclass(frozen=True, eq=False)
class Timings:
    """Arrays are float [S,R]. Those that the source does not have are None."""

    steps: np.ndarray
    """int64 [S], increasing; there may be gaps."""
    layout: Layout
    seconds: np.ndarray
    """A rank's own work, without waiting."""
    tokens: np.ndarray | None = None
    expert_load: np.ndarray | None = None
    """Tokens routed to the experts that live on the rank, summed over its layers."""
    data: np.ndarray | None = None
    """The part of `seconds` spent on the host before the forward pass, mostly loading data."""
    gc: np.ndarray | None = None
    """The part of `seconds` spent collecting garbage. What is neither data nor gc is compute."""
    waits: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By axis: seconds inside its collectives, from the rank's arrival to their end."""
    gpu_clock: np.ndarray | None = None
    """MHz."""
    throttle: np.ndarray | None = None
    """NVML's bit mask of the reasons why the clock is held down."""

    @property
    def ranks(self) -> np.ndarray:
        return self.layout.ranks


def _columns_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
