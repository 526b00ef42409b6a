"""Biased top-k for a gate that you already have."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_qb._arguments import as_switch
from paddle_qb._compat import UncastLayer, buffers_of, tensors_of, untraced
from paddle_qb.balance.bias import BiasRef
from paddle_qb.balance.estimator import Estimator, initial_state
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import DEFAULT_BINS, MARGIN_BINS, Routing

# It is wrapped here, because `to_static` would remove a decorator from `forward`.
_route = untraced(RoutedLayer.route)


class Balancer(UncastLayer):
    """Chooses each token's `top_k` experts by `score + bias`, and counts what the bias needs.

    A `QuantileBalancingCallback` turns the counts into a new bias after each optimizer step.
    `Layer.to` and AMP do not cast its buffers, since a rounded bias reroutes tokens.

    Args:
        method: the estimator, `"margin"` or `"k3"`.
        num_bins: the size of `k3`'s histogram; 1000 by default.
        num_groups, top_groups: choose only from the `top_groups` strongest of `num_groups`.
        sequence_parallel: whether TP ranks give this layer different tokens. It must be set where
            mp > 1.
        jitter: in training, add a little noise to the scores for selection, to break ties.
    """

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        *,
        method: str = "margin",
        num_bins: int | None = None,
        num_groups: int = 1,
        top_groups: int = 1,
        sequence_parallel: bool | None = None,
        jitter: bool = False,
    ) -> None:
        super().__init__()
        routing = routing_for(num_experts, top_k, method, num_bins, num_groups, top_groups)
        self.register_buffer("bias", paddle.zeros([routing.num_experts], "float32"))
        for name, tensor in initial_state(routing.num_experts).items():
            self.register_buffer(name, tensor)
        self._bias = BiasRef.to_item(tensors_of(self))
        self.routed_layer = RoutedLayer(routing, self._bias, Estimator(buffers_of(self)))
        self.sequence_parallel = sequence_parallel
        self.jitter = jitter

    def forward(self, scores: paddle.Tensor, mask: paddle.Tensor | None = None) -> paddle.Tensor:
        """`scores [..., experts]` and `mask [...]`, true for a real token -> `[..., top_k]`."""
        return _route(self.routed_layer, scores, None, mask, self.training)[1]

    @property
    def routing(self) -> Routing:
        return self.routed_layer.routing

    @property
    def counts(self) -> Counts:
        return self.routed_layer.counts

    @property
    def frozen(self) -> bool:
        """Whether updates leave the bias alone. Loads are still reported."""
        return self._bias.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._bias.frozen = as_switch("frozen", frozen)

    @property
    def jitter(self) -> bool:
        return self.routed_layer.jitter

    @jitter.setter
    def jitter(self, jitter: bool) -> None:
        self.routed_layer.jitter = as_switch("jitter", jitter)

    @property
    def sequence_parallel(self) -> bool | None:
        return self.routed_layer.sequence_parallel

    @sequence_parallel.setter
    def sequence_parallel(self, is_on: bool | None) -> None:
        is_on = None if is_on is None else as_switch("sequence_parallel", is_on)
        self.routed_layer.sequence_parallel = is_on

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self.routing).items())

    def __setattr__(self, name: str, value: Any) -> None:
        if "routed_layer" in vars(self):
            refuse_change(vars(self.routing), name, value)
        super().__setattr__(name, value)

    def _after_move(self) -> None:
        self.routed_layer.counter.move_to(self.bias.place)

    def _before_load(self) -> None:
        self.routed_layer.was_loaded = self.routed_layer.needs_check = True


def routing_for(
    num_experts: int,
    top_k: int,
    method: str,
    num_bins: int | None,
    num_groups: int,
    top_groups: int,
) -> Routing:
    """Builds a `Routing` from the arguments that users give."""
    if num_bins is None:
        num_bins = DEFAULT_BINS.get(method, MARGIN_BINS)
    elif method == "margin":
        raise ValueError("num_bins is for method='k3' only: margin's bins are fixed")
    return Routing(num_experts, top_k, method, num_bins, num_groups, top_groups)


def refuse_change(fixed: dict[str, Any], name: str, value: Any) -> None:
    """For `__setattr__`: without it, `router.top_k = 4` would succeed and have no effect."""
    if name in fixed and (isinstance(value, paddle.Tensor) or value != fixed[name]):
        raise ValueError(
            f"{name} is fixed at {fixed[name]!r} when a router is built: build a new one, and load "
            "this one's state dict"
        )
