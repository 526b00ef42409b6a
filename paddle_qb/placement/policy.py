"""When a running job refits its placement, and whether a new one is worth its moves."""

import math
from typing import NamedTuple

import numpy as np

from paddle_qb.kernels.split_peaks import least_peaks
from paddle_qb.placement.copies import choose_copies
from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.layer_fit import fit_layer
from paddle_qb.placement.shape import Shape

FEWEST_SAMPLES = 12
ENOUGH_SAMPLES = 48
MOST_SAMPLES = 192

_HELD_OUT = 3  # the last third
_SMALLEST_GAIN = 0.005  # of the mean rank's load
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
    """Refits come soon at the start, and ever more rarely. `every` fixes their interval."""

    def __init__(self, every: int | None) -> None:
        self._is_fixed = every is not None
        self.interval = every or _INTERVALS[0]

    @property
    def horizon(self) -> int:
        """The steps in which a move must pay for itself."""
        return _INTERVALS_THAT_A_TABLE_LASTS * max(self.interval, _INTERVALS[1] // 4)

    def lengthen(self) -> None:
        if not self._is_fixed:
            self.interval = min(2 * self.interval, _INTERVALS[1])


def topped_up(recent: np.ndarray, earlier: np.ndarray | None) -> np.ndarray:
    """The loads since the last refit. If those are few, the latest before them count too."""
    loads = recent if earlier is None else np.concatenate([earlier, recent])
    return loads[-max(len(recent), ENOUGH_SAMPLES) :]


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
        slots: the present table.
        horizon: the micro-batches in which a move must pay for itself.
        rows_a_move: how many tokens an expert computes in the time that it takes to move.
    """
    loads = loads[loads.any(axis=1)]
    if len(loads) < FEWEST_SAMPLES:
        return Decision()
    earlier, later = np.split(loads, [len(loads) - len(loads) // _HELD_OUT])
    fitted = fit_layer(earlier, EvenDispatch(shape), slots)
    owners, new_owners = (each.reshape(shape.ranks, -1) for each in (slots, fitted))
    new_copies = None
    if copies is None:
        before, after = (_peaks(later, each, shape.ranks) for each in (slots, fitted))
    else:
        node_size = shape.ranks_per_node if shape.num_groups > 1 else None
        new_copies = choose_copies(earlier, new_owners, copies.shape[1], node_size)
        before = least_peaks(later, np.hstack([owners, copies]))
        after = least_peaks(later, np.hstack([new_owners, new_copies]))
    saved, mean = before - after, later.sum(axis=1).mean() / shape.ranks
    by_chance = _STANDARD_ERRORS * saved.std(ddof=1) / math.sqrt(len(saved))
    # All ranks send at once, so a move takes as long as the rank that gets most.
    arrivals = (shape.holds(fitted) & ~shape.holds(slots)).sum(axis=1)
    cost = arrivals.max() * rows_a_move / horizon
    if copies is not None and (copies < 0).all():
        cost += rows_a_copy * copies.shape[1]
    if saved.mean() <= max(by_chance, cost, _SMALLEST_GAIN * mean):
        return Decision()
    moved, peaks = int(arrivals.sum()), (before.mean() / mean, after.mean() / mean)
    return Decision(
        fitted if not np.array_equal(fitted, slots) else None, moved, *peaks, new_copies
    )


def _peaks(loads: np.ndarray, slots: np.ndarray, ranks: int) -> np.ndarray:
    return loads[:, slots].reshape(len(loads), ranks, -1).sum(axis=2).max(axis=1)
