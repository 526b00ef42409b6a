"""A bias that belongs to a framework's gate."""

from __future__ import annotations

import functools
from collections.abc import Callable

import paddle

from paddle_qb._compat import attribute_of
from paddle_qb.balance.bias import BiasRef, Mirrors

BIAS = "e_score_correction_bias"


def holds_bias(layer: paddle.nn.Layer) -> bool:
    """PaddleFleet's hash layers have none."""
    return isinstance(getattr(layer, BIAS, None), paddle.Tensor)


def is_lora_model(layer: paddle.nn.Layer) -> bool:
    return hasattr(type(layer), "get_trainable_state_dict")


class FrameworkBias(BiasRef):
    """This bias is not updated if the framework would leave it alone, or would not save it.

    Args:
        gate: the layer whose weight shows whether this router trains.
        holder: the layer that has the bias, if that is not the gate.
        uses_quantiles: whether the framework's own rule is `k3`, for which it keeps a bin range.
    """

    belongs_to_framework = True

    def __init__(
        self,
        gate: paddle.nn.Layer,
        *,
        holder: paddle.nn.Layer | None = None,
        row: int | None = None,
        weight_name: str = "weight",
        uses_quantiles: bool = False,
    ) -> None:
        self.holder = gate if holder is None else holder
        look_up = functools.partial(attribute_of, self.holder, BIAS)
        super().__init__(look_up, row=row, masks_with_zero=True)
        self.under_lora = False  # LoRA saves only what it trains.
        self.framework_uses_quantiles = uses_quantiles
        self._gate_has_no_rate = False
        self._gate = gate
        self._weight_name = weight_name
        self._has_usage = hasattr(self.holder, "expert_usage")  # Looking up a missing name is slow.

    @property
    def gate_weight(self) -> paddle.Tensor | None:
        """The parameter by which the frameworks decide whether this layer trains."""
        if (weight := attribute_of(self._gate, self._weight_name)) is not None:
            return weight
        return next((each for name, each in self._gate.named_parameters() if name != BIAS), None)

    @property
    def gate_is_fixed(self) -> bool:
        weight = self.gate_weight
        return self._gate_has_no_rate or (weight is not None and weight.stop_gradient)

    @property
    def left_out_of_checkpoints(self) -> bool:
        return self.under_lora and self.tensor().stop_gradient

    def follow_lr_ratio(self, ratio: Callable[[paddle.Tensor], float] | None) -> None:
        """A gate whose `lr_ratio` is zero counts as fixed, as in the frameworks' callbacks."""
        weight = None if ratio is None else self.gate_weight
        self._gate_has_no_rate = bool(ratio and weight is not None and not float(ratio(weight)))

    def require_float32(self) -> None:
        if (dtype := self.tensor().dtype) != paddle.float32:
            raise ValueError(
                f"{BIAS} is {dtype}, which rounds updates away and reroutes tokens: keep it "
                "in float32, as by calling paddle_qb.attach(model) before model.to(dtype=...)"
            )

    def stays(self) -> bool:
        return self.frozen or self.gate_is_fixed or self.left_out_of_checkpoints

    def mirrors(self) -> Mirrors:
        usage = attribute_of(self.holder, "expert_usage") if self._has_usage else None
        if self.framework_uses_quantiles:
            low = attribute_of(self.holder, "qb_bin_min")
            if isinstance(low, paddle.Tensor):
                return Mirrors(usage, low, attribute_of(self.holder, "qb_bin_max"))
        return Mirrors(usage)
