"""Where a layer's bias is kept: in our buffer, in a framework's tensor, or in one row of that."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import paddle


class Mirrors(NamedTuple):
    """Other tensors of the framework that we keep up to date at the end of each step."""

    counts: paddle.Tensor | None = None  # integers, cleared with our counts
    low: paddle.Tensor | None = None  # float32 of one element, set to min(bias) - 1
    high: paddle.Tensor | None = None  # likewise, max(bias) + 1


_NO_MIRRORS = Mirrors()


class BiasRef:
    """Refers to the tensor that `look_up` returns, or to one `row` of it.

    The framework may rebind that tensor at any time.

    Args:
        masks_with_zero: whether the model that will serve this bias masks excluded groups with 0.
            The update then keeps the bias high enough for that model to choose as we do.
    """

    belongs_to_framework = False  # If so, the framework's own rule might write it too.
    framework_uses_quantiles = False  # whether that rule balances at full pace, as ours does

    def __init__(
        self,
        look_up: Callable[[], paddle.Tensor],
        *,
        row: int | None = None,
        masks_with_zero: bool = False,
    ) -> None:
        self.row = row
        self.masks_with_zero = masks_with_zero
        self.frozen = False  # by the user
        self.tensor = look_up  # returns the whole tensor, with all its rows

    @classmethod
    def to_item(cls, tensors: Mapping[str, paddle.Tensor]) -> BiasRef:
        """Refers to `tensors["bias"]`. Unlike a closure, a partial follows a model's `deepcopy`."""
        return cls(functools.partial(operator.getitem, tensors, "bias"))

    def read(self) -> paddle.Tensor:
        """`[experts]` or `[1, experts]`."""
        return self.tensor() if self.row is None else self.tensor().detach()[self.row]

    def write(self, bias: paddle.Tensor) -> None:
        """Writes in place, because CUDA graphs and zero-cost checkpoints hold the address."""
        whole = self.tensor().detach()
        if self.row is not None:
            rows = list(whole.unbind())
            rows[self.row] = bias
            bias = paddle.stack(rows)
        paddle.assign(bias.reshape(whole.shape), whole)

    def stays(self) -> bool:
        """Whether the next update must leave the bias alone."""
        return self.frozen

    def mirrors(self) -> Mirrors:
        return _NO_MIRRORS
