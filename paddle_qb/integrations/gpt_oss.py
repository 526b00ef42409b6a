"""The routers of GPT-OSS and Qwen3-VL-MoE, which return their indices.

GPT-OSS has a `bias`, but it is trained and enters the experts' weights, so it cannot balance.
"""

from __future__ import annotations

import paddle

from paddle_qb.integrations.adapter import Ancestors, Options
from paddle_qb.integrations.framework_faults import mixes_up_weights_in_eval
from paddle_qb.integrations.inline_top_k import InlineTopKAdapter
from paddle_qb.integrations.patches import Arguments, tap

_ROUTERS = {"GptOssTopKRouter", "Qwen3VLMoeTextTopKRouter"}
_MIXED_UP = (
    "ran in eval() mode, in which this release of PaddleFormers gives GPT-OSS's tokens each "
    "other's routing weights. Its experts and later layers then compute something else than in "
    "training: call model.train(), and use paddle.no_grad()"
)


class GptOssAdapter(InlineTopKAdapter):
    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return any(each.__name__ in _ROUTERS for each in type(layer).__mro__)

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._add_gate(ancestors, gate.num_experts, gate.top_k)
        self._fails_in_eval = any(map(mixes_up_weights_in_eval, ancestors[:1]))
        self._has_counted_wrongly = False

    def begin_training(self) -> None:
        if self.layer.counts_evaluation:  # Those counts are dropped now.
            self._has_counted_wrongly = False
        super().begin_training()

    def before_update(self, name: str) -> None:
        """An evaluation is refused only now, since its counts might never have been used."""
        if self._has_counted_wrongly:
            self._has_counted_wrongly = False
            self.discard()
            raise ValueError(f"{name} {_MIXED_UP}")

    def _observe(self, ancestors: Ancestors) -> None:
        self._reach_top_k_in(self.gate)
        tap(self.gate, "forward", before=self._check_mode, after=self._see_result)

    def _check_mode(self, _arguments: Arguments) -> None:
        if self._fails_in_eval and not self.gate.training:
            if self._is_steered():
                raise ValueError(f"cannot record or replay routes: the model {_MIXED_UP}")
            self._has_counted_wrongly |= self._is_counting()

    def _see_result(self, _arguments: Arguments, result: tuple[paddle.Tensor, ...]) -> None:
        if not self._has_top_k:
            self._count(result[-1])
