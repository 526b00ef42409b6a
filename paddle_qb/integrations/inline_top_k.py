"""Recording and replay for a model that calls `paddle.topk` in the middle of a `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb.integrations.adapter import Ancestors, Options, weighed
from paddle_qb.integrations.formers import FormersAdapter
from paddle_qb.integrations.patches import PaddleWith, mentions, tap, with_globals


class InlineTopKAdapter(FormersAdapter):
    """While routes are recorded or replayed, that `forward` runs with our `topk`.

    The rest of it is the model's own code, which weighs the experts in its own way. At any other
    time the method runs unchanged, and the family's adapter calls `_count`.
    """

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        super().__init__(gate, ancestors, options)
        self._has_top_k = False  # in the latest pass, whose tokens our `topk` then counts

    def _reach_top_k_in(self, owner: paddle.nn.Layer) -> None:
        self.layer.why_no_recording = None
        if mentions(owner.forward, "paddle", "topk"):
            tap(owner, "forward", around=self._run)
        else:
            self.layer.why_no_recording = (
                f"the forward of this {type(owner).__name__} does not call paddle.topk itself. If "
                "something has wrapped it, call paddle_qb.attach before that"
            )

    def _count(self, indices: paddle.Tensor) -> None:
        self.layer.observe(indices, self._rows(indices.shape[0]).real, self.gate.training)

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_top_k = self.layer.is_steered()
        if self._has_top_k:
            forward = with_globals(forward, paddle=PaddleWith(topk=self._top_k))
        return forward(*args, **kwargs)

    def _top_k(self, scores: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        own, routing = paddle.topk(scores, *args, **kwargs), self.layer.routing
        if (scores.shape[1:], own[1].shape[1:]) != ([routing.num_experts], [routing.top_k]):
            return own
        return weighed(scores, self._see(own[1])) or own
