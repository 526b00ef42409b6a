"""Shares each micro-batch's tokens between an expert's copies, so that the busiest rank is least.

A table is `slots [ranks, slots a rank]`, with the expert in each slot and -1 in an empty one. Its
first `experts // ranks` columns hold each expert once, and the others hold copies.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle

from paddle_qb._arguments import is_integer
from paddle_qb.kernels import split_rule
from paddle_qb.kernels.split_network import Network
from paddle_qb.kernels.split_peaks import least_peaks
from paddle_qb.kernels.tensor_checks import check, shape_of

__all__ = ["Split", "least_peaks"]

Gather = Callable[[paddle.Tensor], paddle.Tensor]


class Split:
    """One rank's part in the split, prepared for one table."""

    def __init__(
        self, slots: np.ndarray, num_experts: int, rank: int, ranks_per_node: int | None = None
    ) -> None:
        self._network = network = Network(slots, num_experts, ranks_per_node)
        if not (is_integer(rank) and 0 <= rank < network.ranks):
            raise ValueError(f"rank must be from 0 to {network.ranks - 1}, not {rank!r:.80}")
        self._rank = int(rank)

    def __call__(self, ids: paddle.Tensor, gather: Gather) -> paddle.Tensor:
        """From experts' `ids [tokens, k]` to flat slots. An id of no expert becomes -1.

        Args:
            gather: takes this rank's int32 counts `[experts]`, and returns the EP group's
                `[ranks, experts]`. It is called once. Whatever counts it returns, each choice gets
                a slot that holds its expert.
        """
        shape_of("ids", ids)
        if ids.dtype not in (paddle.int64, paddle.int32):
            raise ValueError(f"ids must be int32 or int64, not {ids.dtype}")
        network, chosen = self._network, ids.numpy()
        counts = gather(
            paddle.to_tensor(split_rule.count(chosen, network.experts), place=ids.place)
        )
        check("the gathered counts", counts, paddle.int32, [network.ranks, network.experts])
        slots = split_rule.assign(network, chosen, counts.numpy(), self._rank)
        return paddle.to_tensor(slots, place=ids.place)

    split = __call__
