"""Our kernel behind a PaddleFleet router, through whichever methods its version has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_qb._compat import attribute_of, untraced
from paddle_qb.balance.backward import (
    in_non_reentrant_recompute,
    recompute_contexts,
    running_segments,
)
from paddle_qb.balance.token_layout import FLAT
from paddle_qb.integrations import fleet
from paddle_qb.integrations.adapter import Adapter, Ancestors, Options, groups_of
from paddle_qb.integrations.dispatchers import why_no_rank_peak
from paddle_qb.integrations.fleet_observer import FleetObserver
from paddle_qb.integrations.framework_bias import FrameworkBias
from paddle_qb.integrations.patches import (
    after_forward,
    before_forward,
    can_replace,
    parameter_names,
    patch,
)
from paddle_qb.kernels.routing import Weighting

_ACCUMULATE = "_accumulate_qb_histogram"
_NORM = "norm_topk_prob"
# The value of `norm_topk_prob` for the rest of a pass that our kernel normalizes. None means that
# we turned it off, and False that the user did.
_NORMALIZED = None
_WEIGHTINGS = {each: Weighting(score=None, renormalize=each) for each in (False, True)}
_NO_DISPATCHER = "the router's config names no moe_token_dispatcher_type"
_PAUSED = "paddle_qb_paused"  # on a recompute's context: the layers that its first pass paused


class FleetAdapter(Adapter):
    """To balance, the adapter chooses and counts in place of the router's top-k method.

    If that method is missing or bypassed, the router chooses for itself, and the adapter counts in
    place of its `_accumulate_qb_histogram`. To observe, the adapter uses a `FleetObserver`.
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
            bias = FrameworkBias(router, uses_quantiles=own_bins is not None)
        layer = self._add_layer(
            bias.tensor().shape[-1] if bias else router.num_experts,
            router.num_experts_per_tok,
            bias,
            groups=groups_of(router),
            sequence_parallel=fleet.is_sequence_parallel(router),
            any_mask_shape=True,
        )
        # The MoE layer may have fallen back from the dispatcher that its config names.
        holders = (*ancestors[:1], getattr(router, "config", None))
        layer.why_no_rank_peak = why_no_rank_peak(holders, if_unnamed=_NO_DISPATCHER)
        self._shares_histogram = own_bins is not None and options == Options("k3", own_bins)
        self._top_k_method = None if self.observes else self._find_top_k_method()
        self._is_given_mask = "valid_mask" in parameter_names(router, self._top_k_method)
        self._may_normalize = False
        # In the router's current pass: whether it let us choose, and whether it called us at all.
        self._has_chosen = self._was_reached = False
        self._layout = FLAT
        if self._top_k_method is None and not self.observes:
            layer.why_no_recording = (
                f"this {type(router).__name__} has no {fleet.DISPATCH} that paddle_qb can replace, "
                "so it chooses its experts itself"
            )

    def watched_layers(self, ancestors: Ancestors) -> Sequence[paddle.nn.Layer]:
        return [self.gate] if self.observes else []

    def before_update(self, name: str) -> None:
        self._share_histogram()

    def unhook(self, ancestors: Ancestors) -> None:
        self._restore_norm()  # after a pass that raised

    def _observe(self, ancestors: Ancestors) -> None:
        FleetObserver(self.gate, self.layer).hook()

    def _balance(self, ancestors: Ancestors) -> None:
        router, name = self.gate, self._top_k_method
        before_forward(router, self._begin_pass)
        after_forward(router, self._end_pass)
        if hasattr(router, _ACCUMULATE):
            patch(router, _ACCUMULATE, self._accumulate)
        if name is None:
            return
        patch(router, name, self._dispatch if name == fleet.DISPATCH else self._top_k)
        # The fused branch bypasses the top-k methods, so it is not taken.
        unfused = fleet.without_fusion(router)
        for attribute, value in unfused.items():
            patch(router, attribute, value)
        self.was_fused = bool(unfused)
        # The fused kernel of `noaux_tc` also normalizes the weights, which saves three launches.
        was_normalized = "config" in unfused and fleet.topk_method(router) != fleet.QUANTILE
        self._may_normalize = was_normalized and bool(vars(router).get(_NORM))

    def _take_over_norm(self) -> None:
        """Turn the router's normalizing off for the rest of this pass, if our kernel does it."""
        attributes = vars(self.gate)
        normalizes = attributes[_NORM] is _NORMALIZED or bool(attributes[_NORM])
        self._weighting = _WEIGHTINGS[normalizes]
        if normalizes:
            attributes[_NORM] = _NORMALIZED

    def _restore_norm(self) -> None:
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
    def _begin_pass(self, _router: paddle.nn.Layer, inputs: tuple[Any, ...]) -> None:
        self._has_chosen = self._was_reached = False
        layer = self.layer
        self._layout = fleet.layout_of(inputs) if layer.selector else FLAT
        if layer.counter.pauses:
            for context in recompute_contexts(second_pass=False):
                vars(context).setdefault(_PAUSED, set()).add(layer)

    @untraced
    def _end_pass(self, router: paddle.nn.Layer, *_: Any) -> None:
        """Every rank that has this router takes the same path, and so raises the same error."""
        self._restore_norm()
        if self._has_chosen:
            return
        if self.layer.is_steered():
            raise fleet.unknown_path(router, "its routes cannot be recorded or replayed")
        # The router accumulates only with grad, so only a pass with grad can show a bypass.
        if router.training and paddle.is_grad_enabled() and not self._was_reached:
            raise fleet.unknown_path(router, "it cannot be balanced, only observed")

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
        """The router has zeroed the padding's scores, and will set its indices to -1."""
        self._has_chosen = self._was_reached = True
        if valid_mask is None and not self._is_given_mask:
            valid_mask = fleet.rows_with_scores(scores)
        self._check_sizes(k, n_group, topk_group)
        self._share_histogram()
        if self._may_normalize:
            self._take_over_norm()
        return self._weigh(scores, valid_mask, self._layout)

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
        # The router accumulates only with grad, so reentrant recompute gets here only in backward.
        if self.gate.training and not (self._is_paused() or in_non_reentrant_recompute()):
            self._share_histogram()
            self.layer.count_scores(raw_scores, valid_mask)

    def _is_paused(self) -> bool:
        """A pass that recompute repeats is paused if its first pass was."""
        for segment in running_segments(second_pass=True)[:1]:
            if segment.is_paddles or _PAUSED in vars(segment.context):
                return self.layer in vars(segment.context).get(_PAUSED, ())
        return bool(self.layer.counter.pauses)

    def _share_histogram(self) -> None:
        if self._shares_histogram:
            counter, histogram = self.layer.counter, attribute_of(self.gate, "qb_histogram")
            if histogram is not counter.counts.histogram and histogram.dtype == paddle.int32:
                counter.counts = counter.counts._replace(histogram=histogram)

    def _framework_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        assert self._top_k_method is not None
        router = self.gate
        method = [fleet.topk_method(router)] if self._top_k_method == fleet.DISPATCH else []
        return getattr(type(router), self._top_k_method)(router, *method, scores, *self._sizes)[1]
