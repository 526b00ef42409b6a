"""The routers of GPT-OSS and Qwen3-VL-MoE, which return their indices.

GPT-OSS has a `bias`, but it is trained and enters the experts' weights, so it cannot balance.
"""

from __future__ import annotations

import paddle

from paddle_qb.integrations.adapter import Ancestors, Options
from paddle_qb.integrations.formers import FormersAdapter
from paddle_qb.integrations.patches import Arguments, tap

_ROUTERS = {"GptOssTopKRouter", "Qwen3VLMoeTextTopKRouter"}


class GptOssAdapter(FormersAdapter):
    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return any(each.__name__ in _ROUTERS for each in type(layer).__mro__)

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._add_gate(ancestors, gate.num_experts, gate.top_k)

    def _observe(self, ancestors: Ancestors) -> None:
        tap(self.gate, "forward", after=self._see_result)

    def _see_result(self, _arguments: Arguments, result: tuple[paddle.Tensor, ...]) -> None:
        self._count(result[-1])
