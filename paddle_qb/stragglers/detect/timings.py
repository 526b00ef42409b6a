"""What was measured: one row a step, one column a rank. NaN always means "not measured"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

PIPELINE = "pp"
"""The axis whose groups are chains, in order of stage, rather than collectives."""
MOST_CELLS = 50_000_000
"""The largest table that a file may hold, in steps x ranks."""
SIGNALS = ("seconds", "tokens", "expert_load", "data", "gc", "gpu_clock", "throttle")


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
        return self._stages

    def members(self, axis: str) -> list[np.ndarray]:
        """The columns of each group on `axis`."""
        return self._members[axis]

    @cached_property
    def _stages(self) -> dict[int, np.ndarray]:
        return _columns_by_label(self.stage)

    @cached_property
    def _members(self) -> dict[str, list[np.ndarray]]:
        return {axis: [*_columns_by_label(labels).values()] for axis, labels in self.groups.items()}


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

    @property
    def signals(self) -> dict[str, np.ndarray]:
        """The arrays that are there, but for the waits."""
        return {name: table for name in SIGNALS if (table := getattr(self, name)) is not None}

    def rows(self, which: slice | np.ndarray) -> "Timings":
        signals = {name: table[which] for name, table in self.signals.items()}
        waits = {axis: table[which] for axis, table in self.waits.items()}
        return Timings(self.steps[which], self.layout, waits=waits, **signals)


def concatenate(parts: Sequence[Timings]) -> Timings:
    """Parts of one layout, in order of their steps."""

    def joined(tables: list[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        names = dict.fromkeys(name for some in tables for name in some)
        return {name: np.concatenate(_filled(name, tables, parts)) for name in names}

    steps = np.concatenate([part.steps for part in parts])
    waits = joined([part.waits for part in parts])
    return Timings(steps, parts[0].layout, waits=waits, **joined([part.signals for part in parts]))


def _filled(
    name: str, tables: list[Mapping[str, np.ndarray]], parts: Sequence[Timings]
) -> list[np.ndarray]:
    return [
        some[name] if name in some else np.full_like(part.seconds, np.nan)
        for some, part in zip(tables, parts, strict=True)
    ]


def _columns_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
