"""Every use of Paddle's private parts, so that a new release of Paddle is checked in one place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeAlias, TypeVar

import paddle

Place: TypeAlias = "paddle.base.core.Place"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Tensors and devices

# (shape, dtype, place) -> an uninitialised tensor. `paddle.empty` costs several times as much.
empty = paddle._C_ops.empty
# False once a tensor's memory was released, or offloaded and not restored.
holds_memory = paddle.Tensor._is_initialized
# `==` on places compares identities.
same_place = paddle.base.core.Place._equals


def to_device(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    """`tensor` itself if it is on `place`, else a copy there."""
    return tensor if same_place(tensor.place, place) else tensor._copy_to(place, True)


def put_along_rows(
    rows: paddle.Tensor, columns: paddle.Tensor, values: paddle.Tensor, reduce: str = "assign"
) -> paddle.Tensor:
    """`put_along_axis` on axis 1, without the public one's check of indices, a host sync."""
    return paddle._C_ops.put_along_axis(rows, columns, values, 1, reduce, True)


def default_place(place: Place) -> contextlib.AbstractContextManager[None]:
    """New tensors go to `place` in this block."""
    # As CPUPlace, CUDAPlace...: given a tensor's own `place`, Paddle would use its first GPU.
    typed = paddle.base.framework._get_paddle_place(str(place).removeprefix("Place(")[:-1])
    return paddle.base.framework._dygraph_place_guard(typed)


def current_stream(device: int) -> int:
    """The cudaStream_t on which Paddle runs its ops for that GPU."""
    return paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream


def is_capturing_cuda_graph() -> bool:
    return paddle.base.core.is_cuda_graph_capturing()


# Modes


@contextlib.contextmanager
def amp_off() -> Iterator[None]:
    """Unlike `auto_cast(enable=False)`, this does not leave AMP's global dtype at float16."""
    tracer = paddle.base.framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, paddle.base.core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps `paddle.jit.to_static` out of `function`.

    Traced, a call would free tensors whose addresses the kernel holds, and skip host tallies.
    """
    set_tracer, in_dynamic_mode = paddle.base.core.set_eval_frame, paddle.in_dynamic_mode

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        tracer = set_tracer(None)
        try:
            if not in_dynamic_mode():
                raise ValueError("routing cannot be part of a static graph: pass full_graph=False")
            return function(*args, **kwargs)
        finally:
            set_tracer(tracer)

    return call
