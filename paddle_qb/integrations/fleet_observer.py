"""Observing a PaddleFleet router, and recording and replaying its routes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb._compat import untraced
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.token_layout import FLAT
from paddle_qb.balance.update.zero_mask import excludes_groups
from paddle_qb.integrations import fleet
from paddle_qb.integrations.adapter import weighed
from paddle_qb.integrations.patches import Arguments, parameter_names, patched, tap

_HASH = "_hash_routing"
_HASH_TABLE = "tid2eid"  # [vocabulary, top_k]


class FleetObserver:
    """It counts and records the indices that the router returns, whichever path chose them.

    Only a replayed pass is changed. It takes the eager branch, since the fused kernel cannot be
    given experts, and the result of its top-k method is replaced.
    """

    def __init__(self, router: paddle.nn.Layer, layer: RoutedLayer) -> None:
        self._router = router
        self._layer = layer
        self._is_given_mask = False
        # The state of the router's current pass:
        self._scores: list[paddle.Tensor] = []  # for the shadow
        self._layout = FLAT
        self._awaits_routes = self._was_fused = False

    def hook(self) -> None:
        router, layer = self._router, self._layer
        tap(router, "forward", around=self._run)
        if layer.shadow and hasattr(router, "gate_score_func"):
            tap(router, "gate_score_func", after=self._keep_scores)
        is_hashed = fleet.is_hash_layer(router)
        names = [_HASH] if is_hashed else [fleet.DISPATCH, f"_topk_{fleet.topk_method(router)}"]
        name = next((each for each in names if parameter_names(router, each)), None)
        if name is None:
            layer.why_no_replay = f"this {type(router).__name__} has no {' or '.join(names)}"
        elif is_hashed:
            tap(router, name, around=self._replay_hashed)
        else:
            self._is_given_mask = "valid_mask" in parameter_names(router, name)
            tap(router, name, after=self._replay_top_k)

    def _keep_scores(self, _arguments: Arguments, scores: paddle.Tensor) -> None:
        self._scores.append(scores.detach())

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            if self._layer.selector:
                self._layout = fleet.layout_of((*args, *kwargs.values()))
                if self._layer.is_replaying():
                    return self._replay(forward, *args, **kwargs)
            result = forward(*args, **kwargs)
            self._count(result[2])
            return result
        finally:
            self._scores = []

    @untraced
    def _count(self, indices: paddle.Tensor) -> None:
        """Padding has the index -1."""
        layer, training, views = self._layer, self._router.training, self._scores
        real = scores = None
        if views:
            is_split = getattr(self._router, "moe_split_feature_routing", False)
            real, scores = indices[:, 0] >= 0, views[0] + views[1] if is_split else views[0]
        if layer.is_steered():
            layer.steer(indices, real, training, scores, self._layout)
        else:
            layer.observe(indices, real, training, scores)

    def _replay(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        unfused = fleet.without_fusion(self._router)
        self._awaits_routes, self._was_fused = True, bool(unfused)
        try:
            with patched(self._router, **unfused):
                result = forward(*args, **kwargs)
            if self._awaits_routes:
                raise fleet.unknown_path(self._router, "its routes cannot be replayed")
            return result
        finally:
            self._awaits_routes = False

    def _replay_top_k(self, arguments: Arguments, result: tuple[paddle.Tensor, ...]) -> Any:
        if not self._awaits_routes:
            return None
        scores = arguments["gates" if "gates" in arguments else "scores"]
        if (real := arguments.get("valid_mask")) is not None:
            real = real.flatten()
        elif not self._is_given_mask:
            real = fleet.rows_with_scores(scores)
        own = result[1]
        if self._was_fused and excludes_groups(self._layer.routing):
            # Tokens without a route must choose as the fused kernel would. Like ours, and unlike
            # the eager branch, it masks groups with -inf.
            own = self._layer.best_of(scores.detach())
        return weighed(scores, self._given(own, real))

    def _replay_hashed(
        self, method: Callable[..., Any], logits: paddle.Tensor, flat_ids: paddle.Tensor
    ) -> Any:
        """The router looks experts up by token id, so we lend it a table with a row per token."""
        if not self._awaits_routes:
            return method(logits, flat_ids)
        router = self._router
        real = flat_ids != (getattr(router.config, "pad_token_id", None) or 0)
        given = self._given(getattr(router, _HASH_TABLE).gather(flat_ids), real)
        with patched(router, **{_HASH_TABLE: given}):
            return method(logits, paddle.arange(len(flat_ids)))

    def _given(self, own: paddle.Tensor, real: paddle.Tensor | None) -> paddle.Tensor:
        self._awaits_routes = False
        real = None if real is None else real.astype("bool")
        given = self._layer.steer(own, real, self._router.training, None, self._layout)
        return own if given is None else given
