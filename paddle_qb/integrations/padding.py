"""Finds the padding rows of a PaddleFormers gate. The gate gets no mask, but the attention does."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.balance.token_layout import FLAT, SubBatch, TokenLayout
from paddle_qb.integrations.adapter import Ancestors
from paddle_qb.integrations.patches import Arguments, parameter_names, patch, tap
from paddle_qb.kernels.tensor_checks import MaskReader
from paddle_qb.parallel.groups import hybrid_group, model_parallel_size

_FORWARD_PASS = "_qb_forward_pass"
_ATTENTIONS = ("self_attn", "linear_attn")
_ROW_INDICES = ("attn_mask_startend_row_indices", "attn_mask_start_row_indices")
_MASKS = (*_ROW_INDICES, "attention_mask")
_SUB_BATCH = "moe_subbatch_token_num_before_dispatch"
IDS = "input_ids"
REAL = "real"  # bool [batch, sequence], from pipeline_padding.py

# The name and value of the argument that shows where the padding is.
Source = tuple[str, paddle.Tensor]
_Masks = TypeVar("_Masks")


class Rows(NamedTuple):
    """What is known of the rows of one call of a gate."""

    real: paddle.Tensor | None  # bool [rows], true for a real token
    layout: TokenLayout


UNKNOWN_ROWS = Rows(None, FLAT)


class Pipeline(NamedTuple):
    """What the stages of a pipeline class are given."""

    place_of_ids: int = 0  # among the first stage's inputs; later ones get the hidden states there
    sends_positions: bool = False
    takes_masks: bool = True


# PaddleFormers' own. PaddleFleet's routers are given their padding.
_PIPELINES = {
    "GeneralModelForCausalLMPipe": Pipeline(sends_positions=True),
    "ErnieMoEForCausalLMPipe": Pipeline(),
    # It makes its mask from the offsets of packed sequences, where padding is one more sequence.
    "Ernie4_5_VLMoeForConditionalGenerationPipe": Pipeline(place_of_ids=1, takes_masks=False),
}


class ForwardPass:
    """The inputs of a model's current pass. Its layers share each mask that is computed."""

    def __init__(self, config: Any, *, is_stage: bool) -> None:
        self.config = config
        self.is_stage = is_stage
        self.source: Source | None = None
        self.masks: dict[Hashable, Any] | None = None  # None between passes
        self._reader = MaskReader()

    @classmethod
    def of(cls, ancestors: Ancestors) -> ForwardPass | None:
        """A multimodal model gives its inner models no ids, so we listen to all of them."""
        if stage := next(filter(pipeline_of, ancestors), None):
            return cls.of_stage(stage)
        models = [each for each in ancestors if IDS in parameter_names(each, "forward")]
        if not models:
            return None
        if _FORWARD_PASS not in vars(models[0]):
            current = cls(getattr(models[0], "config", None), is_stage=False)
            patch(models[0], _FORWARD_PASS, current)
            for model in models:
                tap(model, "forward", before=current.see, at_exit=current.end)
        return vars(models[0])[_FORWARD_PASS]

    @classmethod
    def of_stage(cls, stage: paddle.nn.Layer) -> ForwardPass:
        """pipeline_padding.py begins and ends its passes."""
        if _FORWARD_PASS not in vars(stage):
            patch(stage, _FORWARD_PASS, cls(stage.config, is_stage=True))
        return vars(stage)[_FORWARD_PASS]

    @property
    def pad_id(self) -> int | None:
        return getattr(self.config, "pad_token_id", None)

    def see(self, arguments: Arguments) -> None:
        names = _MASKS if self.pad_id is None else (*_MASKS, IDS)
        self._refuse_additive(arguments.get("attention_mask"))
        self.begin(_source_in(arguments, names) or self.source)

    def begin(self, source: Source | None) -> None:
        self.source, self.masks = source, {}

    def end(self) -> None:
        self.source = self.masks = None

    def _refuse_additive(self, mask: Any) -> None:
        """The frameworks cast a 2-D mask to booleans, which inverts an additive mask."""
        if isinstance(mask, paddle.Tensor) and mask.ndim == 2 and mask.is_floating_point():
            self._reader.as_booleans(mask, mask.shape)


