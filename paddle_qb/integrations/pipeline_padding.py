"""Passes the positions of trailing pad ids to the later stages of a PaddleFormers pipeline.

An attention mask travels from stage to stage, but the ids stay on the first. So in a batch without
a mask, each stage adds the padding to what it sends, and the next takes it off again before any
layer sees it.

If the stages send position ids, we add a large mark to those of the padding. That changes no shape,
which matters because fleet fixes the shapes at the first micro-batch. Otherwise we append a tensor
of our own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from paddle_qb._compat import is_end_of_pipeline
from paddle_qb.integrations.padding import (
    IDS,
    REAL,
    ForwardPass,
    Pipeline,
    Source,
    before_trailing,
    pipeline_of,
)
from paddle_qb.integrations.patches import is_tapped, tap

_MARK = 2**30  # It fits int32, and no position comes near half of it.


def carry_padding_between_stages(layers: Iterable[paddle.nn.Layer]) -> None:
    """Every stage must call this, even one without a router: any stage may be sent padding."""
    for stage in layers:
        if (kind := pipeline_of(stage)) and not is_tapped(stage, "forward"):
            run = functools.partial(_run, stage, kind, ForwardPass.of_stage(stage))
            tap(stage, "forward", around=run)


def _run(
    stage: paddle.nn.Layer,
    kind: Pipeline,
    current: ForwardPass,
    forward: Callable[..., Any],
    input: Any,  # Fleet's own name for it.
    chunk_id: int | None = None,
) -> Any:
    source = None
    if current.pad_id is not None:
        source, input = _received(kind, current.pad_id, input)
    current.begin(source)
    try:
        outputs = forward(input, chunk_id=chunk_id)
    finally:
        current.end()
    if source is None or is_end_of_pipeline(stage, chunk_id):
        return outputs
    name, tensor = source
    if name == IDS and _sends_mask(kind, outputs):
        return outputs
    real = before_trailing(current.pad_id, tensor) if name == IDS else tensor
    return _with_padding(kind, outputs, real)


def _received(kind: Pipeline, pad_id: int, inputs: Any) -> tuple[Source | None, Any]:
    """What shows the padding, and the inputs as the stock model would get them."""
    tensors = _as_tuple(inputs)
    if not (ids := tensors[kind.place_of_ids]).is_floating_point():  # on the first stage
        source = (IDS, ids) if kind.takes_masks else (REAL, before_trailing(pad_id, ids))
        return source, inputs
    if (last := tensors[-1]).dtype == paddle.bool:  # The frameworks' own masks have four axes.
        if last.ndim == 2:
            return (REAL, last), tensors[:-1]
        if last.ndim == 3:
            return (REAL, last[0]), tensors[0]
    if (positions := _positions_in(kind, inputs)) is not None:
        real = positions < _MARK // 2
        return (REAL, real), (tensors[0], positions - _marks(real, positions), *tensors[2:])
    return None, inputs


def _with_padding(kind: Pipeline, outputs: Any, real: paddle.Tensor) -> tuple[Any, ...]:
    """Fleet frees what it has sent, so our tensor is a copy."""
    if (positions := _positions_in(kind, outputs)) is not None:
        fitted = real[:, : positions.shape[1]]  # The last ids may be for the multi-token heads.
        if fitted.shape == positions.shape:
            return outputs[0], positions + _marks(fitted, positions), *outputs[2:]
    if isinstance(outputs, paddle.Tensor):  # An extra axis marks outputs that were not a tuple.
        return outputs, real.unsqueeze(0).clone()
    return *outputs, real.clone()


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    return tuple(tensors) if isinstance(tensors, tuple | list) else (tensors,)


def _sends_mask(kind: Pipeline, outputs: Any) -> bool:
    has_many_axes = any(each.ndim > 2 for each in _as_tuple(outputs)[1:])
    return has_many_axes and _positions_in(kind, outputs) is None


def _positions_in(kind: Pipeline, tensors: Any) -> paddle.Tensor | None:
    """Position ids follow the hidden states, unless there is a mask, which has more axes."""
    for second in _as_tuple(tensors)[1:2] if kind.sends_positions else ():
        if second.ndim == 2 and second.dtype in (paddle.int32, paddle.int64):
            return second
    return None


def _marks(real: paddle.Tensor, positions: paddle.Tensor) -> paddle.Tensor:
    # Paddle multiplies by a Python number in float32, which is exact for a power of two.
    return real.logical_not().astype(positions.dtype) * _MARK
