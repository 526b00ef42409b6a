"""The inputs and outputs of the bias update, for a batch of layers of one shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import paddle

from paddle_qb.balance.bias import BiasRef, Mirrors
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing


class LayerKind(NamedTuple):
    """What the layers of a batch have in common."""

    routing: Routing
    has_estimator: bool
    shifts_bias: bool  # keep the bias high enough for a framework that masks groups with 0


class LayerInputs(NamedTuple):
    counts: Counts
    micro_batches: int  # the rows of `counts.micro_batches` to clear
    bias: BiasRef | None
    state: Mapping[str, paddle.Tensor]  # the estimator's; empty without one
    bin_range: paddle.Tensor | None
    mirrors: Mirrors
    frozen: bool
    sends_zeros: bool  # another rank of the sum counts the same tokens, so this one sends zeros
    max_change: float = math.inf  # the limit for each expert's bias


class Outputs(NamedTuple):
    load: paddle.Tensor  # int64 [layers, experts], of all ranks
    bias: paddle.Tensor  # float32 [layers, experts]
    summary: paddle.Tensor  # float64 [layers, Column]


class Batch(NamedTuple):
    kind: LayerKind
    layers: Sequence[LayerInputs]
    skipped: bool | paddle.Tensor  # whether an overflow skipped the optimizer's step
    ranks: int  # how many take part in the sums
    max_rerouted: float
    previous: Outputs | None  # from the previous step of the same layers


class UpdatePath(Protocol):
    """Takes one batch through the end of a step, as csrc/qb_update.h defines it.

    Each stage is given the all-reduced sum of what the one before returned.
    """

    def round_one(self, batch: Batch) -> paddle.Tensor:
        """int64: the coarse histograms, the loads, and what the ranks must decide together."""

    def round_two(self, summed: paddle.Tensor) -> paddle.Tensor | None:
        """int64: the fine bins around each expert's quantile. None without an estimator."""

    def finish(self, summed: paddle.Tensor | None) -> Outputs:
        """Write the new state, and clear the counts."""
