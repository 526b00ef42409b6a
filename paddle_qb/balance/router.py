"""A gate and its Balancer."""

import numbers
from typing import Any

import paddle
import paddle.nn.functional as F

from paddle_qb._compat import amp_off, untraced
from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.routed_layer import as_mask
from paddle_qb.balance.update.exact import take
from paddle_qb.parallel.layouts import is_integer

_TINY = 1e-20


def _sqrt_softplus(logits: paddle.Tensor) -> paddle.Tensor:
    # Softplus underflows to zero, where the root's gradient is infinite.
    return F.softplus(logits).clip(min=_TINY).sqrt()


SCORES = {"sigmoid": F.sigmoid, "softmax": F.softmax, "sqrt-softplus": _sqrt_softplus}


class Float32Gate(paddle.nn.Linear):
    """Its logits are float32, whatever the model was cast to.

    It must be called as a layer: sharding stage 3 gathers a weight in its layer's hooks.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, sequence_parallel: bool) -> None:
        super().__init__(hidden_size, num_experts, bias_attr=False)
        self._sequence_parallel = sequence_parallel
        self._mark_weight()

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return F.linear(hidden, self.weight.astype("float32"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_weight()  # a copied parameter loses its attributes

    def _mark_weight(self) -> None:
        """Fleet's mark for a weight whose gradient must be summed over the mp group."""
        if self._sequence_parallel:
            self.weight.sequence_parallel = True


class QuantileRouter(paddle.nn.Layer):
    """Scores tokens with a linear gate, in float32, and chooses their experts in balance.

    Args:
        score: `"sigmoid"`, `"softmax"` or `"sqrt-softplus"`.
        renormalize: make each token's weights sum to one.
        scale: multiply the weights by this, after renormalising.
        **options: those of `Balancer`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "sigmoid",
        renormalize: bool = False,
        scale: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.score = str(score).replace("_", "-")
        if self.score not in SCORES:
            raise ValueError(f"score must be one of {', '.join(SCORES)}, not {score!r}")
        if not is_integer(hidden_size) or hidden_size < 1:
            raise ValueError(f"hidden_size must be a positive integer, not {hidden_size!r}")
        if not isinstance(scale, float | numbers.Real):
            raise ValueError(f"scale must be a number, not {scale!r}")
        self.hidden_size = int(hidden_size)
        self.renormalize = renormalize
        self.scale = float(scale)
        self.balancer = Balancer(num_experts, top_k, **options)
        is_split = bool(self.balancer.sequence_parallel)
        self.gate = Float32Gate(hidden_size, num_experts, sequence_parallel=is_split)

    @property
    def frozen(self) -> bool:
        """The balancer's: its bias stays. The gate goes on training."""
        return self.balancer.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.balancer.frozen = frozen

    def forward(
        self, hidden: paddle.Tensor, mask: paddle.Tensor | None = None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """`hidden [..., hidden_size]` -> float32 weights and int64 indices, both `[..., top_k]`.

        The weights come from the unbiased scores, and are zero where `mask [...]` is false.
        """
        return self._route(hidden, mask)

    @untraced
    def _route(
        self, hidden: paddle.Tensor, mask: paddle.Tensor | None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        if not isinstance(hidden, paddle.Tensor):
            raise ValueError(f"hidden must be a paddle.Tensor, not {type(hidden).__name__}")
        if hidden.shape[-1:] != [self.hidden_size]:
            raise ValueError(f"hidden has shape {hidden.shape}, but hidden_size={self.hidden_size}")
        with amp_off():
            hidden = hidden.astype("float32")
            if mask is not None:
                mask = as_mask(mask, hidden.shape[:-1])
                # Padding may hold NaN, which a weight of zero would not keep out of the gradient.
                hidden = _zero_where_masked(hidden, mask)
            scores = SCORES[self.score](self.gate(hidden))
            indices = self.balancer(scores, mask)
            weights = self._weigh(take(scores, indices))
            return (weights if mask is None else _zero_where_masked(weights, mask)), indices

    def _weigh(self, chosen_scores: paddle.Tensor) -> paddle.Tensor:
        if self.renormalize:
            chosen_scores = chosen_scores / (chosen_scores.sum(-1, keepdim=True) + _TINY)
        return chosen_scores if self.scale == 1 else chosen_scores * self.scale


def _zero_where_masked(rows: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(mask.unsqueeze(-1).expand(rows.shape), rows, paddle.zeros_like(rows))
