"""What every model family's adapter has in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_qb._compat import to_device, without_casting
from paddle_qb.balance.balancer import routing_for
from paddle_qb.balance.estimator import Estimator, initial_state
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.update import zero_mask
from paddle_qb.integrations.host_bias import BIAS, HostBias
from paddle_qb.integrations.patches import patch
from paddle_qb.kernels.routing import Weighting

SCORES_AS_WEIGHTS = Weighting(score=None)
_HOSTS_COUNTS = ("expert_usage", "qb_histogram")
_NEVER_CAST = (BIAS, "qb_bin_min", "qb_bin_max", *_HOSTS_COUNTS)


class Adapter:
    """Connects one host's gate to a routed layer, and keeps the gate's own state current.

    It is no sublayer of the gate, so the host's checkpoints keep their keys.
    """

    def __init__(
        self,
        gate: paddle.nn.Layer,
        bias: HostBias,
        top_k: int,
        *,
        method: str,
        num_bins: int | None,
        **options: Any,
    ) -> None:
        bias.require_float32()
        experts = bias.tensor().shape[-1]
        groups = _groups(getattr(gate, "n_group", None), getattr(gate, "topk_group", None))
        routing = routing_for(experts, top_k, method, num_bins, *groups)
        self.gate = gate
        self.bias = bias
        self._state = initial_state(experts)
        self.layer = RoutedLayer(routing, bias, Estimator(self._state), **options)
        self.layers = {"": self.layer}  # by a suffix to the gate's name
        self.job_is_frozen = False  # the callback will not update in the coming step
        self._host_misroutes: bool | None = None  # found out when it first matters

    def hook(self, ancestors: Sequence[paddle.nn.Layer]) -> None:
        """Take the gate over. `ancestors` are the layers around it, innermost first."""
        patch(self.gate, *without_casting(self.gate, _NEVER_CAST, self._follow_move))

    def begin_training(self) -> None:
        """A checkpoint may just have been loaded."""
        self._host_misroutes = None
        self.layer.needs_check = True

    def before_update(self, name: str) -> None:
        """Must launch nothing for an attached gate: it runs for each, at every step."""

    def discard(self) -> None:
        """Drop what we and the host have counted."""
        self.layer.counter.clear()
        for name in _HOSTS_COUNTS:
            if (counts := getattr(self.gate, name, None)) is not None:
                counts.zero_()

    def _check_sizes(self, k: int, n_group: int | None, topk_group: int | None) -> None:
        routing = self.layer.routing
        ours = routing.top_k, routing.num_groups, routing.top_groups
        if (k, *_groups(n_group, topk_group)) != ours:
            raise ValueError(
                f"the router now asks for k={k}, n_group={n_group}, topk_group={topk_group}, "
                "which has changed since paddle_qb.attach(model): attach again"
            )

    def _chooser(self) -> Callable[[paddle.Tensor], paddle.Tensor] | None:
        """The host's own choice, where a frozen bias is too low for it to choose as we would.

        That bias cannot be lifted, and the host's choice is the one that will be served.
        """
        routing = self.layer.routing
        if not (zero_mask.excludes_groups(routing) and (self.job_is_frozen or self.bias.stays())):
            self._host_misroutes = None
        elif self._host_misroutes is None:
            bias = self.bias.read().detach().reshape([1, -1])
            self._host_misroutes = bool(zero_mask.lowest_needed(bias, routing) < 0)
        return self._hosts_choice if self._host_misroutes else None

    def _hosts_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        raise NotImplementedError

    def _follow_move(self) -> None:
        place = self.bias.tensor().place
        self.layer.counter.move_to(place)
        self._state.update({name: to_device(each, place) for name, each in self._state.items()})


def _groups(n_group: int | None, topk_group: int | None) -> tuple[int, int]:
    """Without groups, the hosts ignore `topk_group`."""
    return (n_group, topk_group or 1) if n_group and n_group > 1 else (1, 1)
