"""A gate and its Balancer."""

from typing import Any

import paddle
import paddle.nn.functional as F

from paddle_qb.balance._ops import take
from paddle_qb.balance.balancer import Balancer, as_mask

_TINY = 1e-20


def _sqrt_softplus(logits: paddle.Tensor) -> paddle.Tensor:
    # Softplus underflows to zero, where the root's gradient is infinite.
    return F.softplus(logits).clip(min=_TINY).sqrt()


SCORES = {"sigmoid": F.sigmoid, "softmax": F.softmax, "sqrt-softplus": _sqrt_softplus}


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
        if hidden_size < 1:
            raise ValueError(f"hidden_size must be positive, not {hidden_size!r}")
        self.renormalize = renormalize
        self.scale = scale
        self.balancer = Balancer(num_experts, top_k, **options)
        self.gate = paddle.nn.Linear(hidden_size, num_experts, bias_attr=False)
        if self.balancer.sequence_parallel:
            # Fleet's mark for a weight whose gradient must be summed over the mp group.
            self.gate.weight.sequence_parallel = True

    def forward(
        self, hidden: paddle.Tensor, mask: paddle.Tensor | None = None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """`hidden [..., hidden_size]` -> float32 weights and int64 indices, both `[..., top_k]`.

        The weights come from the unbiased scores, and are zero where `mask [...]` is false.
        """
        hidden_size = self.gate.weight.shape[0]
        if hidden.shape[-1:] != [hidden_size]:
            raise ValueError(f"hidden has shape {hidden.shape}, but hidden_size={hidden_size}")
        with paddle.amp.auto_cast(enable=False):
            hidden = hidden.astype("float32")
            if mask is not None:
                mask = as_mask(mask, hidden.shape[:-1])
                # Padding may hold NaN, which a weight of zero would not keep out of the gradient.
                hidden = _zero_where_masked(hidden, mask)
            scores = SCORES[self.score](F.linear(hidden, self.gate.weight.astype("float32")))
            indices = self.balancer(scores, mask)
            weights = self._weigh(take(scores, indices))
            return (weights if mask is None else _zero_where_masked(weights, mask)), indices

    def _weigh(self, chosen_scores: paddle.Tensor) -> paddle.Tensor:
        if self.renormalize:
            chosen_scores = chosen_scores / (chosen_scores.sum(-1, keepdim=True) + _TINY)
        return chosen_scores if self.scale == 1 else chosen_scores * self.scale


def _zero_where_masked(rows: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(mask.unsqueeze(-1).expand(rows.shape), rows, paddle.zeros_like(rows))
