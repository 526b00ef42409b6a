"""Noticing that something else moves a host's bias."""

from collections.abc import Mapping

import numpy as np
import paddle

from paddle_qb.balance.balancer import Balancer
from paddle_qb.log import warn_once

# Loading a checkpoint moves a bias too, but not this often.
_MOVES_ALLOWED = 2


class BiasWatch:
    """Compares on the device. Only `report` reads, where a Trainer has just read its loss."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._left: paddle.Tensor | None = None
        self._moves: paddle.Tensor | None = None

    def before_update(self, balancers: Mapping[str, Balancer]) -> None:
        if balancers and _sizes(balancers) == self._sizes:
            # Not `!=`, which has a tolerance on the CPU, and takes a NaN for a change.
            has_moved = (_biases(balancers) - self._left).abs() > 0
            self._moves = self._moves + has_moved.astype("int32")

    def after_update(self, balancers: Mapping[str, Balancer]) -> None:
        if not balancers:
            return
        self._left = _biases(balancers)
        if _sizes(balancers) != self._sizes:
            self._sizes, self._moves = _sizes(balancers), paddle.zeros_like(self._left, "int32")

    def report(self) -> None:
        if self._moves is None:
            return
        by_layer = np.split(self._moves.numpy(), np.cumsum(list(self._sizes.values()))[:-1])
        for name, moves in zip(self._sizes, by_layer, strict=True):
            if moves.max() > _MOVES_ALLOWED:
                warn_once(
                    "second writer",
                    f"Something else has changed the bias of {name} between {moves.max()} of "
                    "paddle_qb's updates. Two rules fight each other: remove the other one.",
                )


def _sizes(balancers: Mapping[str, Balancer]) -> dict[str, int]:
    return {name: balancer.routing.num_experts for name, balancer in balancers.items()}


def _biases(balancers: Mapping[str, Balancer]) -> paddle.Tensor:
    return paddle.concat([balancer.bias for balancer in balancers.values()])
