"""Detects whether a gate came with trained weights. Nothing records a load, so we inspect them."""

from __future__ import annotations

import numpy as np
import paddle

from paddle_qb._compat import holds_memory, sublayers_of
from paddle_qb.integrations.adapter import Adapter, Ancestors


def note_whether_trained(adapter: Adapter, ancestors: Ancestors) -> None:
    # Once a layer has been checked, any training may be this job's own.
    unchecked = [layer for layer in adapter.layers.values() if layer.needs_check]
    if unchecked and has_trained_norms(ancestors):
        for layer in unchecked:
            layer.came_trained = True


def has_trained_norms(ancestors: Ancestors) -> bool:
    """A norm's weights start equal, and differ once they are trained.

    Only the norms nearest to the gate count, since a fresh language model may stand beside a
    trained vision encoder.
    """
    weights: list[paddle.Tensor] = []
    for depth, layer in enumerate(ancestors):
        if weights and depth >= 2:  # The MoE block and its decoder layer have been searched.
            break
        norms = (child for name, child in sublayers_of(layer).items() if "norm" in name)
        weights += [norm.weight for norm in norms if getattr(norm, "weight", None) is not None]
    return any(np.unique(each.numpy()).size > 1 for each in weights if holds_memory(each))
