"""ERNIE 4.5 MoE, ERNIE 4.5 VL and `ernie_pretrain`.

The block around the gate chooses the experts, in some modes inside a fused dispatch op. So the
block keeps choosing even while we balance, and our kernel counts the same scores under the same
bias. We count before the tokens are all-gathered, so each counts once, and before a full expert
drops any.

An all-gather block hands its choices to the dispatch op, so they can be recorded and replaced. An
all-to-all block leaves the choice to that op, which reports it but cannot be given one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.integrations.adapter import Ancestors, Options
from paddle_qb.integrations.formers import FormersAdapter
from paddle_qb.integrations.framework_bias import FrameworkBias
from paddle_qb.integrations.patches import Arguments, mentions, tap, unpatch, with_globals

_ALL_TO_ALL = "fused_gate_logits_process"
_ALL_GATHER = "fused_gate_logits_process_fused"
# For each row of VL's bias, the suffix of its routed layer and the gate's parameter.
_MODALITIES = {":text": "weight", ":vision": "weight_1"}
# The methods in which an all-to-all block calls a dispatch op, in two spellings, and those ops.
_DISPATCH_METHODS = ("gate_and_dispatch", "gate_and_distpach")
_DISPATCH_OPS = ("moe_gate_dispatch", "moe_gate_dispatch_permute")
# With all of these, `ernie_pretrain` dispatches through an FP8 op instead.
_FP8_DISPATCH = ("use_quant_before_a2a", "use_combine_before_a2a", "use_fp8_fuse_node")


class _Scores(NamedTuple):
    """Both kinds are `[tokens, experts]`, for all tokens. A text token has the type 0."""

    text: paddle.Tensor
    vision: paddle.Tensor | None
    types: paddle.Tensor | None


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
        self.takes_one_from_each_group = bool(block.group_experts)
        self._is_recording_dispatch = False
        self._scores: _Scores | None = None  # until the dispatch op has chosen by them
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
                kind = _ObservedBias if self.observes else FrameworkBias
                bias = kind(gate, holder=holder, row=own_row, weight_name=weight_name)
            layer = self._add_layer(
                sizes[row],
                block.k,
                bias,
                suffix=suffix,
                sequence_parallel=bool(gate.config.sequence_parallel),
                spread_masked=False,
            )
            layer.expert_group = block.group if block.world_size > 1 else None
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
                self._reach_dispatch_in(block)

    def _balance(self, ancestors: Ancestors) -> None:
        self._observe(ancestors)

    def _see_all_gather(self, arguments: Arguments, result: tuple[Any, ...]) -> Any:
        is_steered = self._is_steered()
        if not (is_steered or self._is_counting()):
            return None
        weights_and_ids, text, vision = result
        scores = ranked = _Scores(text, vision, arguments.get("token_type_ids"))
        # Each of the k groups' best expert wins, so rank those first.
        if self._block.group_experts:
            groups = text.detach().reshape([text.shape[0], self._block.k, -1])
            ranked = scores._replace(text=(groups / groups.max(-1, keepdim=True)).flatten(1))
        if not is_steered:
            self._count_scores(ranked)
            return None
        ids = weights_and_ids.detach()[:, self._block.k :].astype("int64")
        if vision is None:
            given = self._steer([ids], ranked)[0]
            replaced = None if given is None else _weights_and_ids(text, given, given)
        else:
            replaced = self._replay_by_modality(ids, scores, ranked)
        return None if replaced is None else (replaced, text, vision)

    def _replay_by_modality(
        self, ids: paddle.Tensor, scores: _Scores, ranked: _Scores
    ) -> paddle.Tensor | None:
        text, vision = self._steer(self._split_ids(ids), ranked)
        if text is None or vision is None or scores.types is None:
            return None
        local = self._local_experts()[0]  # This block has as many experts of each kind.
        # A token may have no expert of the other kind, and that half is dropped below.
        text, vision = text.clip(min=0), vision.clip(min=0)
        as_text = _weights_and_ids(scores.text, text, text + text // local * local)
        as_vision = _weights_and_ids(scores.vision, vision, vision + (vision // local + 1) * local)
        is_text = scores.types.logical_not().unsqueeze(1).expand(as_text.shape)
        return paddle.where(is_text, as_text, as_vision)

    def _see_all_to_all(self, arguments: Arguments, result: tuple[Any, ...]) -> None:
        if not (self._is_recording_dispatch or self._is_counting()):
            return
        text, vision = result[0].detach(), None
        if len(self.layers) == 2:  # Each rank's text experts are followed by its vision experts.
            by_rank = text.reshape([text.shape[0], self._block.world_size, -1])
            parts = by_rank.split(self._block.num_local_multimodal_experts, axis=-1)
            text, vision = (part.flatten(1) for part in parts)
        scores = _Scores(text, vision, arguments.get("token_type_ids"))
        if self._is_recording_dispatch:
            self._scores = scores
        else:
            self._count_scores(scores)

    def _reach_dispatch_in(self, block: paddle.nn.Layer) -> None:
        name = next((each for each in _DISPATCH_METHODS if hasattr(block, each)), None)
        is_fp8 = all(getattr(self.gate.config, each, False) for each in _FP8_DISPATCH)
        refusal = None
        if name and mentions(getattr(block, name), _DISPATCH_OPS[0]) and not is_fp8:
            tap(block, name, around=self._run_dispatch)
        else:
            refusal = "this ERNIE block chooses inside an op that paddle_qb does not know"
        for layer in self.layers.values():
            layer.why_no_recording = refusal
            layer.why_no_replay = (
                f"ERNIE's all-to-all {type(block).__name__} chooses inside the fused "
                f"{_DISPATCH_OPS[0]} op, which cannot be given experts. Its all-gather block can"
            )

    def _run_dispatch(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_recording_dispatch = self._is_steered()
        if self._is_recording_dispatch:
            names = method.__func__.__globals__
            ops = {name: self._recorded(names[name]) for name in _DISPATCH_OPS if name in names}
            method = with_globals(method, **ops)
        return method(*args, **kwargs)

    def _recorded(self, op: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(op)  # The framework inspects its signature.
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            scores, self._scores, ids = self._scores, None, result[4].astype("int64")
            assert scores is not None, "the block scores its tokens before it dispatches them"
            self._steer([ids] if scores.vision is None else self._split_ids(ids), scores)
            return result

        return dispatch

    def _local_experts(self) -> list[int]:
        """How many of each kind a rank has."""
        return [each.routing.num_experts // self._block.world_size for each in self.layers.values()]

    def _split_ids(self, ids: paddle.Tensor) -> list[paddle.Tensor]:
        """Maps the framework's rank-by-rank ids to each modality's own ids; -1 for the other's."""
        text, vision = self._local_experts()
        rank, place, none = ids // (text + vision), ids % (text + vision), paddle.full_like(ids, -1)
        return [
            paddle.where(place < text, rank * text + place, none),
            paddle.where(place < text, none, rank * vision + place - text),
        ]

    def _count_scores(self, scores: _Scores) -> None:
        real = self._rows(scores.text.shape[0]).real
        masks = self._masks(real, scores)
        for layer, mask, each in zip(self.layers.values(), masks, scores, strict=False):
            layer.observe(None, mask, self.gate.training, each)
        if real is not None and self._dispatches_padding():
            self.layer.count_padding(self.layer.best_of(scores.text), real)

    def _dispatches_padding(self) -> bool:
        """Whether padding belongs in this pass's `rank_peak`. VL has no `rank_peak`."""
        return len(self.layers) == 1 and self.layer.expert_group is not None and self._is_counting()

    def _steer(self, choices: list[paddle.Tensor], scores: _Scores) -> list[paddle.Tensor | None]:
        """Every routed layer is called, even without tokens, since routes have a row for each."""
        real, layout = self._rows(scores.text.shape[0])
        masks = self._masks(real, scores)
        if len(masks) < len(self.layers):
            masks.append(paddle.zeros(choices[0].shape[:1], "bool"))
            choices = [*choices, paddle.full_like(choices[0], -1)]
        parts = zip(self.layers.values(), choices, masks, scores, strict=False)
        training = self.gate.training
        given = [layer.steer(ids, mask, training, each, layout) for layer, ids, mask, each in parts]
        if real is not None and self._dispatches_padding():
            self.layer.count_padding(choices[0] if given[0] is None else given[0], real)
        return given

    def _masks(self, real: paddle.Tensor | None, scores: _Scores) -> list[paddle.Tensor | None]:
        """The real text tokens, and if the pass has that kind, the real vision tokens."""
        if scores.vision is None or (types := scores.types) is None:
            return [real]
        # A model gives all its layers the same types.
        split, key = functools.partial(_by_modality, types, real), ("types", id(real), len(types))
        return list(self._padding.once_a_pass(key, split) if self._padding else split())


class _ObservedBias(FrameworkBias):
    """Reads the bias as float32, which our kernel needs, even if the job has cast it."""

    def read(self) -> paddle.Tensor:
        bias = super().read()
        return bias if bias.dtype == paddle.float32 else bias.detach().astype("float32")


def _weights_and_ids(
    scores: paddle.Tensor, experts: paddle.Tensor, framework_ids: paddle.Tensor
) -> paddle.Tensor:
    """`[tokens, 2k]`, as an all-gather block packs them for one collective."""
    return paddle.concat([scores.take_along_axis(experts, 1), framework_ids.astype("float32")], -1)


def _by_modality(
    types: paddle.Tensor, real: paddle.Tensor | None
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The masks of the real text tokens and of the real vision tokens."""
    is_text = types.logical_not() if real is None else real & types.logical_not()
    return is_text, ~is_text if real is None else real ^ is_text


def _text_only_blocks(ancestors: Ancestors) -> list[paddle.nn.Layer]:
    """VL sends a micro-batch without images through a second block, which a lambda hides."""
    return [layer.mlp_text() for layer in ancestors[1:2] if hasattr(layer, "mlp_text")]
