"""The inputs and outputs of a balancing rule, for one layer.

The rules are NumPy in float64, with every operation in the same order as csrc/update_*.h. So they
match the kernels bit for bit, and serve as the fallback and as the reference for all tests.
"""

from typing import NamedTuple, Protocol

import numpy as np

from paddle_qb.balance.update.quantile import Position
from paddle_qb.kernels.routing import Routing
from paddle_qb.kernels.update_abi import Status


class State(NamedTuple):
    bias: np.ndarray  # [experts]
    gain: float
    last_error: np.ndarray  # [experts]
    drift: np.ndarray  # [experts]


class Evidence(NamedTuple):
    """From the histograms of all ranks. Each array has a value for each expert."""

    position: Position  # of each expert's quantile
    target: np.ndarray  # int64: the count that was looked for
    load: np.ndarray
    fair_share: np.ndarray
    control_load: np.ndarray  # Only `margin` has one, and it is zero in most steps.
    steps: int  # how many came before this one
    bin_range: tuple[float, float]  # the ends of a `k3` histogram
    routing: Routing


class Proposal(NamedTuple):
    state: State
    needed: np.ndarray  # [experts]: the change that would have balanced this step
    status: Status


class Rule(Protocol):
    def target(self, fair_share: np.ndarray) -> np.ndarray:
        """The running count at which an expert's quantile lies, in int64."""

    def propose(self, state: State, evidence: Evidence) -> Proposal: ...


def total(values: np.ndarray) -> float:
    """The sum in the kernels' order: halves are added until one value is left."""
    size = 1 << (len(values) - 1).bit_length()
    sums = np.zeros(size)
    sums[: len(values)] = values
    while size := size // 2:
        sums = sums[:size] + sums[size:]
    return sums[0]


def mean(values: np.ndarray) -> float:
    return total(values) / len(values)


def centred(values: np.ndarray) -> np.ndarray:
    return values - mean(values)
