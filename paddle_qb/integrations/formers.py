"""What the adapters of PaddleFormers' own gates have in common."""

from __future__ import annotations

import paddle

from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations.adapter import Adapter, Ancestors, Options, groups_of
from paddle_qb.integrations.host_bias import HostBias
from paddle_qb.integrations.padding import Padding


class FormersAdapter(Adapter):
    """None of these gates takes a padding mask."""

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._padding: Padding | None = None

    def hook(self, ancestors: Ancestors) -> None:
        super().hook(ancestors)
        is_split = any(layer.sequence_parallel for layer in self.layers.values())
        self._padding = Padding.watching(ancestors, gate_is_split=is_split)

    def _add_gate(self, ancestors: Ancestors, experts: int, top_k: int) -> RoutedLayer:
        """The one routed layer of a gate that keeps its own bias, if any."""
        gate = self.gate
        return self._add_layer(
            experts,
            top_k,
            HostBias(gate) if self.has_bias(gate, ancestors) else None,
            groups=groups_of(gate),
            sequence_parallel=_is_sequence_parallel(gate, ancestors),
            # Padding must not change a route: recompute does not know it, and must choose alike.
            spread_masked=False,
        )

    def _is_counting(self) -> bool:
        """Whether this pass counts. If not, the adapter can skip its work."""
        answers = [layer.observes_pass(self.gate.training) for layer in self.layers.values()]
        return any(answers)  # Each is asked, since it must hear of a pass that trains.

    def _real(self, rows: int) -> paddle.Tensor | None:
        """bool `[rows]`, true for a real token. None if unknown, or if this pass does not count."""
        return self._padding.take(rows) if self._padding and self._is_counting() else None

    def _count(self, indices: paddle.Tensor, scores: paddle.Tensor | None = None) -> None:
        """The host's `indices [tokens, k]`, which it chose by `scores [tokens, experts]`."""
        self.layer.observe(indices, self._real(indices.shape[0]), self.gate.training, scores)


def top_k_of(gate: paddle.nn.Layer) -> int:
    return gate.top_k if hasattr(gate, "top_k") else gate.num_experts_per_tok


def _is_sequence_parallel(gate: paddle.nn.Layer, ancestors: Ancestors) -> bool | None:
    if not getattr(getattr(gate, "config", gate), "sequence_parallel", False):
        return False
    if not ancestors:
        return None
    # A block that has this attribute gathers the sequence, unless its experts are parallel.
    block = vars(ancestors[0])
    return not block.get("sequence_parallel") or block.get("expert_model_parallel_size", 1) > 1
