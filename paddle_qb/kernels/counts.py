"""What routing adds up between two optimizer steps."""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_qb.kernels.routing import Routing


class Counts(NamedTuple):
    """int32 tensors, only ever changed in place: CUDA graphs hold their addresses."""

    histogram: paddle.Tensor  # [experts, bins]
    load: paddle.Tensor  # [experts], how often each was chosen
    bad_rows: paddle.Tensor  # [1]

    @staticmethod
    def shapes(routing: Routing) -> tuple[list[int], ...]:
        return [routing.num_experts, routing.num_bins], [routing.num_experts], [1]

    @classmethod
    def zeros(cls, routing: Routing) -> Counts:
        return cls(*(paddle.zeros(shape, "int32") for shape in cls.shapes(routing)))

    def clear(self) -> None:
        for tensor in self:
            tensor.zero_()
