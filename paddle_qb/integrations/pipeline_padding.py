"""Telling the later stages of a PaddleFormers pipeline which tokens are trailing pad ids.

An attention mask travels from stage to stage, but the ids stay on the first. So in a batch without
a mask, a stage adds a large mark to the padding's position ids as it sends them, and the next
stage takes the mark off before any layer sees them. A tensor of our own would not do, since fleet
fixes the number and the shapes of a stage's tensors at the first micro-batch that it ever sends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from paddle_qb.integrations.padding import (
    IDS,
    LOST,
    REAL,
    ForwardPass,
    before_trailing,
    is_pipeline_stage,
)
from paddle_qb.integrations.patches import is_tapped, tap

_MARK = 2**30  # It fits int32, and no position comes near half of it.


def carry_padding_between_stages(layers: Iterable[paddle.nn.Layer]) -> None:
    """Every stage must call this, even one without a router: any stage may be sent marks."""
    for stage in filter(is_pipeline_stage, layers):
        if not is_tapped(stage, "forward"):
            tap(stage, "forward", around=functools.partial(_run, ForwardPass.of_stage(stage)))


def _run(current: ForwardPass, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    inputs = args[0] if args else kwargs.pop("input")
    first = inputs[0] if isinstance(inputs, tuple) else inputs
    source = None
    if current.pad_id is None:
        pass
    elif not first.is_floating_point():
        source = IDS, first
    elif (positions := _positions_in(inputs)) is not None:
        source = REAL, positions < _MARK // 2
        inputs = first, positions - _marks(source[1], positions), *inputs[2:]
    else:
        source = LOST, first  # which matters only if no mask comes either
    current.begin(source)
    try:
        outputs = forward(inputs, *args[1:], **kwargs)
    finally:
        current.end()
    if source is None or source[0] == LOST or (positions := _positions_in(outputs)) is None:
        return outputs
    real = before_trailing(current.pad_id, first) if source[0] == IDS else source[1]
    return outputs[0], positions + _marks(real, positions), *outputs[2:]


def _positions_in(tensors: Any) -> paddle.Tensor | None:
    """They follow the hidden states, unless there is a mask, which has more axes."""
    second = tensors[1] if isinstance(tensors, tuple) and len(tensors) > 1 else None
    if isinstance(second, paddle.Tensor) and second.ndim == 2 and not second.is_floating_point():
        return second
    return None


def _marks(real: paddle.Tensor, positions: paddle.Tensor) -> paddle.Tensor:
    real = real[:, : positions.shape[1]]  # The last ids may be for the multi-token heads alone.
    if real.shape != positions.shape:
        raise ValueError(
            f"cannot keep padding out of the counts: position_ids have shape {positions.shape}, "
            f"but the ids {real.shape}. Give each sequence its own, or pass an attention mask"
        )
    # Paddle multiplies by a Python number in float32, which is exact for a power of two.
    return real.logical_not().astype(positions.dtype) * _MARK
