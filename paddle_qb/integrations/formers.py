"""PaddleFormers' DeepSeek-V3 and GLM-4-MoE gates, and others that select as they do."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from paddle_qb.integrations.balancer import BIAS, HostBalancer, has_bias
from paddle_qb.integrations.padding import Padding
from paddle_qb.integrations.patches import parameter_names, patch


def is_gate(layer: paddle.nn.Layer) -> bool:
    if not has_bias(layer):
        return False
    is_noaux = getattr(layer, "topk_method", "") == "noaux_tc" and hasattr(layer, "_topk_noaux_tc")
    return is_noaux or hasattr(layer, "get_topk_indices")


class FormersBalancer(HostBalancer):
    """`ancestors` are the layers around the gate, innermost first."""

    def __init__(
        self,
        gate: paddle.nn.Layer,
        ancestors: Sequence[paddle.nn.Layer],
        *,
        method: str,
        num_bins: int | None,
    ) -> None:
        super().__init__(
            gate,
            gate.top_k if hasattr(gate, "top_k") else gate.num_experts_per_tok,
            method=method,
            num_bins=num_bins,
            sequence_parallel=_is_sequence_parallel(gate, ancestors),
        )
        self._padding: Padding | None = None
        if BIAS in parameter_names(gate, "_topk_noaux_tc"):
            raise ValueError("it is an auto-parallel gate, which paddle_qb does not support")

    def hook(self, ancestors: Sequence[paddle.nn.Layer]) -> None:
        super().hook(ancestors)
        if hasattr(self.router, "get_topk_indices"):
            patch(self.router, "get_topk_indices", self.choose)
        else:
            patch(self.router, "_topk_noaux_tc", self._choose_and_weigh)
        self._padding = Padding.watching(ancestors, gate_is_split=bool(self.sequence_parallel))

    def _select_and_count(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        if mask is not None or self._padding is None or not self._is_counting():
            return super()._select_and_count(scores, mask)
        real = self._padding.take(scores.shape[0])
        indices = super()._select_and_count(scores, real)
        # Padding must not change a route: recompute would not know it, and has to choose the same.
        return indices if real is None else self._route(scores, None, counted=False)

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        host, routing = type(self.router), self.routing
        if hasattr(host, "get_topk_indices"):
            return host.get_topk_indices(self.router, scores)
        sizes = routing.top_k, routing.num_groups, routing.top_groups
        return host._topk_noaux_tc(self.router, scores, *sizes)[1]


def _is_sequence_parallel(
    gate: paddle.nn.Layer, ancestors: Sequence[paddle.nn.Layer]
) -> bool | None:
    if not getattr(getattr(gate, "config", gate), "sequence_parallel", False):
        return False
    if not ancestors:
        return None
    # A block that has this attribute gathers the sequence, unless its experts are parallel.
    block = vars(ancestors[0])
    return not block.get("sequence_parallel") or block.get("expert_model_parallel_size", 1) > 1
