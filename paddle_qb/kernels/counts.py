"""What routing adds up between two optimizer steps."""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_qb.kernels.routing import Routing


class Counts(NamedTuple):
    """int32 tensors, only ever changed in place: CUDA graphs hold their addresses."""

    histogram: paddle.Tensor | None  # [experts, bins]; None for a layer that only observes
    load: paddle.Tensor  # [experts], how often each was chosen
    bad_rows: paddle.Tensor  # [1]
    micro_batches: paddle.Tensor  # [rows, experts]; a call with `row` adds its load there too

    @classmethod
    def zeros(cls, routing: Routing, *, rows: int = 1, histogram: bool = True) -> Counts:
        experts = routing.num_experts
        return cls(
            paddle.zeros([experts, routing.num_bins], "int32") if histogram else None,
            *(paddle.zeros(shape, "int32") for shape in ([experts], [1], [rows, experts])),
        )

    def clear(self) -> None:
        for tensor in self:
            if tensor is not None:
                tensor.zero_()
