"""How much spare slots would help a running job: chosen on earlier loads, judged on later ones."""

import math
from typing import NamedTuple

import numpy as np

from paddle_qb.kernels.split_network import MOST_COPIES, MOST_RANKS
from paddle_qb.kernels.split_peaks import least_peaks
from paddle_qb.placement.copies import choose_copies, traffic
from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.layer_fit import fit_layer
from paddle_qb.placement.policy import (
    FEWEST_SAMPLES,
    OPERATIONS_A_BYTE,
    OPERATIONS_A_WEIGHT,
    held_out,
    node_of_copies,
)
from paddle_qb.placement.shape import Shape

_BYTES_A_WEIGHT = 2 + 4  # in each step: bfloat16 weights to a copy, and float32 gradients back
ROWS_A_COPY_AND_STEP = _BYTES_A_WEIGHT * OPERATIONS_A_BYTE["gpu"] / OPERATIONS_A_WEIGHT
LEAST_IMPROVEMENT = 0.03  # for each slot, since it takes memory

_MOST_SPARE = 2
_STANDARD_ERRORS = 3


class SpareForecast(NamedTuple):
    """On held-out micro-batches."""

    peaks: dict[int, float]  # maps spare slots to the busiest rank's load over the mean rank's
    advised: int  # 0 if no spare slot is worth its cost
    improvement: float  # the share that they save beyond placement alone, with traffic counted


def forecast_spare_slots(
    layers: list[np.ndarray], shape: Shape, micro_batches_a_step: float
) -> SpareForecast | None:
    """From each layer's `[micro-batches, E]`. None if they are too few, or no slot can be added."""
    most = min(_MOST_SPARE, shape.experts - shape.size, MOST_COPIES // shape.ranks)
    count = min(map(len, layers))
    if count < FEWEST_SAMPLES or most < 1 or shape.ranks > MOST_RANKS:
        return None
    fits = [_Layer(loads[-count:].astype(np.int64), shape) for loads in layers]
    rows_a_copy, spares = ROWS_A_COPY_AND_STEP / micro_batches_a_step, range(most + 1)

    def judged(spare: int, cost: float) -> np.ndarray:
        """A micro-batch passes through every layer, so their rows are summed."""
        return np.sum([each.judged(spare, cost) for each in fits], axis=0)

    rows, with_traffic = zip(*(judged(spare, rows_a_copy) for spare in spares), strict=True)
    advised = 0
    for spare in spares[1:]:
        saved = with_traffic[advised] - with_traffic[spare]
        by_chance = _STANDARD_ERRORS * saved.std(ddof=1) / math.sqrt(len(saved))
        if saved.mean() > max(by_chance, LEAST_IMPROVEMENT * (spare - advised) * rows[0].mean()):
            advised = spare
    improvement = 1 - with_traffic[advised].sum() / rows[0].sum()
    if not advised:  # The job would leave the slots empty. Show what they could do at no cost.
        rows = tuple(judged(spare, 0)[0] for spare in spares)
    mean = sum(each.later.sum() for each in fits) / shape.ranks
    return SpareForecast(
        {x: float(rows[x].sum() / mean) for x in spares[1:]}, advised, float(improvement)
    )


class _Layer:
    def __init__(self, loads: np.ndarray, shape: Shape) -> None:
        self._earlier, self.later = held_out(loads)
        slots = fit_layer(self._earlier, EvenDispatch(shape), np.arange(shape.experts))
        self._owners, self._node_size = slots.reshape(shape.ranks, -1), node_of_copies(shape)

    def judged(self, spare: int, rows_a_copy: float) -> tuple[np.ndarray, np.ndarray]:
        """The busiest rank's rows in each later micro-batch, and the same with the traffic."""
        copies = choose_copies(self._earlier, self._owners, spare, rows_a_copy, self._node_size)
        rows = least_peaks(self.later, np.hstack([self._owners, copies]))
        return rows, rows + rows_a_copy * traffic(self._owners, copies)
