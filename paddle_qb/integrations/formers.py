"""PaddleFormers' DeepSeek-V3 and GLM-4-MoE gates, and others that select as they do."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from paddle_qb.integrations.adapter import SCORES_AS_WEIGHTS, Adapter
from paddle_qb.integrations.host_bias import BIAS, HostBias, has_bias
from paddle_qb.integrations.padding import Padding
from paddle_qb.integrations.patches import parameter_names, patch


def is_gate(layer: paddle.nn.Layer) -> bool:
    if not has_bias(layer):
        return False
    is_noaux = getattr(layer, "topk_method", "") == "noaux_tc" and hasattr(layer, "_topk_noaux_tc")
    return is_noaux or hasattr(layer, "get_topk_indices")


class FormersAdapter(Adapter):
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
            HostBias(gate),
            gate.top_k if hasattr(gate, "top_k") else gate.num_experts_per_tok,
            method=method,
            num_bins=num_bins,
            sequence_parallel=_is_sequence_parallel(gate, ancestors),
            # Padding must not change a route: recompute does not know it, and must choose alike.
            spread_masked=False,
        )
        self._padding: Padding | None = None
        if BIAS in parameter_names(gate, "_topk_noaux_tc"):
            raise ValueError("it is an auto-parallel gate, which paddle_qb does not support")

    def hook(self, ancestors: Sequence[paddle.nn.Layer]) -> None:
        super().hook(ancestors)
        if hasattr(self.gate, "get_topk_indices"):
            patch(self.gate, "get_topk_indices", self._choose)
        else:
            patch(self.gate, "_topk_noaux_tc", self._choose_and_weigh)
        self._padding = Padding.watching(
            ancestors, gate_is_split=bool(self.layer.sequence_parallel)
        )

    def _choose(self, scores: paddle.Tensor) -> paddle.Tensor:
        """The gate's `get_topk_indices`: `scores [..., experts]` -> `[tokens, top_k]`."""
        if scores.ndim != 2:
            scores = scores.reshape([-1, self.layer.routing.num_experts])
        return self.layer.select(scores, self._real(scores), self.gate.training, self._chooser())

    def _choose_and_weigh(
        self,
        scores: paddle.Tensor,
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The gate's `_topk_noaux_tc`: unbiased weights and indices, both `[tokens, k]`."""
        self._check_sizes(k, n_group, topk_group)
        weights, indices = self.layer.route(
            scores, SCORES_AS_WEIGHTS, self._real(scores), self.gate.training, self._chooser()
        )
        return weights.astype(scores.dtype), indices

    def _real(self, scores: paddle.Tensor) -> paddle.Tensor | None:
        return self._padding.take(scores.shape[0]) if self._padding else None

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        host, routing = type(self.gate), self.layer.routing
        if hasattr(host, "get_topk_indices"):
            return host.get_topk_indices(self.gate, scores)
        sizes = routing.top_k, routing.num_groups, routing.top_groups
        return host._topk_noaux_tc(self.gate, scores, *sizes)[1]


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
