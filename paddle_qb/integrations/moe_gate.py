"""`PretrainedMoEGate` and `StandardMoEGate`: PaddleFormers' gates under expert parallelism."""

from __future__ import annotations

import paddle

from paddle_qb._compat import untraced
from paddle_qb.integrations.adapter import Ancestors, Options, weighed
from paddle_qb.integrations.formers import FormersAdapter, top_k_of
from paddle_qb.integrations.framework_bias import BIAS, holds_bias
from paddle_qb.integrations.framework_faults import misroutes_batches
from paddle_qb.integrations.padding import Rows
from paddle_qb.integrations.patches import Arguments, parameter_names, patch, tap

_BIASED = "_topk_noaux_tc"


class MoEGateAdapter(FormersAdapter):
    """The gate's `topk_method` names the method that chooses."""

    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return hasattr(layer, _BIASED) and hasattr(layer, "topk_method")

    @staticmethod
    def has_bias(gate: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return holds_bias(gate) and gate.topk_method == "noaux_tc"

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._method = f"_topk_{gate.topk_method}"
        if BIAS in parameter_names(gate, _BIASED):
            raise ValueError("it is an auto-parallel gate, which paddle_qb does not support")
        if not hasattr(gate, self._method):
            raise ValueError(f"it has no method for topk_method={gate.topk_method!r}")
        experts = getattr(gate, BIAS).shape[-1] if holds_bias(gate) else gate.num_experts
        self._add_gate(ancestors, experts, top_k_of(gate))
        self._takes_one_sequence = any(map(misroutes_batches, ancestors[:1]))
        self._real: paddle.Tensor | None = None  # the mask of the call in progress

    def _rows(self, count: int) -> Rows:
        rows = super()._rows(count)
        if self._takes_one_sequence and (rows.layout.sequences or 1) > 1 and self._is_steered():
            raise ValueError(
                "cannot record or replay routes: given several sequences, the alltoall layer of "
                "this PaddleFormers release sends tokens to other experts than its gate chose. Use "
                "the deepep dispatcher, or micro-batches of one sequence"
            )
        self._real = rows.real
        return rows

    def _observe(self, ancestors: Ancestors) -> None:
        tap(self.gate, self._method, after=self._see_choice)

    def _see_choice(
        self, arguments: Arguments, result: tuple[paddle.Tensor, ...]
    ) -> tuple[paddle.Tensor, paddle.Tensor] | None:
        scores = arguments["scores"]
        given = self._see(result[1], scores)
        self._count_padding(result[1] if given is None else given)
        return weighed(scores, given)

    def _balance(self, ancestors: Ancestors) -> None:
        patch(self.gate, _BIASED, self._choose_and_weigh)

    @untraced
    def _choose_and_weigh(
        self,
        scores: paddle.Tensor,  # [tokens, experts]
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        self._check_sizes(k, n_group, topk_group)
        real, layout = self._rows(scores.shape[0])
        weights, indices = self._weigh(scores, real, layout)
        self._count_padding(indices)
        return weights, indices

    def _count_padding(self, indices: paddle.Tensor) -> None:
        """These gates' layers dispatch padding like any token, so it belongs in `rank_peak`."""
        real, self._real = self._real, None
        if real is not None and self._is_counting():
            self.layer.count_padding(indices, real)

    def _framework_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        return getattr(type(self.gate), _BIASED)(self.gate, scores, *self._sizes)[1]
