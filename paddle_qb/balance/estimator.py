"""The state that a balancing rule keeps from one step to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping

import paddle

from paddle_qb.kernels.counts import ControlState

STATE = ("gain", "last_error", "drift", "steps")


def initial_state(experts: int) -> dict[str, paddle.Tensor]:
    """Both methods keep the same keys, so that a run can change method across a checkpoint.

    No tensor is 0-D, because distributed checkpoints cannot reshard those.
    """
    return {
        "gain": paddle.ones([1], "float32"),
        "last_error": paddle.zeros([experts], "float32"),
        "drift": paddle.zeros([experts], "float32"),
        "steps": paddle.zeros([1], "int64"),
    }


class Estimator:
    """`margin` or `k3`, as the layer's `Routing` says. The rules themselves are in `update/`.

    `state` holds at least the tensors of `initial_state`. They are only changed in place.
    """

    def __init__(self, state: Mapping[str, paddle.Tensor]) -> None:
        self.state = state
        # float64 [2]: the range of a `k3` histogram, if the framework filled it with its own range.
        self.bin_range: paddle.Tensor | None = None
        # The most that one update moves any expert's bias. Every rank must have the same value.
        self.max_change = math.inf
        self._control = ControlState(state["steps"], state["gain"], state["drift"])

    def control_state(self) -> ControlState:
        """Returns the same object until a tensor is rebound, so that prepared calls stay valid."""
        state, (steps, gain, drift) = self.state, self._control
        if not (state["steps"] is steps and state["gain"] is gain and state["drift"] is drift):
            self._control = ControlState(state["steps"], state["gain"], state["drift"])
        return self._control
