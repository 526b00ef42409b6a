"""One MoE layer's routing, from its parts: a token counter, a bias and an estimator."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_qb._compat import as_dtype, untraced
from paddle_qb.balance.bias import BiasRef
from paddle_qb.balance.counter import TokenCounter
from paddle_qb.balance.estimator import Estimator, initial_state
from paddle_qb.balance.token_layout import FLAT, TokenLayout
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.dispatch import RouterKernel
from paddle_qb.kernels.routing import Routing, Weighting


class Call(NamedTuple):
    """One call of a routed layer, as a selector sees it: with the tokens on one axis."""

    tokens: int
    mask: Tensor | None  # bool [tokens]
    training: bool
    # (mask, whether to count) -> the `[tokens, top_k]` that the layer would choose by itself
    choose: Callable[[Tensor | None, bool], Tensor]
    layout: TokenLayout


class Selector(Protocol):
    """Sees the choices of a routed layer, and may replace them."""

    def __call__(self, layer: RoutedLayer, call: Call) -> Tensor: ...

    def is_recording(self) -> bool: ...

    def is_replaying(self, layer: RoutedLayer) -> bool: ...


class RoutedLayer:
    """Chooses and counts experts, or only counts what the framework chose.

    It is not a `paddle.nn.Layer`.

    A mask has the leading shape of the scores, and is true for a real token. `training` is the
    mode of the `paddle.nn.Layer` that makes the call.

    Args:
        bias: None for a gate without one.
        estimator: None to only observe.
        sequence_parallel: whether TP ranks give this layer different tokens; None if not known.
        spread_masked: route masked rows round-robin. Otherwise they go by their scores, and the
            mask only keeps them out of the counts.
        any_mask_shape: take a mask of any shape that has one value for each token.
    """

    def __init__(
        self,
        routing: Routing,
        bias: BiasRef | None = None,
        estimator: Estimator | None = None,
        *,
        sequence_parallel: bool | None = None,
        jitter: bool = False,
        spread_masked: bool = True,
        any_mask_shape: bool = False,
    ) -> None:
        assert bias is not None or estimator is None
        self.routing = routing
        self.bias = bias
        self.estimator = estimator
        self.counter = TokenCounter(routing, histogram=estimator is not None)
        self.sequence_parallel = sequence_parallel
        self.jitter = jitter
        self.spread_masked = spread_masked
        self.selector: Selector | None = None  # recording and replay plug in here
        self.shadow: RoutedLayer | None = None  # balances a private bias while this one observes
        # An observed model also counts in `eval()`, until its first pass that trains.
        self.counts_evaluation = estimator is None
        self.came_trained: bool | None = None  # whether the weights were trained before this job
        self.was_loaded = False  # from a state dict
        self.needs_check = True  # the bias and the state are new, or have just been loaded
        self.expert_group: Group | None = None  # the framework's EP group, if it is not fleet's
        self.slots: Any = None  # under live placement, NumPy `[slots]`: the expert in each slot
        self.copies: Any = None  # with spare slots, NumPy `[ranks, spare]`: their experts, or -1
        self.why_no_recording: str | None = None  # Such a layer cannot replay either.
        self.why_no_replay: str | None = None
        self.why_no_rank_peak: str | None = None
        self._kernel = RouterKernel(routing, any_mask_shape)
        self._lock = threading.Lock()  # the CPU kernel adds to the counts without the GIL

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def counts(self) -> Counts:
        return self.counter.counts

    def is_replaying(self) -> bool:
        """Whether its next call gets given routes. A pass that recompute repeats gets them too."""
        return self.selector is not None and self.selector.is_replaying(self)

    def is_steered(self) -> bool:
        """Whether the next call is recorded or replayed. If so, an adapter must call `steer`."""
        return self.selector is not None and (self.is_replaying() or self.selector.is_recording())

    def add_shadow(self, bias: Tensor) -> None:
        """Also run the estimator, from a copy of `bias`, on the scores that `observe` is given."""
        experts = self.routing.num_experts
        state = {"bias": bias.detach().astype("float32").flatten().clone()} | initial_state(experts)
        self.shadow = RoutedLayer(
            self.routing,
            BiasRef.to_item(state),
            Estimator(state),
            sequence_parallel=self.sequence_parallel,
        )

    def route(
        self,
        logits: Tensor,  # [..., experts]
        weighting: Weighting | None,  # None: they are scores, and no weights are wanted
        mask: Tensor | None = None,
        training: bool = True,
        choose: Callable[[Tensor], Tensor] | None = None,
        layout: TokenLayout | None = None,  # by default, from the shape of the logits
        counted: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's differentiable weights and its int64 experts, both `[..., top_k]`.

        The caller must be `untraced`.

        Args:
            choose: given `[tokens, experts]`, it stands in for the kernel.
            counted: whether to count, for a caller that knows. Such a call skips the selector.
        """
        if counted is None:
            if self.selector or choose:
                return self._route_steered(logits, weighting, mask, training, choose, layout)
            counted = self.counter.is_counting(training)
        counts = row = control = None
        estimator, spread = self.estimator, self.spread_masked
        bias = self.bias.read() if self.bias else self._zero_bias
        step = estimator.state["steps"] if self.jitter and training and estimator else None
        with self._lock:
            if counted and isinstance(logits, Tensor):  # If not, the kernel says what is wrong.
                counts, row = self.counter.admit(math.prod(logits.shape[:-1]))
                control = estimator.control_state() if estimator else None
            return self._kernel.route(
                logits, bias, weighting, mask, counts, row, step, spread, None, control
            )

    def weigh(
        self, logits: Tensor, weighting: Weighting, mask: Tensor | None, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Like `route`, for experts that are already chosen. Nothing is counted."""
        bias, spread = self.bias.read() if self.bias else self._zero_bias, self.spread_masked
        with self._lock:
            return self._kernel.route(
                logits, bias, weighting, mask, spread_masked=spread, given=indices
            )

    @untraced
    def observe(
        self,
        indices: Tensor | None,  # [..., any k]; ids of no expert, such as -1, are left out
        mask: Tensor | None = None,
        training: bool = True,
        scores: Tensor | None = None,  # [..., experts], for the shadow
    ) -> None:
        """Count the experts that the framework has chosen.

        `indices` is None if the framework chooses inside a fused op. The experts with the best
        biased `scores` are then counted.
        """
        if self.observes_pass(training):
            self._count_observed(indices, mask, scores)

    @untraced
    def steer(
        self,
        indices: Tensor,  # [tokens, top_k]
        mask: Tensor | None = None,  # bool [tokens]
        training: bool = True,
        scores: Tensor | None = None,  # [tokens, experts], for the shadow or the estimator
        layout: TokenLayout = FLAT,
    ) -> Tensor | None:
        """Replaces `observe` while `is_steered`. In a replay, it returns the experts to use."""
        assert self.selector is not None
        self.observes_pass(training)
        own = as_dtype(indices, paddle.int64)

        def choose(mask: Tensor | None, counted: bool) -> Tensor:
            if counted:  # An estimator needs the histogram, which only the scores can fill.
                by_scores = self.estimator is not None and scores is not None
                self._count_observed(None if by_scores else own, mask, scores)
            return own

        call = Call(len(own), mask, training or self.counts_evaluation, choose, layout)
        given = self.selector(self, call)
        return None if given is own else given

    def best_of(self, scores: Tensor) -> Tensor:
        """Our kernel's choice, which is neither counted nor shown to the selector."""
        return self.route(scores, None, training=False, counted=False)[1]

    def observes_pass(self, training: bool) -> bool:
        """Whether `observe` counts now. The first pass that trains ends `counts_evaluation`."""
        if self.counts_evaluation and training and paddle.is_grad_enabled():
            self.counts_evaluation = False
        return self.counter.is_counting(training or self.counts_evaluation)

    def count_choices(self, indices: Tensor, mask: Tensor | None) -> None:
        """Add to the loads but not to the histogram. The caller knows that this pass counts."""
        with self._lock:
            counts, row = self.counter.admit(math.prod(indices.shape[:-1]))
            if counts:
                self._kernel.count(indices, mask, counts, row)

    @untraced
    def count_padding(self, indices: Tensor, mask: Tensor) -> None:
        """Add the masked rows of the call that was just counted, but only to its micro-batch.

        Padding must not move the bias, but the experts compute it, so it adds to their rank's load.
        """
        with self._lock:
            if (row := self.counter.last_row) is not None:
                self._kernel.count(indices, mask, self.counts, row, padding=True)

    def count_scores(self, scores: Tensor, mask: Tensor | None) -> None:
        """Count as `route` would. The caller knows that this pass counts."""
        self.route(scores, None, mask, counted=True)

    def _count_observed(
        self, indices: Tensor | None, mask: Tensor | None, scores: Tensor | None
    ) -> None:
        if indices is None:
            self.count_scores(scores, mask)
        else:
            self.count_choices(indices, mask)
        if self.shadow and scores is not None:
            self.shadow.count_scores(scores, mask)

    @functools.cached_property
    def _zero_bias(self) -> Tensor:
        return paddle.zeros_like(self.counts.load, "float32")

    def _route_steered(
        self,
        logits: Tensor,
        weighting: Weighting | None,
        mask: Tensor | None,
        training: bool,
        choose: Callable[[Tensor], Tensor] | None,
        layout: TokenLayout | None,
    ) -> tuple[Tensor, Tensor]:
        """Like `route`, but the selector or `choose` may decide in place of the kernel."""
        experts = self.routing.num_experts
        if not isinstance(logits, Tensor) or logits.shape[-1:] != [experts]:
            return self.route(logits, None, counted=False)  # The kernel says what is wrong.
        leading = logits.shape[:-1]
        rows, real = logits.detach().reshape([math.prod(leading), experts]), None
        if mask is not None:
            real = self._kernel.masks.as_booleans(mask, leading).reshape([len(rows)])
        if layout is None:
            layout = TokenLayout(math.prod(leading[:-1])) if len(leading) > 1 else FLAT

        def own_choice(real: Tensor | None, counted: bool) -> Tensor:
            if choose is None:
                return self.route(rows, weighting, real, training, counted=counted)[1]
            indices = choose(rows)
            if counted:
                self.count_choices(indices, real)
            return indices

        if self.selector:
            indices = self.selector(self, Call(len(rows), real, training, own_choice, layout))
        else:
            indices = own_choice(real, self.counter.is_counting(training))
        indices = indices.reshape([*leading, self.routing.top_k])
        return self.weigh(logits, weighting, mask, indices) if weighting else (None, indices)
