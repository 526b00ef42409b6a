"""A Balancer whose bias belongs to a host's router."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_qb.balance._ops import take
from paddle_qb.balance.balancer import Balancer
from paddle_qb.integrations import zero_mask
from paddle_qb.integrations.patches import patch

BIAS = "e_score_correction_bias"
_HOSTS_COUNTS = ("expert_usage", "qb_histogram")
_NEVER_CAST = (BIAS, "qb_bin_min", "qb_bin_max", *_HOSTS_COUNTS)


def has_bias(layer: paddle.nn.Layer) -> bool:
    """PaddleFleet's hash layers have none."""
    return layer._buffers.get(BIAS) is not None or layer._parameters.get(BIAS) is not None


class HostBalancer(Balancer):
    """It is no sublayer of the router, so the host's checkpoints keep their keys."""

    def __init__(self, router: paddle.nn.Layer, top_k: int, **options: Any) -> None:
        num_groups, top_groups = _groups(
            getattr(router, "n_group", None), getattr(router, "topk_group", None)
        )
        experts = getattr(router, BIAS).shape[-1]
        super().__init__(experts, top_k, num_groups=num_groups, top_groups=top_groups, **options)
        del self._buffers["bias"]
        object.__setattr__(self, "router", router)  # not as a sublayer
        self.left_out_of_checkpoints = False
        self.gate_has_no_rate = False
        self.job_is_frozen = False  # the callback will not update in the coming step
        self.host_misroutes: bool | None = None  # found out when it first matters
        self._host_bias()

    @property
    def bias(self) -> paddle.Tensor:
        """`[experts]`. It is looked up each time, since a host may rebind it."""
        bias = self._host_bias().detach()
        return bias if bias.ndim == 1 else bias.flatten()

    @property
    def gate_weight(self) -> paddle.Tensor | None:
        """The parameter by which the hosts decide whether this layer trains."""
        named = dict(self.router.named_parameters())
        named.pop(BIAS, None)
        return named.get("weight", next(iter(named.values()), None))

    @property
    def gate_trains(self) -> bool:
        weight = self.gate_weight
        return weight is None or not weight.stop_gradient

    @property
    def was_bypassed(self) -> bool:
        """Whether the router trained in this step without calling us."""
        return False

    @property
    def frozen(self) -> bool:
        """Also true wherever the host would leave the bias alone, or would not save it."""
        gate_is_fixed = not self.gate_trains or self.gate_has_no_rate
        return self._frozen or gate_is_fixed or self.left_out_of_checkpoints

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._frozen = frozen

    def hook(self, ancestors: Sequence[paddle.nn.Layer]) -> None:
        """Take the router over. `ancestors` are the layers around it, innermost first."""
        patch(self.router, "_apply", self._apply_to_router)

    def collect(self) -> None:
        """Before an update: take up what the host has counted."""

    def discard(self) -> None:
        self._clear_counts()

    def choose(self, scores: paddle.Tensor, mask: paddle.Tensor | None = None) -> paddle.Tensor:
        """`scores [..., experts]` -> `[tokens, top_k]`."""
        self.training = self.router.training
        return self(scores.reshape([-1, self.routing.num_experts]), mask)

    def _choose_and_weigh(
        self,
        scores: paddle.Tensor,  # [tokens, experts]
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
        mask: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The hosts' `_topk_noaux_tc`: unbiased weights and indices, both `[tokens, k]`."""
        self._check_sizes(k, n_group, topk_group)
        indices = self.choose(scores, mask)
        return take(scores, indices), indices

    def _check_sizes(self, k: int, n_group: int | None, topk_group: int | None) -> None:
        ours = self.routing.top_k, self.routing.num_groups, self.routing.top_groups
        if (k, *_groups(n_group, topk_group)) != ours:
            raise ValueError(
                f"the router now asks for k={k}, n_group={n_group}, topk_group={topk_group}, "
                "which has changed since paddle_qb.attach(model): attach again"
            )

    def _select(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        indices = self._select_and_count(scores, mask)
        return self._hosts_choice(scores) if self._must_follow_host() else indices

    def _select_and_count(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        return super()._select(scores, mask)

    def _must_follow_host(self) -> bool:
        """A frozen bias cannot be lifted, and the host's choice is the one that will be served."""
        if not (zero_mask.excludes_groups(self.routing) and (self.job_is_frozen or self.frozen)):
            self.host_misroutes = None
        elif self.host_misroutes is None:
            lowest = zero_mask.lowest_needed(self.bias.unsqueeze(0), self.routing)
            self.host_misroutes = bool(lowest < 0)
        return bool(self.host_misroutes)

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        raise NotImplementedError

    def _apply_to_router(self, move: Callable[..., Any], *args: Any) -> None:
        """`Layer.to` and AMP may move the bias and the counts, but not cast them."""
        exact = {id(getattr(self.router, name, None)) for name in _NEVER_CAST}

        def move_exactly(tensor: paddle.Tensor, device: Any, dtype: Any, *rest: Any) -> Any:
            return move(tensor, device, None if id(tensor) in exact else dtype, *rest)

        type(self.router)._apply(self.router, move_exactly, *args)
        self._apply(move, *args)

    def _host_bias(self) -> paddle.Tensor:
        bias = getattr(self.router, BIAS)
        if bias.dtype != paddle.float32:
            raise ValueError(
                f"{BIAS} is {bias.dtype}, which rounds updates away and reroutes tokens: keep it "
                "in float32, as by calling paddle_qb.attach(model) before model.to(dtype=...)"
            )
        return bias

    def _shifted(self, biases: paddle.Tensor) -> paddle.Tensor:
        needs_lift = zero_mask.excludes_groups(self.routing)
        return zero_mask.lift(biases, self.routing) if needs_lift else biases

    def _set_bias(self, bias: paddle.Tensor) -> None:
        target = self._host_bias()
        paddle.assign(bias.reshape(target.shape), target.detach())

    def _clear_counts(self) -> None:
        super()._clear_counts()
        for name in _HOSTS_COUNTS:
            counter = getattr(self.router, name, None)
            if counter is not None and not any(counter is ours for ours in self.counts):
                counter.zero_()


def _groups(n_group: int | None, topk_group: int | None) -> tuple[int, int]:
    """Without groups, the hosts ignore `topk_group`."""
    return (n_group, topk_group or 1) if n_group and n_group > 1 else (1, 1)
