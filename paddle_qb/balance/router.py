"""A gate and its Balancer."""

from typing import Any

import paddle

from paddle_qb._arguments import is_integer
from paddle_qb._compat import (
    amp_off,
    as_dtype,
    attribute_of,
    has_forward_hooks,
    matmul,
    sublayers_of,
    untraced,
    zero_masked_rows,
)
from paddle_qb.balance.balancer import Balancer, refuse_change
from paddle_qb.kernels.plain_scores import scores_of
from paddle_qb.kernels.routing import Weighting
from paddle_qb.kernels.tensor_checks import MaskReader


class Float32Gate(paddle.nn.Linear):
    """Its logits are float32, whatever the model was cast to.

    It must be called as a layer: sharding stage 3 gathers a weight in its layer's hooks.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, sequence_parallel: bool) -> None:
        super().__init__(hidden_size, num_experts, bias_attr=False)
        self._sequence_parallel = sequence_parallel
        self._mark_weight()

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return matmul(hidden, as_dtype(attribute_of(self, "weight"), paddle.float32), False, False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_weight()  # a copied parameter loses its attributes

    def _mark_weight(self) -> None:
        """Sets fleet's flag for a weight whose gradient must be summed over the mp group."""
        if self._sequence_parallel:
            self.weight.sequence_parallel = True


class QuantileRouter(paddle.nn.Layer):
    """Scores tokens with a linear gate, in float32, and chooses their experts in balance.

    One kernel call takes the gate's logits to weights. The options are fixed once it is built.

    Args:
        score: `"sigmoid"`, `"softmax"` or `"sqrt-softplus"`.
        renormalize: make each token's weights sum to one.
        scale: multiply the weights by this, after renormalising.
        select_on: add the bias to the `"scores"`, or to the `"logits"`, where it can also balance a
            peaked softmax. The weights come from the scores either way.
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
        select_on: str = "scores",
        **options: Any,
    ) -> None:
        super().__init__()
        if not is_integer(hidden_size) or hidden_size < 1:
            raise ValueError(f"hidden_size must be a positive integer, not {hidden_size!r}")
        self.hidden_size = int(hidden_size)
        self.balancer = Balancer(num_experts, top_k, **options)
        is_split = bool(self.balancer.sequence_parallel)
        self.gate = Float32Gate(hidden_size, num_experts, sequence_parallel=is_split)
        self.weighting = Weighting(str(score).replace("_", "-"), renormalize, scale, select_on)
        if select_on == "logits" and self.balancer.routing.method == "k3":
            raise ValueError("select_on='logits' needs method='margin': k3 bins scores from 0 to 1")
        self._masks = MaskReader()
        self._layer = self.balancer.routed_layer

    @property
    def frozen(self) -> bool:
        """Whether the balancer's bias is frozen. The gate still trains."""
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

    def __setattr__(self, name: str, value: Any) -> None:
        if "_layer" in vars(self):
            sizes = {"hidden_size": self.hidden_size} | vars(self._layer.routing)
            refuse_change(sizes | vars(self.weighting), name, value)
        super().__setattr__(name, value)

    @untraced
    def _route(
        self, hidden: paddle.Tensor, mask: paddle.Tensor | None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        if not isinstance(hidden, paddle.Tensor):
            raise ValueError(f"hidden must be a paddle.Tensor, not {type(hidden).__name__}")
        shape, layers = hidden.shape, sublayers_of(self)
        if not shape or shape[-1] != self.hidden_size:
            raise ValueError(f"hidden has shape {shape}, but hidden_size={self.hidden_size}")
        with amp_off():
            hidden = as_dtype(hidden, paddle.float32)
            if mask is not None:
                mask = self._masks.as_booleans(mask, shape[:-1])
                # Padding may hold NaN, which a weight of zero would not keep out of the gradient.
                hidden = zero_masked_rows(hidden, mask)
            logits, balancer = layers["gate"](hidden), layers["balancer"]
            if type(balancer) is Balancer and not has_forward_hooks(balancer):
                return balancer.routed_layer.route(logits, self.weighting, mask, balancer.training)
            # A hook, subclass or wrapper needs to see the scores, which the kernel never writes.
            on_logits = self.weighting.select_on == "logits"
            indices = balancer(
                logits if on_logits else scores_of(logits, self.weighting.score), mask
            )
            return self._layer.weigh(logits, self.weighting, mask, indices)
