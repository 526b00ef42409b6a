"""Which rows of a PaddleFormers gate are padding. The gate is not told, but its attention is."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.integrations.adapter import Ancestors
from paddle_qb.integrations.patches import Arguments, parameter_names, patch, tap
from paddle_qb.log import warn_once
from paddle_qb.parallel.groups import hybrid_group, model_parallel_size

_FORWARD_PASS = "_qb_forward_pass"
_ATTENTIONS = ("self_attn", "linear_attn")
_ROW_INDICES = ("attn_mask_startend_row_indices", "attn_mask_start_row_indices")
_MASKS = (*_ROW_INDICES, "attention_mask")
_IDS = "input_ids"

# The name of the argument that tells where the padding is, and its value.
_Source = tuple[str, paddle.Tensor]
_Masks = TypeVar("_Masks")


class ForwardPass:
    """What a model's running pass was given. Its layers share each mask that is worked out."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.source: _Source | None = None
        self.masks: dict[Hashable, Any] | None = None  # None between passes

    @classmethod
    def of(cls, ancestors: Ancestors) -> ForwardPass | None:
        """None for a pipeline stage. A multimodal model gives its inner ones no ids."""
        models = [each for each in ancestors if _IDS in parameter_names(each, "forward")]
        if not models:
            return None
        if _FORWARD_PASS not in vars(models[0]):
            current = cls(getattr(models[0], "config", None))
            patch(models[0], _FORWARD_PASS, current)
            for model in models:
                tap(model, "forward", before=current.begin, at_exit=current.end)
        return vars(models[0])[_FORWARD_PASS]

    def begin(self, arguments: Arguments) -> None:
        has_pad_id = getattr(self.config, "pad_token_id", None) is not None
        names = (*_MASKS, _IDS) if has_pad_id else _MASKS
        self.source = _source_in(arguments, names) or self.source
        self.masks = {}

    def end(self) -> None:
        self.source = self.masks = None


class Padding:
    """Finds a gate's padding mask from the arguments of the same decoder layer's attention."""

    def __init__(
        self, attention: paddle.nn.Layer, current: ForwardPass | None, gate_is_split: bool
    ) -> None:
        self._attention = attention
        self._pass = current
        self._gate_is_split = gate_is_split
        self._source: _Source | None = None
        self._rows = 0

    @classmethod
    def watching(cls, ancestors: Ancestors, *, gate_is_split: bool) -> Padding | None:
        children = (sublayers_of(layer).get(name) for layer in ancestors for name in _ATTENTIONS)
        attention = next((each for each in children if each is not None), None)
        if attention is None:
            return None
        padding = cls(attention, ForwardPass.of(ancestors), gate_is_split)
        tap(attention, "forward", before=padding.see)
        return padding

    def see(self, arguments: Arguments) -> None:
        """A model that is given no mask makes a causal one, which says nothing about padding."""
        self._source = None
        if (hidden := arguments.get("hidden_states")) is not None:
            given = self._pass.source if self._pass else None
            is_unmasked = given is not None and given[0] == _IDS
            self._source = given if is_unmasked else _source_in(arguments, _MASKS) or given
            self._rows = math.prod(hidden.shape[:-1])

    def take(self, rows: int) -> paddle.Tensor | None:
        """bool `[rows]`, true for a real token; None where nothing is known."""
        source, self._source = self._source, None
        if source is None:
            return None
        key = id(source[1]), self._rows, self._gate_is_split
        # The source is stored with the mask, so that no other object can get its id.
        _, real = self.once_a_pass(key, lambda: (source, self._real_rows(*source)))
        if real is not None and real.shape[0] != rows:
            _warn_of_misfit(real.shape, rows)
            return None
        return real

    def once_a_pass(self, key: Hashable, work_out: Callable[[], _Masks]) -> _Masks:
        """`work_out()`, shared by all layers in one pass. Under PP each layer runs it anew."""
        masks = self._pass.masks if self._pass else None
        if masks is None:
            return work_out()
        if key not in masks:
            masks[key] = work_out()
        return masks[key]

    def _real_rows(self, name: str, given: paddle.Tensor) -> paddle.Tensor | None:
        config = getattr(self._attention, "config", None)
        parts = model_parallel_size() if getattr(config, "sequence_parallel", False) else 1
        tokens = self._rows * parts
        if name == _IDS and self._pass:
            # The model holds back the last ids for its multi-token heads.
            real = _before_trailing(self._pass.config.pad_token_id, given)
            real = real[:, : tokens // real.shape[0]]
        else:
            real = _attended(name, given)
        if real.shape[0] == 1 and tokens % real.shape[1] == 0:
            real = real.expand([tokens // real.shape[1], -1])
        if math.prod(real.shape) != tokens:
            _warn_of_misfit(real.shape, tokens)
            return None
        if parts > 1 and self._gate_is_split:
            real = real.reshape([parts, -1])[hybrid_group().get_model_parallel_rank()]
        return real.reshape([-1]).contiguous()


def _source_in(arguments: Arguments, names: tuple[str, ...]) -> _Source | None:
    found = ((name, arguments.get(name)) for name in names)
    return next((each for each in found if isinstance(each[1], paddle.Tensor)), None)


def _before_trailing(pad_id: int, ids: paddle.Tensor) -> paddle.Tensor:
    """bool `[batch, sequence]`. Inside a row the pad id is a real token: often it is also EOS."""
    return (ids != pad_id).astype("int32").flip(-1).cumsum(-1).flip(-1) > 0


def _attended(name: str, mask: paddle.Tensor) -> paddle.Tensor:
    """bool `[batch, sequence]`. A token is real if it attends to itself."""
    if name in _ROW_INDICES:
        hidden_from = mask[:, 0] if mask.ndim == 3 else mask[:, 0, :, 0]
        return hidden_from > paddle.arange(hidden_from.shape[-1], dtype=hidden_from.dtype)
    if mask.ndim == 2:
        return mask.astype("bool")
    queries, keys = mask.shape[-2:]
    own = paddle.diagonal(mask[:, 0] if mask.ndim == 4 else mask, keys - queries, 1, 2)
    return own.astype("float32") > -1 if own.is_floating_point() else own.astype("bool")


def _warn_of_misfit(shape: list[int], rows: int) -> None:
    warn_once(
        "padding unknown",
        f"An attention mask for {shape} tokens does not fit a layer's {rows} rows, so padding is "
        "counted like real tokens.",
    )
