"""Which rows of a PaddleFormers gate are padding. The gate is not told, but its attention is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.balance.backward import in_backward
from paddle_qb.integrations.patches import Tap, patch
from paddle_qb.log import warn_once
from paddle_qb.parallel.groups import hybrid_group, model_parallel_size

_TRAILING_PADS = "_qb_trailing_pads"
_MASKS = ("attention_mask", "attn_mask_startend_row_indices")


class TrailingPads:
    """Where a model is given no mask at all, each row's closing run of pad tokens is padding."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.real: paddle.Tensor | None = None  # bool [batch, sequence]

    @classmethod
    def of(cls, model: paddle.nn.Layer) -> TrailingPads:
        if _TRAILING_PADS not in vars(model):
            pads = cls(getattr(model, "config", None))
            patch(model, _TRAILING_PADS, pads)
            patch(model, "forward", Tap(model.forward, pads._see))
        return vars(model)[_TRAILING_PADS]

    def _see(self, inputs: dict[str, Any]) -> None:
        input_ids, pad = inputs.get("input_ids"), getattr(self._config, "pad_token_id", None)
        is_masked = any(inputs.get(name) is not None for name in _MASKS)
        self.real = None
        if isinstance(input_ids, paddle.Tensor) and pad is not None and not is_masked:
            self.real = (input_ids != pad).astype("int32").flip(-1).cumsum(-1).flip(-1) > 0


class Padding:
    """Listens to one decoder layer's attention, and hands its gate the mask of the same tokens."""

    def __init__(
        self, attention: paddle.nn.Layer, pads: TrailingPads | None, gate_is_split: bool
    ) -> None:
        self._attention = attention
        self._pads = pads
        self._gate_is_split = gate_is_split
        self._real: paddle.Tensor | None = None

    @classmethod
    def watching(
        cls, ancestors: Sequence[paddle.nn.Layer], *, gate_is_split: bool
    ) -> Padding | None:
        decoder, model = (_holder_of(name, ancestors) for name in ("self_attn", "embed_tokens"))
        if decoder is None:
            return None
        attention = decoder.self_attn
        padding = cls(attention, None if model is None else TrailingPads.of(model), gate_is_split)
        patch(attention, "forward", Tap(attention.forward, padding._see))
        return padding

    def take(self, rows: int) -> paddle.Tensor | None:
        """bool `[rows]`, true for a real token; None where nothing is known."""
        real, self._real = self._real, None
        if real is not None and real.shape[0] != rows:
            _warn_of_misfit(real.shape, rows)
            return None
        return real

    def _see(self, inputs: dict[str, Any]) -> None:
        self._real = None
        if in_backward() or not self._attention.training or "hidden_states" not in inputs:
            return
        config = getattr(self._attention, "config", None)
        parts = model_parallel_size() if getattr(config, "sequence_parallel", False) else 1
        real = self._real_tokens(inputs, math.prod(inputs["hidden_states"].shape[:-1]) * parts)
        if real is not None and parts > 1 and self._gate_is_split:
            real = real.reshape([parts, -1])[hybrid_group().get_model_parallel_rank()]
        self._real = None if real is None else real.flatten()

    def _real_tokens(self, inputs: dict[str, Any], tokens: int) -> paddle.Tensor | None:
        """bool `[batch, sequence]`."""
        if self._pads and self._pads.real is not None:
            # The model holds back the last ids for its multi-token heads.
            real = self._pads.real[:, : tokens // self._pads.real.shape[0]]
        elif (real := _attended(inputs)) is None:
            return None
        if real.shape[0] == 1 and tokens % real.shape[1] == 0:
            real = real.expand([tokens // real.shape[1], -1])
        if math.prod(real.shape) != tokens:
            _warn_of_misfit(real.shape, tokens)
            return None
        return real


def _attended(inputs: dict[str, Any]) -> paddle.Tensor | None:
    """A token is real if it attends to itself."""
    if (hidden_from := inputs.get("attn_mask_startend_row_indices")) is not None:
        first_row = hidden_from[:, 0] if hidden_from.ndim == 3 else hidden_from[:, 0, :, 0]
        return first_row > paddle.arange(first_row.shape[-1], dtype=first_row.dtype)
    if (mask := inputs.get("attention_mask")) is None:
        return None
    if mask.ndim == 2:
        return mask.astype("bool")
    queries, keys = mask.shape[-2:]
    own = paddle.diagonal(mask[:, 0] if mask.ndim == 4 else mask, keys - queries, 1, 2)
    return own.astype("float32") > -1 if own.is_floating_point() else own.astype("bool")


def _holder_of(name: str, ancestors: Sequence[paddle.nn.Layer]) -> paddle.nn.Layer | None:
    return next((layer for layer in ancestors if name in sublayers_of(layer)), None)


def _warn_of_misfit(shape: list[int], rows: int) -> None:
    warn_once(
        "padding unknown",
        f"An attention mask for {shape} tokens does not fit a layer's {rows} rows, so padding is "
        "counted like real tokens.",
    )
