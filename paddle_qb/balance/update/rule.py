"""What an estimator's rule is given, and what it answers. All are float64 unless noted."""

from typing import NamedTuple, Protocol

import paddle

from paddle_qb.balance.update.quantile import Position
from paddle_qb.kernels.routing import Routing


class State(NamedTuple):
    bias: paddle.Tensor  # [layers, experts]
    gain: paddle.Tensor  # [layers, 1]
    last_error: paddle.Tensor  # [layers, experts]
    drift: paddle.Tensor  # [layers, experts]


class Evidence(NamedTuple):
    """From the histograms of all ranks."""

    position: Position  # of each expert's quantile
    target: paddle.Tensor  # int64 [layers, experts]: the count that was looked for
    steps: paddle.Tensor  # int64 [layers, 1]: how many came before this one
    load: paddle.Tensor  # [layers, experts]
    fair_share: paddle.Tensor  # [layers, experts]
    control_load: paddle.Tensor  # [layers, experts]; only `margin` has one, and not in every step
    bin_range: paddle.Tensor  # [layers, 2]: the ends of a `k3` histogram
    routing: Routing


class Proposal(NamedTuple):
    state: State
    needed: paddle.Tensor  # [layers, experts]: the change that would have balanced this step
    status: paddle.Tensor  # [layers, 1]: a `Status`


class Rule(Protocol):
    def target(self, fair_share: paddle.Tensor) -> paddle.Tensor:
        """The running count at which an expert's quantile lies, in int64."""

    def propose(self, state: State, evidence: Evidence) -> Proposal: ...
