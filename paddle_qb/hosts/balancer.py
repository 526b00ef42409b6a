"""A Balancer whose bias belongs to a host's router."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_qb.balance._ops import take
from paddle_qb.balance.balancer import Balancer
from paddle_qb.hosts import zero_mask

BIAS = "e_score_correction_bias"


def has_bias(layer: paddle.nn.Layer) -> bool:
    """PaddleFleet's hash layers have none."""
    return layer._buffers.get(BIAS) is not None or layer._parameters.get(BIAS) is not None


class HostBalancer(Balancer):
    """It is no sublayer of the router, so the host's checkpoints keep their keys."""

    def __init__(self, router: paddle.nn.Layer, top_k: int, **options: Any) -> None:
        super().__init__(
            getattr(router, BIAS).shape[-1],
            top_k,
            num_groups=getattr(router, "n_group", None) or 1,
            top_groups=getattr(router, "topk_group", None) or 1,
            **options,
        )
        del self._buffers["bias"]
        object.__setattr__(self, "router", router)  # not as a sublayer
        self.left_out_of_checkpoints = False
        self.gate_has_no_rate = False
        self.host_misroutes: bool | None = None  # found out when it first matters
        self._host_bias()

    @property
    def bias(self) -> paddle.Tensor:
        """`[experts]`. It is looked up each time, since a host may rebind it."""
        bias = self._host_bias().detach()
        return bias if bias.ndim == 1 else bias.flatten()

    @property
    def frozen(self) -> bool:
        """Also true wherever the host would leave the bias alone, or would not save it."""
        gate_is_fixed = self.router.weight.stop_gradient or self.gate_has_no_rate
        return self._frozen or gate_is_fixed or self.left_out_of_checkpoints

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._frozen = frozen

    def choose(self, scores: paddle.Tensor, mask: paddle.Tensor | None = None) -> paddle.Tensor:
        """`scores [..., experts]` -> `[tokens, top_k]`."""
        self.training = self.router.training
        return self(scores.reshape([-1, self.routing.num_experts]), mask)

    def choose_and_weigh(
        self,
        scores: paddle.Tensor,  # [tokens, experts]
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
        mask: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The hosts' `_topk_noaux_tc`: unbiased weights and indices, both `[tokens, k]`."""
        routing = self.routing
        if (k, n_group or 1, topk_group or 1) != (
            routing.top_k,
            routing.num_groups,
            routing.top_groups,
        ):
            raise ValueError(
                f"the router now asks for k={k}, n_group={n_group}, topk_group={topk_group}, "
                "which has changed since paddle_qb.attach(model): attach again"
            )
        indices = self.choose(scores, mask)
        return take(scores, indices), indices

    def _select(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        indices = self._select_and_count(scores, mask)
        return self._hosts_choice(scores) if self._must_follow_host() else indices

    def _select_and_count(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        return super()._select(scores, mask)

    def _must_follow_host(self) -> bool:
        """A frozen bias cannot be lifted, and the host's choice is the one that will be served."""
        if not (zero_mask.excludes_groups(self.routing) and self.frozen):
            self.host_misroutes = None
        elif self.host_misroutes is None:
            lowest = zero_mask.lowest_needed(self.bias.unsqueeze(0), self.routing)
            self.host_misroutes = bool(lowest < 0)
        return bool(self.host_misroutes)

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        router, routing = self.router, self.routing
        host = type(router)
        if hasattr(host, "get_topk_indices"):
            return host.get_topk_indices(router, scores)
        sizes = routing.top_k, routing.num_groups, routing.top_groups
        return host._topk_noaux_tc(router, scores, *sizes)[1]

    def _host_bias(self) -> paddle.Tensor:
        bias = getattr(self.router, BIAS)
        if bias.dtype != paddle.float32:
            raise ValueError(
                f"{BIAS} is {bias.dtype}, which rounds updates away and reroutes tokens: keep it "
                "in float32 (paddle.amp.decorate does, model.to(dtype=...) does not)"
            )
        return bias

    def _shifted(self, biases: paddle.Tensor) -> paddle.Tensor:  # type: ignore[override]
        needs_lift = zero_mask.excludes_groups(self.routing)
        return zero_mask.lift(biases, self.routing) if needs_lift else biases

    def _set_bias(self, bias: paddle.Tensor) -> None:
        target = self._host_bias()
        paddle.assign(bias.reshape(target.shape), target.detach())

    def _clear_counts(self) -> None:
        super()._clear_counts()
        if hasattr(self.router, "expert_usage"):
            self.router.expert_usage.zero_()
