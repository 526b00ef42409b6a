"""Detects faults in a layer's state or steps that would make its balancing silently wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.stats import StepRecord
from paddle_qb.kernels.update_abi import Column, Status
from paddle_qb.log import warn_once

# Loading a checkpoint moves a bias too, but not this often.
_OUTSIDE_MOVES_ALLOWED = 2
# A job may survive a few steps of NaN by skipping them, but not this many in a row.
_BAD_STEPS_IN_A_ROW = 10
_REROUTED_WITHOUT_HARM = 0.1
_WHY_UNBALANCED = {
    Status.TIED: "many tokens tie or nearly tie for the same experts, so a bias can do little. "
    "It is kept only as far as it balances better than none.",
    Status.OUT_OF_RANGE: "its scores differ by more than 1e7, which is beyond the histogram's "
    "range (1e-12 to 1e7), so it balances slowly or not at all. Scale the scores down.",
}
_REMEDY_FOR_TIES = (
    'For a peaked softmax or a saturated sigmoid, use QuantileRouter(select_on="logits"); '
    "for ReLU, 16-bit or repeated scores, jitter=True."
)
# `attach` has neither of those options.
_REMEDY_FOR_FRAMEWORK_TIES = (
    "Look for saturated or 16-bit scores and for repeated tokens, or pass observe=True and place "
    "the experts."
)


def check_start(name: str, layer: RoutedLayer) -> None:
    """Checks a layer that is new or has just been loaded. It reads from the device."""
    if layer.bias is not None and layer.estimator is not None:
        bias, state = layer.bias.read().numpy(), layer.estimator.state
        if wrong := np.count_nonzero(~(bias < np.inf)):
            raise ValueError(
                f"{wrong} of the {bias.size} values in the bias of {name} are NaN or +inf, so no "
                "token can be routed by its scores: load a valid checkpoint, or zero the bias"
            )
        if spoilt := [key for key in STATE if not np.isfinite(state[key].numpy()).all()]:
            raise ValueError(f"the {spoilt[0]} of {name} is not finite: load a valid checkpoint")
        if state["steps"].item():
            layer.came_trained = False  # We have balanced it all along.
        elif layer.was_loaded or bias.any():
            layer.came_trained = True
    layer.needs_check = layer.was_loaded = False


class FaultWatch:
    """Looks in the reviewed steps for faults that must stop training."""

    def __init__(self, layers: Mapping[str, RoutedLayer]) -> None:
        self._layers = layers
        self._unreviewed_steps = 0
        self._job_is_frozen = False
        self._bad_steps = dict.fromkeys(layers, 0)
        self._bad_steps_in_a_row = dict.fromkeys(layers, 0)

    def note_step(self, *, frozen: bool) -> None:
        self._unreviewed_steps += 1
        self._job_is_frozen = frozen

    def review(self, record: StepRecord) -> str | None:
        """Returns the first fault in `record`, which is the last step's. It reads the device."""
        steps, self._unreviewed_steps = self._unreviewed_steps, 0
        faults = [self._fault_of(name, record, steps) for name in self._layers] if steps else []
        return next(filter(None, faults), None)

    def _fault_of(self, name: str, record: StepRecord, steps: int) -> str | None:
        layer = self._layers[name]
        if layer.bias is None or layer.estimator is None:
            return None
        summary, bias = record.of(layer, "summary"), record.of(layer, "bias")
        is_frozen = self._job_is_frozen or layer.bias.stays()
        if not (bias < np.inf).all():
            return (
                f"the bias of {name} has become NaN or +inf, so no token can be routed by its "
                "scores: load a valid checkpoint, or zero the bias"
            )
        if np.isinf(bias).any() and not is_frozen:
            return (
                f"the bias of {name} holds -inf, so it cannot be updated. To shut an expert out, "
                "give it a score of -inf instead, or freeze this router"
            )
        moves = summary[Column.OUTSIDE_MOVES]
        if moves > _OUTSIDE_MOVES_ALLOWED and layer.bias.belongs_to_framework and not is_frozen:
            return (
                f"something else has changed the bias of {name} between {moves:.0f} of paddle_qb's "
                "updates, and two rules would fight each other. Remove the other one, or pass "
                "observe=True. If the job loads checkpoints, call load_state after each"
            )
        before, self._bad_steps[name] = self._bad_steps[name], int(summary[Column.STEPS_MOSTLY_BAD])
        were_all_bad = self._bad_steps[name] - before == steps
        in_a_row = self._bad_steps_in_a_row[name] + steps if were_all_bad else 0
        self._bad_steps_in_a_row[name] = in_a_row
        if in_a_row >= _BAD_STEPS_IN_A_ROW:
            return (
                f"for {in_a_row} steps, most tokens of {name} had NaN, +inf or fewer than top_k + "
                "1 finite scores, so they could not be routed: load a checkpoint from before the "
                "job diverged, or leave each token more experts to choose from"
            )
        return None


def warn_of_faults(layers: Mapping[str, RoutedLayer], record: StepRecord) -> None:
    for name, layer in layers.items():
        if layer.bias is None or layer.estimator is None:
            continue
        summary = record.of(layer, "summary")
        if summary[Column.STEPS_MOSTLY_BAD] and (record.of(layer, "bias") < np.inf).all():
            warn_once(
                "mostly bad rows",
                f"Most tokens of {name} had NaN, +inf or too few finite scores in a step, and went "
                "round-robin. stats.bad_rows counts them for every layer.",
            )
        if status := Status(int(summary[Column.STATUS])):
            message = f"{name}: {_WHY_UNBALANCED[status]}"
            if status is Status.TIED:
                remedy = (
                    _REMEDY_FOR_FRAMEWORK_TIES
                    if layer.bias.belongs_to_framework
                    else _REMEDY_FOR_TIES
                )
                message += f" {remedy}"
            warn_once(status.name, message)
        # The bias moves faster than the job's own rule only if the user asked for that, with
        # `attach` or `balance=True`.
        outruns_job = (
            layer.estimator.max_change == math.inf and not layer.bias.framework_uses_quantiles
        )
        rerouted = summary[Column.MOST_REROUTED]
        if layer.came_trained and outruns_job and rerouted > _REROUTED_WITHOUT_HARM:
            warn_once(
                "rerouted",
                f"One update changed about {rerouted:.0%} of the choices of {name}, which came "
                "with trained weights. That can raise the loss. To fine-tune, observe and place "
                "the experts instead, or let paddle_qb.install(trainer) choose the pace.",
            )