class Padding:
    """Finds a gate's padding mask from the arguments of the same decoder layer's attention."""

    def __init__(
        self, attention: paddle.nn.Layer, current: ForwardPass | None, gate_is_split: bool
    ) -> None:
        self._attention = attention
        self._pass = current
        self._gate_is_split = gate_is_split
        self._source: Source | None = None
        self._shape: tuple[int, ...] | None = None  # of the tokens, until the gate has had them all
        self._columns_taken = 0  # by the sub-batches so far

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
        self._source = self._shape = None
        if (hidden := arguments.get("hidden_states")) is None:
            return
        self._shape, self._columns_taken = tuple(hidden.shape[:-1]), 0
        current = self._pass
        given = current.source if current else None
        # A whole model that gets no mask makes a causal one, which says nothing about padding. A
        # stage is sent the real tokens only if it has no mask that shows them.
        is_whole = current and not current.is_stage
        is_made_up = given and given[0] == (IDS if is_whole else REAL)
        self._source = given if is_made_up else _source_in(arguments, _MASKS) or given

    def take(self, rows: int) -> Rows:
        """For the gate's next call, which has all of the attention's tokens or a sub-batch."""
        source, shape = self._source, self._shape
        if shape is None:
            return UNKNOWN_ROWS
        layout = self._layout(shape, rows)
        sub_batch = layout.sub_batch if layout else None
        if sub_batch and sub_batch.stop < sub_batch.length:
            self._columns_taken = sub_batch.stop
        else:
            self._source = self._shape = None
        if source is None:
            return Rows(None, layout or FLAT)
        if layout is None:
            raise _unknown_padding(
                f"a gate was given {rows} rows after its attention had tokens of shape "
                f"{list(shape)}, and paddle_qb does not know how they were cut. To run an MoE "
                f"block in sub-batches, use {_SUB_BATCH}"
            )
        key = id(source[1]), shape, self._gate_is_split
        # The source is stored with the mask, so that no other object can get its id.
        _, real = self.once_a_pass(key, lambda: (source, self._real_rows(*source, shape)))
        return Rows(sub_batch.cut(real) if sub_batch else real, layout)

    def once_a_pass(self, key: Hashable, work_out: Callable[[], _Masks]) -> _Masks:
        """`work_out()`, shared by all layers in one pass of the model or the pipeline stage."""
        masks = self._pass.masks if self._pass else None
        if masks is None:
            return work_out()
        if key not in masks:
            masks[key] = work_out()
        return masks[key]

    def _setting(self, name: str) -> Any:
        return getattr(getattr(self._attention, "config", None), name, None)

    def _sequence_parallel_ranks(self) -> int:
        return model_parallel_size() if self._setting("sequence_parallel") else 1

    def _layout(self, shape: tuple[int, ...], rows: int) -> TokenLayout | None:
        """None if the gate's rows are not a known part of the attention's tokens."""
        ranks = self._sequence_parallel_ranks()
        sequences = shape[0] if len(shape) == 2 and ranks == 1 else None
        gathered = 1 if self._gate_is_split else ranks
        tokens, start = math.prod(shape) * gathered, self._columns_taken
        if rows == tokens:
            return TokenLayout(sequences)
        # The frameworks cut each sequence, or under sequence parallelism each rank's flat tokens.
        lanes = sequences or gathered
        length, stop = tokens // lanes, start + rows // lanes
        if (self._setting(_SUB_BATCH) or 0) > 0 and not rows % lanes and stop <= length:
            return TokenLayout(sequences, SubBatch(lanes, length, start, stop))
        return None

    def _real_rows(self, name: str, given: paddle.Tensor, shape: tuple[int, ...]) -> paddle.Tensor:
        ranks = self._sequence_parallel_ranks()
        tokens = math.prod(shape) * ranks
        if name == IDS and self._pass:
            real = before_trailing(self._pass.pad_id, given)
        else:
            real = given if name == REAL else _attended(name, given)
        batch, width = real.shape
        if len(shape) == 2 and ranks == 1:
            batch = shape[0]
        elif batch == 1 and not tokens % width:
            batch = tokens // width
        length = tokens // batch
        if real.shape[0] not in (1, batch) or width < length or batch * length != tokens:
            raise _unknown_padding(
                f"{name} is for tokens of shape {list(real.shape)}, but a layer has {tokens}. Give "
                "the model an attention mask that covers exactly its tokens"
            )
        if width > length:
            # A model holds back the last ids for its multi-token heads. A mask begins with the
            # tokens that are in the cache.
            real = real[:, :length] if name in (IDS, REAL) else real[:, width - length :]
        if real.shape[0] < batch:
            real = real.expand([batch, length])
        if ranks > 1 and self._gate_is_split:
            real = real.reshape([ranks, -1])[hybrid_group().get_model_parallel_rank()]
        return real.reshape([-1]).contiguous()


def pipeline_of(layer: paddle.nn.Layer) -> Pipeline | None:
    """None unless the layer is a stage of a pipeline that we know."""
    names = (each.__name__ for each in type(layer).__mro__)
    return next((_PIPELINES[name] for name in names if name in _PIPELINES), None)


def before_trailing(pad_id: int | None, ids: paddle.Tensor) -> paddle.Tensor:
    """bool `[batch, sequence]`. Inside a row the pad id is a real token: often it is also EOS."""
    return (ids != pad_id).astype("int32").flip(-1).cumsum(-1).flip(-1) > 0


def _source_in(arguments: Arguments, names: tuple[str, ...]) -> Source | None:
    found = ((name, arguments.get(name)) for name in names)
    return next((each for each in found if isinstance(each[1], paddle.Tensor)), None)


def _attended(name: str, mask: paddle.Tensor) -> paddle.Tensor:
    """bool `[batch, sequence]`. A token is real if it attends to itself."""
    if name in _ROW_INDICES:
        hidden_from = mask[:, 0] if mask.ndim == 3 else mask[:, 0, :, 0]
        return hidden_from > paddle.arange(hidden_from.shape[-1], dtype=hidden_from.dtype)
    if mask.ndim == 2:
        return mask.astype("bool")
    queries, keys = mask.shape[-2:]
    mask = mask[:, 0] if mask.ndim == 4 else mask
    # A single row may stand for all queries.
    own = mask[:, 0] if queries == 1 else paddle.diagonal(mask, keys - queries, 1, 2)
    if not own.is_floating_point():
        return own.astype("bool")
    # A real token has 0 in an additive mask, and 1 in the float masks of PaddleFormers' collator.
    own = own.astype("float32")
    return own > own.max().clip(0, 1) - 1


def _unknown_padding(cause: str) -> ValueError:
    return ValueError(f"cannot keep padding out of the counts: {cause}")
