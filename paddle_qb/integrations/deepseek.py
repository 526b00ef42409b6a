"""The gate of PaddleFormers' DeepSeek-V3, GLM-4-MoE and GLM-4.5V, without expert parallelism."""

from __future__ import annotations

import inspect
import types
from typing import Any

import paddle

from paddle_qb._compat import put_along_rows, untraced
from paddle_qb.integrations.adapter import Ancestors, Options
from paddle_qb.integrations.formers import FormersAdapter, top_k_of
from paddle_qb.integrations.framework_bias import BIAS, holds_bias
from paddle_qb.integrations.patches import Arguments, PaddleWith, patch, tap, with_globals

_CHOOSE = "get_topk_indices"


class DeepseekAdapter(FormersAdapter):
    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return hasattr(layer, _CHOOSE) and holds_bias(layer)

    @staticmethod
    def has_bias(gate: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return True

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._add_gate(ancestors, getattr(gate, BIAS).shape[-1], top_k_of(gate))

    def _observe(self, ancestors: Ancestors) -> None:
        tap(self.gate, _CHOOSE, after=self._see_choice)

    def _see_choice(self, arguments: Arguments, indices: paddle.Tensor) -> paddle.Tensor | None:
        """The gate weighs whichever experts this method returns."""
        (scores,) = arguments.values()
        return self._see(indices, self._as_rows(scores))

    def _balance(self, ancestors: Ancestors) -> None:
        patch(self.gate, _CHOOSE, self._choose)

    @untraced
    def _choose(self, scores: paddle.Tensor) -> paddle.Tensor:
        """`scores [..., experts]` -> `[tokens, top_k]`."""
        scores = self._as_rows(scores)
        real, layout = self._rows(scores.shape[0])
        return self.layer.route(scores, None, real, self.gate.training, self._chooser(), layout)[1]

    def _framework_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        """Runs the framework's own code, without an index check that would wait for the device."""
        method = types.MethodType(inspect.unwrap(getattr(type(self.gate), _CHOOSE)), self.gate)
        with paddle.no_grad():
            return with_globals(method, paddle=PaddleWith(put_along_axis=_put_unchecked))(scores)

    def _as_rows(self, scores: paddle.Tensor) -> paddle.Tensor:
        return scores if scores.ndim == 2 else scores.reshape([-1, self.layer.routing.num_experts])


def _put_unchecked(rows: paddle.Tensor, columns: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The frameworks mark their chosen groups with 1. Other calls go to Paddle's own function."""
    puts_ones = len(args) == 1 and isinstance(args[0], int) and args[0] == 1
    if not (puts_ones and rows.ndim == 2 and kwargs == {"axis": 1, "broadcast": False}):
        return paddle.put_along_axis(rows, columns, *args, **kwargs)
    return put_along_rows(rows, columns, paddle.ones(columns.shape, rows.dtype))
