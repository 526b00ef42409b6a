"""Our kernel behind a PaddleFleet router, through whichever methods its version has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb._compat import attribute_of, untraced
from paddle_qb.balance.backward import in_non_reentrant_recompute
from paddle_qb.integrations import fleet
from paddle_qb.integrations.adapter import Adapter, Ancestors, Options, groups_of
from paddle_qb.integrations.host_bias import HostBias
from paddle_qb.integrations.patches import (
    Arguments,
    after_forward,
    before_forward,
    can_replace,
    parameter_names,
    patch,
    tap,
)
from paddle_qb.kernels.routing import Weighting
from paddle_qb.log import warn_once

_ACCUMULATE = "_accumulate_qb_histogram"
_FUSION = "moe_topk_fusion"
_NORM = "norm_topk_prob"
# Its value for the rest of a pass that our kernel normalizes: falsy, but told from a user's False.
_NORMALIZED = None
_DISPATCHER = "moe_token_dispatcher_type"
_RANKS_SHARE_EXPERTS = {
    "allgather": "every EP rank computes a slice of every expert",
    "moonep": "EP ranks compute copies of each other's busy experts",
}


class FleetAdapter(Adapter):
    """To balance, it chooses and counts in place of the router's top-k method.

    Where that is missing or bypassed, the router chooses for itself, and this counts in place of
    its `_accumulate_qb_histogram`. To observe, it counts the indices that the router returns.
    """

    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return fleet.is_router(layer)

    @staticmethod
    def has_bias(gate: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        return fleet.uses_bias(gate)

    def __init__(self, router: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        own_bins = router.qb_histogram.shape[-1] if fleet.keeps_histogram(router) else None
        if options.method == "k3" and options.num_bins is None:
            options = options._replace(num_bins=own_bins)
        super().__init__(router, ancestors, options)
        bias = None
        if fleet.uses_bias(router):
            bias = HostBias(router, keeps_bin_range=own_bins is not None)
        layer = self._add_layer(
            bias.tensor().shape[-1] if bias else router.num_experts,
            router.num_experts_per_tok,
            bias,
            groups=groups_of(router),
            sequence_parallel=fleet.is_sequence_parallel(router),
        )
        layer.why_no_rank_peak = _why_no_rank_peak(router, ancestors)
        self._shares_histogram = own_bins is not None and options == Options("k3", own_bins)
        self._top_k_method = None if self.observes else self._find_top_k_method()
        self._is_given_mask = "valid_mask" in parameter_names(router, self._top_k_method)
        self._was_fused = self._may_normalize = False
        self._has_chosen = False  # in the router's current pass
        self._scores: list[paddle.Tensor] = []  # likewise, for the shadow
        # In this step: whether the router ran in training, and whether it called us.
        self._has_trained = self._was_reached = False
        if self._top_k_method is None and not self.observes:
            layer.why_no_replay = (
                f"this {type(router).__name__} has no {fleet.DISPATCH} that paddle_qb can replace, "
                "so it chooses its experts itself"
            )

    def before_update(self, name: str) -> None:
        self._share_histogram()
        if self._has_trained and not self._was_reached:
            warn_once(
                "router bypassed",
                f"{name} chose its experts by a path that paddle_qb does not know, such as a fused "
                "kernel, so nothing was counted and its bias cannot move. Turn that path off.",
            )
        self._has_trained = self._was_reached = False

    def unhook(self, ancestors: Ancestors) -> None:
        self._restore_norm()  # after a pass that raised

    def _observe(self, ancestors: Ancestors) -> None:
        tap(self.gate, "forward", after=self._count, at_exit=self._drop_scores)
        if self.layer.shadow and hasattr(self.gate, "gate_score_func"):
            tap(self.gate, "gate_score_func", after=self._keep_scores)

    def _keep_scores(self, _arguments: Arguments, scores: paddle.Tensor) -> None:
        self._scores.append(scores.detach())

    def _drop_scores(self) -> None:
        self._scores = []

    @untraced
    def _count(self, _arguments: Arguments, result: tuple[Any, ...]) -> None:
        indices, views = result[2], self._scores  # padding has the index -1
        if not views:
            self.layer.observe(indices, None, self.gate.training)
            return
        is_split = getattr(self.gate, "moe_split_feature_routing", False)
        scores = views[0] + views[1] if is_split else views[0]
        self.layer.observe(indices, indices[:, 0] >= 0, self.gate.training, scores)

    def _balance(self, ancestors: Ancestors) -> None:
        router, name = self.gate, self._top_k_method
        before_forward(router, self._begin_pass)
        if hasattr(router, _ACCUMULATE):
            patch(router, _ACCUMULATE, self._accumulate)
        if name is None:
            return
        patch(router, name, self._dispatch if name == fleet.DISPATCH else self._top_k)
        # The fused branch bypasses the top-k methods, so it is not taken.
        in_config = getattr(getattr(router, "config", None), _FUSION, False)
        on_router = vars(router).get(_FUSION, False)
        if in_config:
            patch(router, "config", _WithoutFusion(router.config))
        if on_router:
            patch(router, _FUSION, False)
        self._was_fused = in_config or on_router
        # The fused kernel of `noaux_tc` also normalizes the weights, which saves three launches.
        was_normalized = in_config and fleet.topk_method(router) != fleet.QUANTILE
        self._may_normalize = was_normalized and bool(vars(router).get(_NORM))
        if self._may_normalize:
            after_forward(router, self._restore_norm)

    def _take_over_norm(self) -> None:
        """Turn the router's normalizing off for the rest of this pass, if our kernel does it."""
        attributes = vars(self.gate)
        normalizes = attributes[_NORM] is _NORMALIZED or bool(attributes[_NORM])
        self._weighting = Weighting(score=None, renormalize=normalizes)
        if normalizes:
            attributes[_NORM] = _NORMALIZED

    @untraced
    def _restore_norm(self, *_: Any) -> None:
        if self._may_normalize and vars(self.gate)[_NORM] is _NORMALIZED:
            vars(self.gate)[_NORM] = True

    def _find_top_k_method(self) -> str | None:
        method = fleet.topk_method(self.gate)
        ours: dict[str, Callable[..., Any]]
        ours = {fleet.DISPATCH: self._dispatch, f"_topk_{method}": self._top_k}
        for name, replacement in ours.items():
            if can_replace(self.gate, name, replacement):
                return name
        if method == fleet.QUANTILE and can_replace(self.gate, _ACCUMULATE, self._accumulate):
            return None
        names = [*ours, _ACCUMULATE] if method == fleet.QUANTILE else ours
        raise ValueError(f"it has no {' or '.join(names)} whose arguments paddle_qb knows")

    @untraced
    def _begin_pass(self, _router: paddle.nn.Layer, _inputs: Any) -> None:
        self._has_chosen = False
        self._has_trained = self._has_trained or (self.gate.training and paddle.is_grad_enabled())

    def _dispatch(
        self,
        topk_method: str,
        gates: paddle.Tensor,
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
        valid_mask: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        return self._top_k(gates, k, n_group, topk_group, valid_mask)

    @untraced
    def _top_k(
        self,
        scores: paddle.Tensor,  # [tokens, experts]
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
        valid_mask: paddle.Tensor | None = None,  # [tokens, 1]
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The host has zeroed the padding's scores, and will turn its indices to -1."""
        self._has_chosen = self._was_reached = True
        if valid_mask is None and not self._is_given_mask:
            valid_mask = scores.detach().astype("bool").any(-1)
        mask = None if valid_mask is None else valid_mask.flatten()
        self._check_sizes(k, n_group, topk_group)
        self._share_histogram()
        if self._may_normalize:
            self._take_over_norm()
        # The fused kernel masks groups with -inf, as ours does, whatever the bias.
        return self._weigh(scores, mask, None if self._was_fused else self._chooser())

    @untraced
    def _accumulate(
        self,
        raw_scores: paddle.Tensor,  # [tokens, experts]
        biased_scores: paddle.Tensor,
        k: int,
        valid_mask: paddle.Tensor | None = None,  # [tokens, 1]
        alpha: paddle.Tensor | None = None,
    ) -> None:
        if self._has_chosen:  # and so counted
            return
        self._was_reached, routing = True, self.layer.routing
        self._check_sizes(k, routing.num_groups, routing.top_groups)
        # The host accumulates only with grad: reentrant recompute gets here in backward alone.
        if self.gate.training and not (self.layer.counter.pauses or in_non_reentrant_recompute()):
            self._share_histogram()
            mask = None if valid_mask is None else valid_mask.reshape(raw_scores.shape[:-1])
            self.layer.count_scores(raw_scores, mask)

    def _share_histogram(self) -> None:
        if self._shares_histogram:
            counter, histogram = self.layer.counter, attribute_of(self.gate, "qb_histogram")
            if histogram is not counter.counts.histogram and histogram.dtype == paddle.int32:
                counter.counts = counter.counts._replace(histogram=histogram)

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        assert self._top_k_method is not None
        router = self.gate
        method = [fleet.topk_method(router)] if self._top_k_method == fleet.DISPATCH else []
        return getattr(type(router), self._top_k_method)(router, *method, scores, *self._sizes)[1]


def _why_no_rank_peak(router: paddle.nn.Layer, ancestors: Ancestors) -> str | None:
    # The MoE layer may have fallen back from the dispatcher that its config names.
    holders = (*ancestors[:1], getattr(router, "config", None))
    name = next((getattr(each, _DISPATCHER) for each in holders if hasattr(each, _DISPATCHER)), "")
    how = _RANKS_SHARE_EXPERTS.get(name)
    return how and f"under the {name} dispatcher {how}"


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
