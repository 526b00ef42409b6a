"""Our kernel behind a PaddleFleet router, through whichever methods its version has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_qb._compat import untraced
from paddle_qb.balance.backward import in_non_reentrant_recompute
from paddle_qb.balance.balancer import Selector, as_mask
from paddle_qb.integrations import fleet
from paddle_qb.integrations.balancer import HostBalancer
from paddle_qb.integrations.patches import before_forward, can_replace, parameter_names, patch

_DISPATCH = "_call_topk_method"
_ACCUMULATE = "_accumulate_qb_histogram"
_FUSION = "moe_topk_fusion"


class FleetBalancer(HostBalancer):
    """Chooses and counts in place of the router's top-k method.

    Where that is missing or bypassed, the router chooses for itself, and this counts in place of
    its `_accumulate_qb_histogram`.
    """

    def __init__(self, router: paddle.nn.Layer, *, method: str, num_bins: int | None) -> None:
        own_bins = router.qb_histogram.shape[-1] if fleet.keeps_histogram(router) else None
        super().__init__(
            router,
            router.num_experts_per_tok,
            method=method,
            num_bins=own_bins if method == "k3" and num_bins is None else num_bins,
            sequence_parallel=fleet.is_sequence_parallel(router),
        )
        self._shares_histogram = method == "k3" and self.routing.num_bins == own_bins
        self._top_k_method = self._find_top_k_method()
        self._is_given_mask = "valid_mask" in parameter_names(router, self._top_k_method)
        self._has_chosen = False  # in the router's current pass
        self._was_due = self._was_reached = False  # in this step

    @property
    def was_bypassed(self) -> bool:
        return self._was_due and not self._was_reached

    @property
    def _selector(self) -> Selector | None:
        return self._replay

    @_selector.setter
    def _selector(self, selector: Selector | None) -> None:
        if selector is not None and self._top_k_method is None:
            raise ValueError(
                f"routes cannot be recorded or replayed: this {type(self.router).__name__} has "
                f"no {_DISPATCH} that paddle_qb can replace, so it chooses its experts itself"
            )
        self._replay = selector

    def hook(self, ancestors: Sequence[paddle.nn.Layer]) -> None:
        super().hook(ancestors)
        router, name = self.router, self._top_k_method
        before_forward(router, self._begin_pass)
        if hasattr(router, _ACCUMULATE):
            patch(router, _ACCUMULATE, self._accumulate)
        if name is None:
            return
        patch(router, name, self._dispatch if name == _DISPATCH else self._top_k)
        # The fused branch bypasses the top-k methods, so it is not taken.
        if getattr(getattr(router, "config", None), _FUSION, False):
            patch(router, "config", _WithoutFusion(router.config))
        if vars(router).get(_FUSION):
            patch(router, _FUSION, False)

    def collect(self) -> None:
        self._share_histogram()

    def _find_top_k_method(self) -> str | None:
        method = fleet.topk_method(self.router)
        ours: dict[str, Callable[..., Any]]
        ours = {_DISPATCH: self._dispatch, f"_topk_{method}": self._top_k}
        for name, replacement in ours.items():
            if can_replace(self.router, name, replacement):
                return name
        if method == fleet.QUANTILE and can_replace(self.router, _ACCUMULATE, self._accumulate):
            return None
        names = [*ours, _ACCUMULATE] if method == fleet.QUANTILE else ours
        raise ValueError(f"it has no {' or '.join(names)} whose arguments paddle_qb knows")

    @untraced
    def _begin_pass(self, _router: paddle.nn.Layer, _inputs: Any) -> None:
        self._has_chosen = False
        self._was_due = self._was_due or (self.router.training and paddle.is_grad_enabled())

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
        return self._choose_and_weigh(scores, k, n_group, topk_group, mask)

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
        self._was_reached, self.training = True, self.router.training
        self._check_sizes(k, self.routing.num_groups, self.routing.top_groups)
        self._check_scores(raw_scores)
        scores = raw_scores.detach().flatten(0, -2)
        mask = None if valid_mask is None else as_mask(valid_mask.flatten(), scores.shape[:1])
        if self._admit(scores.shape[0]):
            self._route(scores, mask, counted=True)

    def _is_counting(self) -> bool:
        if self._has_chosen:
            return super()._is_counting()
        # The host accumulates only with grad: reentrant recompute gets here in backward alone.
        return self.training and not self._pauses and not in_non_reentrant_recompute()

    def _admit(self, rows: int) -> bool:
        self._share_histogram()
        return super()._admit(rows)

    def _share_histogram(self) -> None:
        if self._shares_histogram and self.router.qb_histogram.dtype == paddle.int32:
            self.counts = self.counts._replace(histogram=self.router.qb_histogram)

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        assert self._top_k_method is not None
        router, routing = self.router, self.routing
        method = [fleet.topk_method(router)] if self._top_k_method == _DISPATCH else []
        sizes = routing.top_k, routing.num_groups, routing.top_groups
        return getattr(type(router), self._top_k_method)(router, *method, scores, *sizes)[1]

    def _clear_counts(self) -> None:
        super()._clear_counts()
        self._was_due = self._was_reached = False


class _WithoutFusion:
    """One router's view of the shared config."""

    moe_topk_fusion = False

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # `deepcopy` asks an empty instance
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)
