"""A gate and its Balancer."""

from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddle_qb._arguments import is_integer
from paddle_qb._compat import (
    amp_off,
    full,
    has_forward_hooks,
    sublayers_of,
    tensors_of,
    untraced,
    zero_masked_rows,
)
from paddle_qb.balance.balancer import Balancer, refuse_resizing
from paddle_qb.kernels.dispatch import RouterKernel
from paddle_qb.kernels.plain_scores import scores_of
from paddle_qb.kernels.routing import Routing, Weighting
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
        return paddle.matmul(hidden, _as_float32(self.weight))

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
        scale: multiply the weights by this, after renormalising. To learn it, assign a parameter
            of one element to `router.scale`.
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
        self.weighting = self._checked(Weighting(_score_name(score), renormalize, scale, select_on))
        self._scale_is_tensor = False
        self._masks = MaskReader()

    # These are set through `__setattr__`, which checks them.
    score = property(lambda self: self.weighting.score)
    renormalize = property(lambda self: self.weighting.renormalize)
    select_on = property(lambda self: self.weighting.select_on)

    @property
    def scale(self) -> float | paddle.Tensor:
        return tensors_of(self)["scale"] if self._scale_is_tensor else self.weighting.scale

    @scale.setter
    def scale(self, scale: float | paddle.Tensor) -> None:
        """After this, `Layer.__setattr__` registers a tensor as a parameter or a buffer."""
        if isinstance(scale, np.ndarray) and scale.size == 1:
            scale = scale.item()
        is_tensor = isinstance(scale, paddle.Tensor)
        if isinstance(scale, paddle.Tensor) and scale.size != 1:
            raise ValueError(f"scale must be one number, but has shape {list(scale.shape)}")
        self.weighting = replace(self.weighting, scale=1.0 if is_tensor else scale)
        self._scale_is_tensor = is_tensor
        for tensors in tensors_of(self).maps:
            tensors.pop("scale", None)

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

    def __setattr__(self, name: str, value: Any) -> None:
        if "weighting" in vars(self):
            if name in ("score", "renormalize", "select_on"):
                value = _score_name(value) if name == "score" else value
                name, value = "weighting", self._checked(replace(self.weighting, **{name: value}))
            if isinstance(self.balancer, Balancer):  # and not a user's wrapper of it
                refuse_resizing(self.balancer.routing, name, value)
            if name == "hidden_size" and isinstance(self.gate, Float32Gate):  # and not a user's
                self._require_hidden_size(value)
        super().__setattr__(name, value)

    def _checked(self, weighting: Weighting) -> Weighting:
        if weighting.select_on == "logits" and self.balancer.routing.method == "k3":
            raise ValueError("select_on='logits' needs method='margin': k3 bins scores from 0 to 1")
        return weighting

    def _require_hidden_size(self, size: Any) -> None:
        if size not in (self.hidden_size, self.gate.weight.shape[0]):
            raise ValueError(f"hidden_size is fixed at {self.hidden_size} by the router's gate")

    @untraced
    def _route(
        self, hidden: paddle.Tensor, mask: paddle.Tensor | None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        if not isinstance(hidden, paddle.Tensor):
            raise ValueError(f"hidden must be a paddle.Tensor, not {type(hidden).__name__}")
        *leading, width = hidden.shape or [0]
        if width != self.hidden_size:
            raise ValueError(f"hidden has shape {hidden.shape}, but hidden_size={self.hidden_size}")
        layers = sublayers_of(self)
        with amp_off():
            hidden = _as_float32(hidden)
            if mask is not None:
                mask = self._masks.as_booleans(mask, leading)
                # Padding may hold NaN, which a weight of zero would not keep out of the gradient.
                hidden = zero_masked_rows(hidden, mask)
            logits, balancer = layers["gate"](hidden), layers["balancer"]
            if _is_stock(balancer):
                layer = balancer.routed_layer
                weights, indices = layer.route(logits, self.weighting, mask, balancer.training)
            else:
                weights, indices = self._route_by_calling(balancer, logits, mask)
            if self._scale_is_tensor:  # The kernel takes only a number.
                weights = weights * _as_float32(self.scale).reshape([])
            return weights, indices

    def _route_by_calling(
        self, balancer: paddle.nn.Layer, logits: paddle.Tensor, mask: paddle.Tensor | None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """A hook, subclass or wrapper is shown the scores, which the kernel never writes."""
        on_scores = self.select_on == "scores"
        indices = balancer(scores_of(logits, self.score) if on_scores else logits, mask)
        experts = logits.shape[-1]
        kernel = RouterKernel(Routing(experts, indices.shape[-1]))
        no_bias = full([experts], 0, paddle.float32, logits.place)
        return kernel.route(logits, no_bias, self.weighting, mask, given=indices)


def _is_stock(balancer: paddle.nn.Layer) -> bool:
    return type(balancer) is Balancer and not (
        has_forward_hooks(balancer) or "forward" in vars(balancer)
    )


def _score_name(score: object) -> str:
    return str(score).replace("_", "-")


def _as_float32(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor if tensor.dtype is paddle.float32 else tensor.astype("float32")
