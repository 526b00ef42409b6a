"""PaddleFleet's `StandardMoERouter`. Its module has moved before, so we detect it by attributes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle

from paddle_qb.balance.token_layout import FLAT, TokenLayout
from paddle_qb.integrations.framework_bias import holds_bias

QUANTILE = "quantile_balancing"
DISPATCH = "_call_topk_method"
_FUSION = "moe_topk_fusion"
_HISTOGRAM_STATE = ("qb_histogram", "qb_bin_min", "qb_bin_max")


def is_router(layer: paddle.nn.Layer) -> bool:
    if not hasattr(layer, "num_experts_per_tok"):
        return False
    # PaddleFormers' gates have `noaux_tc` too, but either a `top_k` or no `config`.
    is_fleets = hasattr(layer, "config") and not hasattr(layer, "top_k")
    return hasattr(layer, DISPATCH) or (
        uses_bias(layer) and (is_fleets or topk_method(layer) == QUANTILE)
    )


def is_hash_layer(layer: paddle.nn.Layer) -> bool:
    return vars(layer).get("is_hash_layer") is True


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
    """None if the config does not say, which is an error only if mp > 1."""
    config = getattr(router, "config", None)
    is_on = getattr(config, "sequence_parallel", None)
    if not is_on:
        return is_on
    # Without expert parallelism the MoE layer gathers the sequence before it routes.
    expert_ranks = getattr(config, "expert_model_parallel_size", None)
    return None if expert_ranks is None else expert_ranks > 1


def layout_of(inputs: Iterable[Any]) -> TokenLayout:
    """`inputs` are the arguments of the router's `forward`. The first is the hidden states."""
    hidden = next(iter(inputs), None)
    if isinstance(hidden, paddle.Tensor) and hidden.ndim == 3:
        return TokenLayout(hidden.shape[0])
    return FLAT


def rows_with_scores(scores: paddle.Tensor) -> paddle.Tensor:
    """bool `[tokens]`. A version that gives its top-k no mask zeroes the padding's scores."""
    return scores.detach().astype("bool").any(-1)


def unknown_path(router: paddle.nn.Layer, consequence: str) -> ValueError:
    return ValueError(
        f"a {type(router).__name__} chose its experts by a path that paddle_qb does not know, such "
        f"as a fused kernel, so {consequence}. Turn that path off"
    )


def without_fusion(router: paddle.nn.Layer) -> dict[str, Any]:
    """The attributes with which a fused router takes its eager branch; none if it is not fused."""
    attributes: dict[str, Any] = {}
    if getattr(getattr(router, "config", None), _FUSION, False):
        attributes["config"] = _WithoutFusion(router.config)
    if vars(router).get(_FUSION, False):
        attributes[_FUSION] = False
    return attributes


class _WithoutFusion:
    """One router's view of the shared config."""

    moe_topk_fusion = False

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # `deepcopy` asks an empty instance
            raise AttributeError(name)
        return getattr(self._config, name)

    def get(self, name: str, default: Any = None) -> Any:
        return False if name == _FUSION else self._config.get(name, default)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)
