"""The frameworks' expert-parallel layers. To add one, write a function and a row of `_BLOCKS`.

Each function makes the layer's dispatcher see slots where the gate chose experts. The gate, its
losses and its counts keep the experts' own numbers.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle.distributed.communication.group import Group

from paddle_qb.integrations.patches import with_globals
from paddle_qb.moving import copy_hooks
from paddle_qb.moving.copies import Copies
from paddle_qb.moving.hooks import Hooks
from paddle_qb.moving.translation import Translation
from paddle_qb.parallel.groups import expert_parallel_group

_FP8_SETTINGS = ("fp8", "use_fp8", "use_fp8_mlp", "dsv3_use_fp8_gemm")
_ERNIES_OP = "moe_gate_dispatch_partial_nosoftmaxtopk"


class Dispatcher(NamedTuple):
    group: Group
    experts: paddle.nn.Layer  # a list with None for other ranks' experts, or their stacked weights
    hook: Callable[[Translation, Hooks], None]
    hook_copies: Callable[[Any, Copies, Translation, Hooks], None] | None = None  # after `hook`


def dispatcher_of(block: paddle.nn.Layer) -> Dispatcher:
    """Raises with the reason if the block's experts cannot move."""
    names = (f"{each.__module__}.{each.__name__}" for each in type(block).__mro__)
    row = next((_BLOCKS[key] for name in names for key in _BLOCKS if name.endswith(key)), None)
    if row is None and expert_parallel_group() is None:
        raise ValueError("the job has no expert parallelism")
    if row is None:
        raise ValueError(f"{type(block).__name__} is no expert-parallel layer that it knows")
    for holder in (block, getattr(block, "config", None)):
        if name := next((each for each in _FP8_SETTINGS if getattr(holder, each, None)), None):
            raise ValueError(f"under {name} the experts keep quantised copies of their weights")
    found = row(block)
    if found.group is None or found.group.nranks < 2:
        raise ValueError("the job has no expert parallelism")
    return found


def _modular(block: Any) -> Dispatcher:
    def hook(translation: Translation, hooks: Hooks) -> None:
        if block.moe_token_dispatcher_type == "deepep":
            _translate_after_top_k(block.token_dispatcher._comm_manager, translation, hooks)
            return
        hooks.around(block, "_forward_with_ep_parallel", _with_one_sequence)
        columns = ("gates_masked", "mask")
        _translate_arguments(block, "_forward_with_ep_parallel", translation, hooks, columns)

    return Dispatcher(block.moe_group, block.experts, hook, copy_hooks.hook_modular)


def _flex(block: Any) -> Dispatcher:
    hook = functools.partial(_translate_after_top_k, block.token_dispatcher._comm_manager)
    return Dispatcher(block.moe_group, block.experts, hook, copy_hooks.hook_flex)


def _fleet(block: Any) -> Dispatcher:
    kind, dispatcher = block.moe_token_dispatcher_type, getattr(block, "token_dispatcher", None)
    stacks = getattr(block, "grouped_gemm_experts", None)
    if kind not in ("alltoall", "deepep", "hybridep"):
        raise ValueError(f"the {kind} dispatcher does not give each expert to one rank")
    if stacks is not None and type(stacks).__name__ != "GroupedMLPExpert":
        raise ValueError(f"it does not know how {type(stacks).__name__} keeps its weights")

    def hook(translation: Translation, hooks: Hooks) -> None:
        translate = functools.partial(_translate_arguments, dispatcher)
        if kind == "deepep":
            _translate_after_top_k(vars(dispatcher)["_comm_manager"], translation, hooks)
        else:
            columns = ("probs", "mask", "routing_map")
            translate("dispatch_preprocess", translation, hooks, columns, "topk_indices")
        if hasattr(dispatcher, "dispatch_preprocess_overlap"):
            translate("dispatch_preprocess_overlap", translation, hooks, (), "token_indices")

    return Dispatcher(block.moe_group, block.experts if stacks is None else stacks, hook)


def _ernie(block: Any) -> Dispatcher:
    if block.multimodal_experts:
        raise ValueError("ERNIE VL's ranks hold text and vision experts together")
    if block.use_padding and block.world_size > 1:
        raise ValueError(
            "every expert computes its full capacity, so no rank is busier than another. Set "
            "moe_multimodal_dispatch_use_allgather to v2-alltoall-unpad"
        )

    def hook(translation: Translation, hooks: Hooks) -> None:
        hooks.around(block, "fused_gate_and_dispatch", _ErniesDispatch(block, translation))

    return Dispatcher(block.group, block.experts, hook)


# The keys are the ends of base classes' full names.
_BLOCKS: dict[str, Callable[[Any], Dispatcher]] = {
    ".modular_moe_layer.ModularMoELayer": _modular,
    ".transformers.moe_layer.MoEFlexTokenLayer": _flex,
    ".moe.moe_layer.MoELayer": _fleet,
    ".nn.moe.moe_allgather_layer.MOEAllGatherLayerV2": _ernie,
}


def _translate_after_top_k(manager: Any, translation: Translation, hooks: Hooks) -> None:
    """DeepEP's manager computes `token_indices`, and sends the tokens by those alone."""

    def set_up(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        if translation.is_needed:
            manager.token_indices = translation.of_ids(manager.token_indices)

    hooks.around(manager, "setup_metadata", set_up)


def _translate_arguments(
    owner: Any,
    name: str,
    translation: Translation,
    hooks: Hooks,
    columns: tuple[str, ...],
    ids: str = "",
) -> None:
    """`columns` and `ids` name the method's arguments `[tokens, experts]` and `[tokens, k]`."""
    names = list(inspect.signature(getattr(owner, name)).parameters)
    changes = dict.fromkeys(columns, translation.of_columns) | {ids: translation.of_ids}
    if len(changes.keys() & names) < (2 if columns else 1):
        raise ValueError(f"{type(owner).__name__}.{name} has arguments that it does not know")

    def translated(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not translation.is_needed:
            return method(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        known = (each for each in changes if given.get(each) is not None)
        return method(**given | {each: changes[each](given[each]) for each in known})

    hooks.around(owner, name, translated)


def _with_one_sequence(
    method: Callable[..., Any], hidden_states: paddle.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Given several sequences, PaddleFormers 1.2's alltoall layer mixes up slots' tokens."""
    return method(hidden_states.reshape([-1, hidden_states.shape[-1]]), *args, **kwargs)


class _ErniesDispatch:
    """ERNIE's op takes the experts' ids, and also counts the tokens for the bias and the loss."""

    _COUNTS_FOR_THE_LOSS = 3

    def __init__(self, block: Any, translation: Translation) -> None:
        self._block, self._translation = block, translation
        method = block.fused_gate_and_dispatch
        op = method.__func__.__globals__[_ERNIES_OP]
        dispatch = functools.wraps(op)(functools.partial(self._dispatch, op))
        self._method = with_globals(method, **{_ERNIES_OP: dispatch})

    def __call__(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._translation.is_needed:
            return method(*args, **kwargs)
        result, counts = list(self._method(*args, **kwargs)), self._COUNTS_FOR_THE_LOSS
        result[counts] = self._translation.by_expert(result[counts])
        return tuple(result)

    def _dispatch(
        self, op: Any, tokens: Any, weights: Any, ids: paddle.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = op(tokens, weights, self._translation.of_ids(ids), *args, **kwargs)
        if self._block.use_correction_bias:  # The block is about to add its counts in slot order.
            by_slot = result[-1].detach()
            self._block.moe_statics.expert_usage[0] += (
                self._translation.by_expert(by_slot) - by_slot
            )
        return result
