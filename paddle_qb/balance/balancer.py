"""Biased top-k for a gate that you already have."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import paddle

from paddle_qb._compat import untraced
from paddle_qb.balance import k3
from paddle_qb.balance.backward import in_backward
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.dispatch import route
from paddle_qb.kernels.routing import DEFAULT_BINS, MARGIN_BINS, Routing
from paddle_qb.log import warn_once
from paddle_qb.parallel.row_moves import on

# No counter gains more than one a row.
MAX_ROWS = 2**31 - 1
# More micro-batches than any first step is likely to hold.
CALLS_BEFORE_REMINDER = 1000

_SIXTEEN_BITS = (paddle.float16, paddle.bfloat16)
_FLOATS = (paddle.float32, paddle.float64, *_SIXTEEN_BITS)

Selector: TypeAlias = Callable[["Balancer", paddle.Tensor, "paddle.Tensor | None"], paddle.Tensor]


class Balancer(paddle.nn.Layer):
    """Chooses each token's `top_k` experts by `score + bias`, and counts what the bias needs.

    A `QuantileBalancingCallback` turns the counts into a new bias after each optimizer step.

    Args:
        method: the estimator, `"margin"` or `"k3"`.
        num_bins: the size of `k3`'s histogram; 1000 by default.
        num_groups, top_groups: choose only from the `top_groups` strongest of `num_groups`.
        sequence_parallel: whether tensor-parallel ranks give this layer different tokens. It must
            be set where mp > 1.
        jitter: in training, part tied scores by scaling each by up to 2^-11 for selection.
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
        if num_bins is None:
            num_bins = DEFAULT_BINS.get(method, MARGIN_BINS)
        elif method == "margin":
            raise ValueError("num_bins is for method='k3' only: margin's bins are fixed")
        if sequence_parallel not in (None, True, False):
            raise ValueError(f"sequence_parallel must be True or False, not {sequence_parallel!r}")
        self.routing = Routing(num_experts, top_k, method, num_bins, num_groups, top_groups)
        self.sequence_parallel = sequence_parallel
        self.jitter = jitter
        self.frozen = False

        # Both methods keep the same keys, so that a run can change method across a checkpoint.
        # None is 0-D, which distributed checkpoints cannot reshard.
        self.register_buffer("bias", paddle.zeros([num_experts], "float32"))
        self.register_buffer("gain", paddle.ones([1], "float32"))
        self.register_buffer("last_error", paddle.zeros([num_experts], "float32"))
        self.register_buffer("drift", paddle.zeros([num_experts], "float32"))
        self.register_buffer("steps", paddle.zeros([1], "int64"))
        # Not buffers: sharding would broadcast one rank's counts to the others.
        self.counts = Counts.zeros(self.routing)

        self._cast_to_low_precision = False
        self._rows = 0
        self._calls = 0
        self._has_callback = False
        self._pauses = 0
        self._selector: Selector | None = None  # replay takes the place of `_select`

    def forward(self, scores: paddle.Tensor, mask: paddle.Tensor | None = None) -> paddle.Tensor:
        """`scores [..., experts]` and `mask [...]`, true for a real token -> `[..., top_k]`."""
        return self._choose(scores, mask)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self.routing).items())

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not paused, as no block would end its pause, and has met no callback."""
        return super().__getstate__() | {"_pauses": 0, "_has_callback": False}

    @untraced
    def _choose(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        self._check_scores(scores)
        *leading, experts = scores.shape
        rows = scores.detach().reshape([math.prod(leading), experts])
        if mask is not None:
            mask = as_mask(mask, leading).reshape([rows.shape[0]])
        indices = self._selector(self, rows, mask) if self._selector else self._select(rows, mask)
        return indices.reshape([*leading, self.routing.top_k])

    def _check_scores(self, scores: paddle.Tensor) -> None:
        experts = self.routing.num_experts
        if not isinstance(scores, paddle.Tensor):
            raise ValueError(f"scores must be a paddle.Tensor, not {type(scores).__name__}")
        if scores.shape[-1:] != [experts]:
            raise ValueError(f"scores have shape {scores.shape}, but num_experts={experts}")
        if scores.dtype not in _FLOATS:
            raise ValueError(f"scores must be floating point, not {scores.dtype}")
        if scores.dtype in _SIXTEEN_BITS and self.training and not self.jitter:
            warn_once(
                "16-bit scores",
                "Balancer was given 16-bit scores. Many of them tie, and no bias can part tied "
                "tokens: compute the scores in float32, or pass jitter=True.",
            )

    def _select(self, scores: paddle.Tensor, mask: paddle.Tensor | None) -> paddle.Tensor:
        """`scores [tokens, experts]` -> `[tokens, top_k]`, counted if this pass counts."""
        return self._route(scores, mask, counted=self._admit(scores.shape[0]))

    @untraced
    def _route(
        self, scores: paddle.Tensor, mask: paddle.Tensor | None, *, counted: bool
    ) -> paddle.Tensor:
        return route(
            scores,
            self.bias,
            self.routing,
            mask=mask,
            counts=self.counts if counted else None,
            jitter_step=self.steps if self.jitter and self.training else None,
        )

    def _is_counting(self) -> bool:
        return self.training and not self._pauses and not in_backward()

    def _admit(self, rows: int) -> bool:
        """Whether to count this call's rows, which are tallied on the host to need no sync."""
        if not self._is_counting():
            return False
        self._calls += 1
        is_full = self._rows + rows > MAX_ROWS
        if not self._has_callback and (is_full or self._calls > CALLS_BEFORE_REMINDER):
            warn_once(
                "no callback",
                "A Balancer is counting tokens, but its bias has never been updated. Register a "
                "QuantileBalancingCallback, or call its step(model) after each optimizer step.",
            )
        elif is_full:
            warn_once(
                "counts full",
                f"A Balancer's counts are full at {MAX_ROWS:,} tokens. Further tokens are not "
                "counted until the callback's next step.",
                this_rank=True,
            )
        if not is_full:
            self._rows += rows
        return not is_full

    # The end of a step goes through these four, so that a host's router can keep its own forms.

    def _bin_range(self) -> paddle.Tensor:
        """`[2]`: the ends of the `k3` histogram."""
        return k3.bin_range(self.bias)

    def _shifted(self, biases: paddle.Tensor) -> paddle.Tensor:
        """New biases `[layers, experts]`, to each row of which a host may add a constant."""
        return biases

    def _set_bias(self, bias: paddle.Tensor) -> None:
        paddle.assign(bias, self.bias)

    def _clear_counts(self) -> None:
        self.counts.clear()
        self._rows = self._calls = 0

    def _apply(self, move: Callable[..., Any], device: Any, _dtype: Any, *args: Any) -> None:
        """`Layer.to` may move this layer but not cast it: a rounded bias reroutes tokens."""
        if device is not None:
            super()._apply(move, device, None, *args)
            self.counts = Counts(*(on(device, tensor) for tensor in self.counts))


def as_mask(mask: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
    """`mask` as booleans. It is never broadcast: with tokens = experts a guess would be silent."""
    if not isinstance(mask, paddle.Tensor):
        raise ValueError(f"mask must be a paddle.Tensor, not {type(mask).__name__}")
    if list(mask.shape) != list(shape):
        raise ValueError(f"mask has shape {mask.shape}, but the tokens have shape {shape}")
    return mask if mask.dtype == paddle.bool else mask.detach().astype("bool")
