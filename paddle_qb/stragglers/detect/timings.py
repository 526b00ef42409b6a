"""What was measured: one row a step, one column a rank. NaN always means "not measured"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paddle_qb.stragglers.detect import robust

PIPELINE = "pp"
"""The axis whose groups are chains, in order of stage, rather than collectives."""
ANY_AXIS = "collective"
"""Stands for all axes, if the source does not distinguish them."""
MOST_CELLS = 50_000_000
"""The largest table that a file may hold, in steps x ranks."""
SIGNALS = ("seconds", "tokens", "expert_load", "data", "gc", "gpu_clock", "throttle")
DATA, FORWARD, BACKWARD, UPDATE, GC = OWN_PHASES = "data", "forward", "backward", "update", "gc"
OTHER_AXIS = "other"
"""Stands for all groups that are not an axis of the layout. A wait's phase is named by its axis."""
UNCOUNTED = "uncounted"


@dataclass(frozen=True, eq=False)
class RankLayout:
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
    layout: RankLayout
    seconds: np.ndarray
    """A rank's own work, without waiting."""
    tokens: np.ndarray | None = None
    expert_load: np.ndarray | None = None
    """Tokens routed to the experts that live on the rank, summed over its layers."""
    data: np.ndarray | None = None
    """The part of `seconds` spent on the CPU before the forward pass, mostly loading data."""
    gc: np.ndarray | None = None
    """The part of `seconds` spent collecting garbage. What is neither data nor gc is compute."""
    waits: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By axis: seconds inside its collectives, from the rank's arrival to their end."""
    gpu_clock: np.ndarray | None = None
    """MHz."""
    throttle: np.ndarray | None = None
    """NVML's bit mask of the reasons why the clock is held down."""
    includes_waiting: bool = False
    """True if `seconds` is one column of whole steps, as a console log has them."""
    notes: tuple[str, ...] = ()
    """What the reader had to leave out or assume."""

    @property
    def ranks(self) -> np.ndarray:
        return self.layout.ranks

    @property
    def signals(self) -> dict[str, np.ndarray]:
        """The arrays that the source has, except the waits."""
        return {name: table for name in SIGNALS if (table := getattr(self, name)) is not None}

    def rows(self, which: slice | np.ndarray) -> "Timings":
        signals: dict[str, Any] = {name: table[which] for name, table in self.signals.items()}
        waits = {axis: table[which] for axis, table in self.waits.items()}
        return replace(self, steps=self.steps[which], waits=waits, **signals)


def concatenate(parts: Sequence[Timings]) -> Timings:
    """Parts of one layout, in order of their steps."""

    def joined(tables: list[Mapping[str, np.ndarray]]) -> dict[str, Any]:
        names = dict.fromkeys(name for some in tables for name in some)
        pairs = [(some, part.seconds * np.nan) for some, part in zip(tables, parts, strict=True)]
        return {
            name: np.concatenate([some.get(name, nan) for some, nan in pairs]) for name in names
        }

    steps = np.concatenate([part.steps for part in parts])
    waits = joined([part.waits for part in parts])
    return Timings(steps, parts[0].layout, waits=waits, **joined([part.signals for part in parts]))


def _columns_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def gradient_axis(layout: RankLayout) -> str:
    return "dp" if "dp" in layout.groups else OTHER_AXIS


def own_work_and_waits(
    phases: Mapping[str, np.ndarray], layout: RankLayout
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Split `phases` [S,R] into own work and waits, including waits hidden in the passes."""
    own = phases[DATA] + phases[GC] + phases[UPDATE]
    waits = {axis: table for axis, table in phases.items() if axis not in OWN_PHASES}
    for name in (FORWARD, BACKWARD):
        hidden = np.zeros_like(own)
        for columns in layout.stages().values():
            hidden[:, columns] = _hidden_wait(own[:, columns], phases[name][:, columns])
        own = own + phases[name] - hidden
        waits[gradient_axis(layout)] = waits[gradient_axis(layout)] + hidden
    return own, waits


def _hidden_wait(before: np.ndarray, phase: np.ndarray) -> np.ndarray:
    """The time in collectives that C++ starts in the middle of a pass.

    We detect them when the ranks that enter the pass early stay in it longer by just their lead. A
    single slow rank can look the same, so most of the early ranks must show it.
    """
    before = np.where(before == before, before, -np.inf)
    latest = np.arange(len(before)), before.argmax(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        lead = np.where(before > -np.inf, before[latest][:, None] - before, 0)
        longer = phase - phase[latest][:, None]
        early = lead > lead.max(axis=1, keepdims=True) / 2
        agreed = robust.median(np.where(early, longer / lead, np.nan), axis=1) > 0.5
    return np.where(agreed[:, None], np.clip(longer, 0, lead), 0)


def grouped_axes(timings: Timings) -> list[str]:
    """The axes for which both the waits and the groups are known."""
    return [axis for axis in timings.waits if axis in timings.layout.groups]


def usual_step(timings: Timings) -> float:
    """The seconds of a whole step, with its waiting."""
    some = slice(None, None, max(1, timings.seconds.size // 10_000))
    parts = (np.nan_to_num(waits[:, some]) for waits in timings.waits.values())
    return robust.typical(timings.seconds[:, some] + sum(parts))
