"""That the ranks have the same routers before the first sum, and keep one bias after it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle.distributed.communication.group import Group

from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.stats import StepRecord
from paddle_qb.kernels.update_abi import Column
from paddle_qb.parallel.objects import require_same


def require_agreement(
    layers: Mapping[str, RoutedLayer], settings: Mapping[str, Any], groups: Sequence[Group]
) -> None:
    """Raise the same error on every rank unless all have the same routers, in the same state."""
    if not groups:
        return
    described = {"the number of routers": len(layers), **settings}
    for number, (name, layer) in enumerate(layers.items(), 1):
        described[f"router {number}"] = name
        described |= {f"{key} of {name}": value for key, value in _describe(layer).items()}
    require_same("the routers and their settings", described, groups)


def require_one_bias(layers: Mapping[str, RoutedLayer], record: StepRecord) -> None:
    for name, layer in layers.items():
        if record.of(layer, "summary")[Column.STEPS_APART]:
            raise ValueError(
                f"the ranks no longer hold the same bias for {name}, or the same step count: "
                "load a checkpoint, or set the bias, on every rank alike"
            )


def _describe(layer: RoutedLayer) -> dict[str, Any]:
    described = vars(layer.routing) | {
        "sequence_parallel": layer.sequence_parallel,
        "observe": layer.estimator is None,
        "shadow": layer.shadow is not None,
    }
    if layer.bias is not None and layer.estimator is not None:
        state = layer.estimator.state
        described["the checksum of the bias"] = _checksum(layer.bias.read().numpy() + 0.0)
        described["steps"] = state["steps"].item()
        described |= {f"the checksum of {key}": _checksum(state[key].numpy()) for key in STATE}
    return described


def _checksum(values: np.ndarray) -> str:
    return hashlib.blake2b(values.tobytes(), digest_size=4).hexdigest()
