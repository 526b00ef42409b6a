"""Qwen2-MoE, Qwen3-MoE and Qwen3-Next without expert parallelism: the gate is a plain Linear."""

from __future__ import annotations

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.integrations.adapter import Ancestors, Options
from paddle_qb.integrations.inline_top_k import InlineTopKAdapter
from paddle_qb.integrations.patches import Arguments, tap

_BLOCK = ("experts", "num_experts", "top_k", "norm_topk_prob")


class QwenAdapter(InlineTopKAdapter):
    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        """LoRA and quantization put other classes in the Linear's place."""
        return any(
            sublayers_of(block).get("gate") is layer
            and "Linear" in type(layer).__name__
            and all(hasattr(block, name) for name in _BLOCK)
            for block in ancestors[:1]
        )

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._add_gate(ancestors, ancestors[0].num_experts, ancestors[0].top_k)

    def _observe(self, ancestors: Ancestors) -> None:
        tap(self.gate, "forward", after=self._see_logits)
        self._reach_top_k_in(ancestors[0])

    def _see_logits(self, _arguments: Arguments, logits: paddle.Tensor) -> None:
        """The block does not expose its indices, but its softmax keeps the logits' order.

        Paddle's own top-k breaks ties as the block does, and 16-bit logits have many.
        """
        if not self._has_top_k and self._is_counting():
            self._count(logits.detach().topk(self.layer.routing.top_k)[1])
