"""What would make one layer's balancing silently wrong: in its state, and in its steps."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.stats import StepRecord
from paddle_qb.kernels.update_abi import Column, Status
from paddle_qb.log import warn_once

# Loading a checkpoint moves a bias too, but not this often.
_OUTSIDE_MOVES_ALLOWED = 2
_REROUTED_WITHOUT_HARM = 0.1
_WHY_UNBALANCED = {
    Status.TIED: "many tokens tie or nearly tie for the same experts, so a bias can do little, "
    "and it is kept small.",
    Status.OUT_OF_RANGE: "its scores differ by more than 1e7, which is beyond the histogram's "
    "range (1e-12 to 1e7), so it balances slowly or not at all. Scale the scores down.",
    Status.FEW_TOKENS: "a step has fewer than 8 tokens for each expert, so the bias follows noise. "
    "Accumulate more tokens a step, or freeze the balancer.",
}
_REMEDY_FOR_TIES = (
    'For a peaked softmax or a saturated sigmoid, use QuantileRouter(select_on="logits"); '
    "for ReLU, 16-bit or repeated scores, jitter=True."
)
# `attach` has neither of those options.
_REMEDY_FOR_A_HOSTS_TIES = (
    "Look for saturated or 16-bit scores and for repeated tokens, or pass observe=True and place "
    "the experts."
)


def check_start(name: str, layer: RoutedLayer) -> None:
    """For a layer that is new or has just been loaded. It reads from the device."""
    if layer.bias is not None and layer.estimator is not None:
        bias, state = layer.bias.read().numpy(), layer.estimator.state
        if wrong := np.count_nonzero(~(bias < np.inf)):
            raise ValueError(
                f"{wrong} of the {bias.size} values in the bias of {name} are NaN or +inf, so no "
                "token can be routed by its scores: load a sound checkpoint, or zero the bias"
            )
        if spoilt := [key for key in STATE if not np.isfinite(state[key].numpy()).all()]:
            raise ValueError(f"the {spoilt[0]} of {name} is not finite: load a sound checkpoint")
        if state["steps"].item():
            layer.came_trained = False  # We have balanced it all along.
        elif layer.was_loaded or bias.any():
            layer.came_trained = True
    layer.needs_check = layer.was_loaded = False


def warn_of_faults(layers: Mapping[str, RoutedLayer], record: StepRecord) -> None:
    for name, layer in layers.items():
        if layer.bias is None or layer.estimator is None:
            continue
        summary = record.of(layer, "summary")
        if not np.isfinite(record.of(layer, "bias")).all():
            warn_once(
                "bias not finite",
                f"The bias of {name} is not finite, so it is not updated. With NaN or +inf in it, "
                "tokens go round-robin: load a sound checkpoint, or zero the bias.",
            )
        elif summary[Column.STEPS_MOSTLY_BAD]:
            warn_once(
                "mostly bad rows",
                f"Most tokens of {name} had NaN, +inf or too few finite scores in a step, and went "
                "round-robin. stats.bad_rows counts them for every layer.",
            )
        if status := Status(int(summary[Column.STATUS])):
            message = f"{name}: {_WHY_UNBALANCED[status]}"
            if status is Status.TIED:
                remedy = _REMEDY_FOR_A_HOSTS_TIES if layer.bias.is_hosts else _REMEDY_FOR_TIES
                message += f" {remedy}"
            warn_once(status.name, message)
        if summary[Column.OUTSIDE_MOVES] > _OUTSIDE_MOVES_ALLOWED and layer.bias.is_hosts:
            warn_once(
                "second writer",
                f"Something else has changed the bias of {name} between "
                f"{summary[Column.OUTSIDE_MOVES]:.0f} of paddle_qb's updates. Two rules fight each "
                "other: remove the other one.",
            )
        rerouted = summary[Column.MOST_REROUTED]
        if layer.came_trained and rerouted > _REROUTED_WITHOUT_HARM:
            warn_once(
                "rerouted",
                f"One update changed about {rerouted:.0%} of the choices of {name}, which came "
                "with trained weights. That can raise the loss. To fine-tune, pass observe=True "
                "and place the experts, or limit each update with max_rerouted=0.01.",
            )
