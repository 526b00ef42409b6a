"""Decides when a running job refits its placement, and whether a new one is worth the moves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paddle_qb.kernels.split_network import EMPTY
from paddle_qb.kernels.split_peaks import least_peaks
from paddle_qb.placement.copies import choose_copies, rows_with_traffic
from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.layer_fit import fit_layer
from paddle_qb.placement.shape import Shape

FEWEST_SAMPLES = 12
ENOUGH_SAMPLES = 48
MOST_SAMPLES = 192
# The operations that a device does in the time that one byte takes to reach another rank. For a
# GPU that is 400 TFLOPS against 20 GB/s, as between nodes or from an offloaded optimizer.
OPERATIONS_A_BYTE = {"gpu": 20_000, "cpu": 100}
OPERATIONS_A_WEIGHT = 6  # for one token, forward and backward

_HELD_OUT = 3  # the last third
_SMALLEST_IMPROVEMENT = 0.005  # of the mean rank's load
_SMALLEST_IMPROVEMENT_BY_COPIES = 0.003
_STANDARD_ERRORS = 3
_INTERVALS = (8, 128)  # in steps
_INTERVALS_THAT_A_TABLE_LASTS = 4


class Decision(NamedTuple):
    """The peaks are the busiest rank's load over the mean rank's, on held-out micro-batches."""

    slots: np.ndarray | None = None  # the owners; None if they stay
    moved: int = 0  # the experts that get another rank
    peak_before: float = math.nan
    peak_after: float = math.nan
    copies: np.ndarray | None = None  # [ranks, spare]; None to keep the present ones


class Schedule:
    """Refits are frequent at the start, and then ever rarer. `every` sets a fixed interval."""

    def __init__(self, every: int | None) -> None:
        self._is_fixed = every is not None
        self.interval = every or _INTERVALS[0]

    @property
    def horizon(self) -> int:
        """The number of steps within which a move must pay for itself."""
        return _INTERVALS_THAT_A_TABLE_LASTS * max(self.interval, _INTERVALS[1] // 4)

    def lengthen(self) -> None:
        if not self._is_fixed:
            self.interval = min(2 * self.interval, _INTERVALS[1])


def topped_up(recent: np.ndarray, earlier: np.ndarray | None) -> np.ndarray:
    """The loads since the last refit. If there are few, the latest earlier loads are added."""
    loads = recent if earlier is None else np.concatenate([earlier, recent])
    return loads[-max(len(recent), ENOUGH_SAMPLES) :]


def held_out(loads: np.ndarray) -> list[np.ndarray]:
    """Splits the micro-batches: the earlier ones are for fitting, the later ones for judging."""
    return np.split(loads, [len(loads) - len(loads) // _HELD_OUT])


def node_of_copies(shape: Shape) -> int | None:
    """The node size, if a copy must stay on its node because groups limit a token's nodes."""
    return shape.ranks_per_node if shape.num_groups > 1 else None


def decide(
    loads: np.ndarray,
    slots: np.ndarray,
    shape: Shape,
    horizon: float,
    rows_a_move: float,
    copies: np.ndarray | None = None,
    rows_a_copy: float = 0.0,
) -> Decision:
    """Fit on the earlier of one layer's `loads [micro-batches, E]`, and judge on the later.

    Args:
        slots: the present owners.
        shape: the shape without the spare slots.
        horizon: the number of micro-batches within which a move must pay for itself.
        rows_a_move: how many tokens an expert computes in the time that it takes to move.
        copies: what the spare slots hold now, `[ranks, spare]`; None if there are none.
        rows_a_copy: the same, for sending a copy's weights and gradients in each micro-batch.
    """
    loads = loads[loads.any(axis=1)]
    if len(loads) < FEWEST_SAMPLES:
        return Decision()
    earlier, later = held_out(loads)
    mean = later.sum(axis=1).mean() / shape.ranks
    no_slots = np.empty((shape.ranks, 0), np.int64)
    present = best = _Table(slots.reshape(shape.ranks, -1), no_slots if copies is None else copies)
    for table in _proposals(earlier, present, shape, rows_a_copy):
        before, after = (rows_with_traffic(later, *each, rows_a_copy) for each in (best, table))
        saved = before - after
        by_chance = _STANDARD_ERRORS * saved.std(ddof=1) / math.sqrt(len(saved))
        if table.owners is not present.owners:
            # All ranks send at once, so the rank that receives the most sets the time of a move.
            cost = _arrivals(present, table, shape).max() * rows_a_move / horizon
            least = max(by_chance, cost, _SMALLEST_IMPROVEMENT * mean)
        elif (table.copies != EMPTY).any():  # Copies are sent in each step, so a change is free.
            least = max(by_chance, _SMALLEST_IMPROVEMENT_BY_COPIES * mean)
        else:
            least = 0
        if saved.mean() > least:
            best = table
    if best is present:
        return Decision()
    before, after = (least_peaks(later, np.hstack(each)).mean() / mean for each in (present, best))
    owners = None if best.owners is present.owners else best.owners.ravel()
    moved = int(_arrivals(present, best, shape).sum())
    return Decision(owners, moved, before, after, None if copies is None else best.copies)


class _Table(NamedTuple):
    owners: np.ndarray  # [ranks, own]
    copies: np.ndarray  # [ranks, spare]


def _proposals(
    loads: np.ndarray, present: _Table, shape: Shape, rows_a_copy: float
) -> Iterator[_Table]:
    """Proposes new copies first. New owners come next, and must improve enough on those copies."""
    options = present.copies.shape[1], rows_a_copy, node_of_copies(shape)
    yield _Table(present.owners, choose_copies(loads, present.owners, *options, present.copies))
    owners = fit_layer(loads, EvenDispatch(shape), present.owners.ravel()).reshape(shape.ranks, -1)
    if not np.array_equal(owners, present.owners):
        yield _Table(owners, choose_copies(loads, owners, *options))


def _arrivals(before: _Table, after: _Table, shape: Shape) -> np.ndarray:
    """For each rank, the number of experts that it newly owns."""
    return (shape.holds(after.owners.ravel()) & ~shape.holds(before.owners.ravel())).sum(axis=1)
