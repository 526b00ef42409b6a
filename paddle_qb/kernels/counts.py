"""The counts that routing adds up between two optimizer steps."""

from __future__ import annotations

import functools
from typing import NamedTuple

import paddle

from paddle_qb.kernels.routing import Routing


class Counts(NamedTuple):
    """int32 tensors. They are only changed in place, because CUDA graphs hold their addresses."""

    histogram: paddle.Tensor | None  # [experts, bins]; None for a layer that only observes
    load: paddle.Tensor  # [experts], how often each was chosen
    bad_rows: paddle.Tensor  # [1]
    micro_batches: paddle.Tensor  # [rows, experts]; a call with `row` adds its load there too
    control: paddle.Tensor | None = None  # [experts], the load under the control's bias

    @classmethod
    def zeros(cls, routing: Routing, *, rows: int = 1, histogram: bool = True) -> Counts:
        experts = routing.num_experts
        zeros = functools.partial(paddle.zeros, dtype="int32")
        return cls(
            zeros([experts, routing.num_bins]) if histogram else None,
            zeros([experts]),
            zeros([1]),
            zeros([rows, experts]),
            zeros([experts]) if histogram and routing.method == "margin" else None,
        )

    def clear(self) -> None:
        for tensor in self:
            if tensor is not None:
                tensor.zero_()


class ControlState(NamedTuple):
    """The state that decides whether a kernel counts `margin`'s control, and under which bias."""

    steps: paddle.Tensor  # int64 [1]
    gain: paddle.Tensor  # float32 [1]
    drift: paddle.Tensor  # float32 [experts]
