"""What the adapters of PaddleFormers' own gates have in common."""

from __future__ import annotations

import paddle

from paddle_qb.balance.backward import in_backward
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations.adapter import Adapter, Ancestors, Options, groups_of
from paddle_qb.integrations.dispatchers import why_no_rank_peak
from paddle_qb.integrations.framework_bias import FrameworkBias
from paddle_qb.integrations.padding import UNKNOWN_ROWS, Padding, Rows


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
        layer = self._add_layer(
            experts,
            top_k,
            FrameworkBias(gate) if self.has_bias(gate, ancestors) else None,
            groups=groups_of(gate),
            sequence_parallel=_is_sequence_parallel(gate, ancestors),
            # Padding must not change a route: recompute does not see the mask, and must make the
            # same choice.
            spread_masked=False,
        )
        layer.why_no_rank_peak = why_no_rank_peak(ancestors[:1], if_unnamed=None)
        return layer

    def _is_counting(self) -> bool:
        """Whether this pass counts. If not, the adapter can skip its work."""
        answers = [layer.observes_pass(self.gate.training) for layer in self.layers.values()]
        return any(answers)  # All layers are asked, since each must see a pass that trains.

    def _is_steered(self) -> bool:
        answers = [layer.is_steered() for layer in self.layers.values()]
        return any(answers)  # All layers are asked, since each records any recompute around it.

    def _rows(self, count: int) -> Rows:
        """What is known about the gate's rows. It is computed only if something will use it."""
        if self._padding and (self._is_counting() or (self._is_steered() and not in_backward())):
            return self._padding.take(count)
        return UNKNOWN_ROWS

    def _see(
        self, indices: paddle.Tensor, scores: paddle.Tensor | None = None
    ) -> paddle.Tensor | None:
        """Count or record the gate's `indices [tokens, k]`, chosen by `scores [tokens, experts]`.

        In a replay it returns the experts that the gate must use instead.
        """
        layer, training = self.layer, self.gate.training
        real, layout = self._rows(indices.shape[0])
        if layer.is_steered():
            return layer.steer(indices, real, training, scores, layout)
        layer.observe(indices, real, training, scores)
        return None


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
