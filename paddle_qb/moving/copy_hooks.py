"""Makes PaddleFormers' layers see the spare slots during one call.

A layer without copies, and any layer in evaluation, runs as if there were no spare slots.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb.integrations.patches import patched
from paddle_qb.moving.copies import Copies
from paddle_qb.moving.hooks import Hooks
from paddle_qb.moving.translation import Translation


def hook_modular(block: Any, copies: Copies, translation: Translation, hooks: Hooks) -> None:
    is_deep_ep = block.moe_token_dispatcher_type == "deepep"
    sizes = {"num_experts": copies.slots, "num_experts_per_device": copies.slots_a_rank}

    def forward(
        method: Callable[..., Any],
        hidden: paddle.Tensor,
        ids: paddle.Tensor,
        weights: paddle.Tensor,
        gates: paddle.Tensor,
        mask: paddle.Tensor,
        priorities: Any,
    ) -> Any:
        if not (block.training and copies.exist):
            return method(hidden, ids, weights, gates, mask, priorities)
        if not is_deep_ep:  # The alltoall layer reads the gates only where the mask is set.
            by_slot = paddle.zeros([len(mask), copies.slots], mask.dtype)
            mask = by_slot.put_along_axis(copies.split(ids), mask.take_along_axis(ids, 1), 1)
            gates = gates.index_select(copies.expert_of_slot, 1)
        with (
            patched(translation, is_needed=False),
            patched(block, experts=copies.experts, **sizes),
        ):
            return method(hidden, ids, weights, gates, mask, priorities)

    hooks.around(block, "_forward_with_ep_parallel", forward)
    if is_deep_ep:
        _hook_deep_ep(block, copies, translation, hooks)


def hook_flex(block: Any, copies: Copies, translation: Translation, hooks: Hooks) -> None:
    def compute(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (block.training and copies.exist):
            return method(*args, **kwargs)
        with patched(block, experts=copies.experts, moe_num_experts_per_device=copies.slots_a_rank):
            return method(*args, **kwargs)

    hooks.around(block, "expert_forward", compute)
    _hook_deep_ep(block, copies, translation, hooks)


def _hook_deep_ep(block: Any, copies: Copies, translation: Translation, hooks: Hooks) -> None:
    """The manager takes the top k of the gate's columns, and then sends the tokens by those ids."""
    manager = block.token_dispatcher._comm_manager

    def dispatch(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        manager.token_indices = copies.split(manager.token_indices)
        with patched(manager, num_experts=copies.slots):
            return method(*args, **kwargs)

    def permute(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (block.training and copies.exist):
            return method(*args, **kwargs)
        split_first = functools.partial(dispatch, manager.dispatch)
        with (
            patched(translation, is_needed=False),
            patched(manager, num_local_experts=copies.slots_a_rank, dispatch=split_first),
        ):
            return method(*args, **kwargs)

    hooks.around(block.token_dispatcher, "token_permutation", permute)
