"""ERNIE 4.5 MoE, ERNIE 4.5 VL and `ernie_pretrain`.

The block around the gate chooses the experts, in some modes inside a fused dispatch op. So it goes
on choosing, even while we balance, and our kernel counts the same scores under the same bias. That
is before tokens are all-gathered, so each counts once, and before a full expert drops any.
"""

from __future__ import annotations

import functools
from typing import Any

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.integrations.adapter import Ancestors, Options
from paddle_qb.integrations.formers import FormersAdapter
from paddle_qb.integrations.host_bias import HostBias
from paddle_qb.integrations.patches import Arguments, tap, unpatch

_ALL_TO_ALL = "fused_gate_logits_process"
_ALL_GATHER = "fused_gate_logits_process_fused"
# For each row of VL's bias, the suffix of its routed layer and the gate's parameter.
_MODALITIES = {":text": "weight", ":vision": "weight_1"}


class ErnieAdapter(FormersAdapter):
    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return any(
            hasattr(block, _ALL_TO_ALL) and sublayers_of(block).get("gate") is layer
            for block in ancestors[:1]
        )

    @staticmethod
    def has_bias(gate: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return ancestors[0].use_correction_bias

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._block = block = ancestors[0]
        sizes = (
            gate.num_experts if isinstance(gate.num_experts, list | tuple) else [gate.num_experts]
        )
        if len(sizes) > 1 and not (len(sizes) == 2 and gate.config.moe_use_hard_gate):
            raise ValueError("it needs moe_use_hard_gate, with text and vision experts only")
        kinds = _MODALITIES if len(sizes) == 2 else {"": "weight"}
        for row, (suffix, weight_name) in enumerate(kinds.items()):
            bias = None
            if block.use_correction_bias:
                holder, own_row = block.moe_statics, row if suffix else None
                kind = _ObservedBias if self.observes else HostBias
                bias = kind(gate, holder=holder, row=own_row, weight_name=weight_name)
            layer = self._add_layer(
                sizes[row],
                block.k,
                bias,
                suffix=suffix,
                sequence_parallel=bool(gate.config.sequence_parallel),
            )
            layer.expert_group = block.group if block.world_size > 1 else None
            layer.why_no_replay = "ERNIE chooses its experts itself"
            if suffix:
                layer.why_no_rank_peak = (
                    "each EP rank of ERNIE 4.5 VL computes text and vision experts together, and "
                    "their loads are counted apart"
                )

    def unhook(self, ancestors: Ancestors) -> None:
        for block in _text_only_blocks(ancestors):
            unpatch(block)

    def _observe(self, ancestors: Ancestors) -> None:
        for block in self._block, *_text_only_blocks(ancestors):
            if hasattr(block, _ALL_GATHER):
                tap(block, _ALL_GATHER, after=self._see_all_gather)
            else:
                tap(block, _ALL_TO_ALL, after=self._see_all_to_all)

    def _balance(self, ancestors: Ancestors) -> None:
        self._observe(ancestors)

    def _see_all_gather(self, arguments: Arguments, result: tuple[Any, ...]) -> None:
        if not self._is_counting():
            return
        _, text, vision = result
        if self._block.group_experts:  # The best of each of k groups wins, so make those the best.
            groups = text.detach().reshape([text.shape[0], self._block.k, -1])
            text = (groups / groups.max(-1, keepdim=True)).flatten(1)
        self._count_scores(text, vision, arguments.get("token_type_ids"))

    def _see_all_to_all(self, arguments: Arguments, result: tuple[Any, ...]) -> None:
        if not self._is_counting():
            return
        text, vision = result[0].detach(), None
        if len(self.layers) == 2:  # Each rank's text experts are followed by its vision experts.
            by_rank = text.reshape([text.shape[0], self._block.world_size, -1])
            parts = by_rank.split(self._block.num_local_multimodal_experts, axis=-1)
            text, vision = (part.flatten(1) for part in parts)
        self._count_scores(text, vision, arguments.get("token_type_ids"))

    def _count_scores(
        self, text: paddle.Tensor, vision: paddle.Tensor | None, types: paddle.Tensor | None
    ) -> None:
        """Both scores are `[tokens, experts]`, for all tokens. A text token has the type 0."""
        real, training = self._real(text.shape[0]), self.gate.training
        text_layer, *others = self.layers.values()
        if vision is None or types is None:
            text_layer.observe(None, real, training, text)
            return
        # A model gives all its layers the same types.
        split, key = functools.partial(_by_modality, types, real), ("types", id(real), len(types))
        is_text, is_vision = self._padding.once_a_pass(key, split) if self._padding else split()
        text_layer.observe(None, is_text, training, text)
        others[0].observe(None, is_vision, training, vision)


class _ObservedBias(HostBias):
    """The job may have cast it, and our kernel takes float32 alone."""

    def read(self) -> paddle.Tensor:
        bias = super().read()
        return bias if bias.dtype == paddle.float32 else bias.detach().astype("float32")


def _by_modality(
    types: paddle.Tensor, real: paddle.Tensor | None
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The masks of the real text tokens and of the real vision tokens."""
    is_text = types.logical_not() if real is None else real & types.logical_not()
    return is_text, ~is_text if real is None else real ^ is_text


def _text_only_blocks(ancestors: Ancestors) -> list[paddle.nn.Layer]:
    """VL sends a micro-batch without images through a second block, which a lambda hides."""
    return [layer.mlp_text() for layer in ancestors[1:2] if hasattr(layer, "mlp_text")]
