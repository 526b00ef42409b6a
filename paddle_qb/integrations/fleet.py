"""PaddleFleet's `StandardMoERouter`. Its module has moved before, so it is known by attributes."""

from __future__ import annotations

import paddle

from paddle_qb.integrations.host_bias import holds_bias

QUANTILE = "quantile_balancing"
DISPATCH = "_call_topk_method"
_HISTOGRAM_STATE = ("qb_histogram", "qb_bin_min", "qb_bin_max")


def is_router(layer: paddle.nn.Layer) -> bool:
    if not hasattr(layer, "num_experts_per_tok"):
        return False
    # PaddleFormers' gates have `noaux_tc` too, but either a `top_k` or no `config`.
    is_fleets = hasattr(layer, "config") and not hasattr(layer, "top_k")
    return hasattr(layer, DISPATCH) or (
        uses_bias(layer) and (is_fleets or topk_method(layer) == QUANTILE)
    )


def uses_bias(router: paddle.nn.Layer) -> bool:
    return holds_bias(router) and topk_method(router) in (QUANTILE, "noaux_tc")


def topk_method(layer: paddle.nn.Layer) -> str | None:
    return getattr(layer, "topk_method", QUANTILE if hasattr(layer, "qb_histogram") else None)


def keeps_histogram(layer: paddle.nn.Layer) -> bool:
    return (
        is_router(layer)
        and uses_bias(layer)
        and topk_method(layer) == QUANTILE
        and all(hasattr(layer, name) for name in _HISTOGRAM_STATE)
    )


def is_sequence_parallel(router: paddle.nn.Layer) -> bool | None:
    """None where the config does not tell, which is an error only if mp > 1."""
    config = getattr(router, "config", None)
    is_on = getattr(config, "sequence_parallel", None)
    if not is_on:
        return is_on
    # Without expert parallelism the MoE layer gathers the sequence before it routes.
    expert_ranks = getattr(config, "expert_model_parallel_size", None)
    return None if expert_ranks is None else expert_ranks > 1
