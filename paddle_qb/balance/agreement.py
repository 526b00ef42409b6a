"""Checks that all ranks have the same routers at the start, and keep the same bias afterwards."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from paddle.distributed.communication.group import Group

from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.stats import StepRecord
from paddle_qb.kernels.update_abi import Column
from paddle_qb.parallel.objects import from_each_stage, require_same

# Where fleet's `PipelineLayer` keeps the layer of a `SharedLayerDesc`, under its key.
_IN_SHARED_LAYER = re.compile(r"(^|\.)shared_layers\.")


@contextmanager
def raising_on_every_stage() -> Iterator[None]:
    """Raises a ValueError from any pipeline stage on all stages.

    Every rank must enter the block.
    """
    try:
        yield
    except ValueError as error:
        from_each_stage(str(error))
        raise
    if message := next(filter(None, from_each_stage("")), None):
        raise ValueError(message)


def require_routers_of_one_stage(stages: Sequence[Mapping[str, bool]]) -> None:
    """`stages` holds a mapping for each stage, from a router's name to whether it is balanced."""
    first_stage_of: dict[str, int] = {}
    for stage, routers in enumerate(stages):
        for name, is_balanced in routers.items():
            is_shared = is_balanced and _IN_SHARED_LAYER.search(name)
            if is_shared and first_stage_of.setdefault(name, stage) != stage:
                raise ValueError(
                    f"cannot balance {name}: pipeline stages {first_stage_of[name]} and {stage} "
                    "share it, so each would move its own copy of the bias, and a checkpoint keeps "
                    "only one. Build it with a LayerDesc in each stage, put its uses in one stage, "
                    "or only observe it"
                )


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
