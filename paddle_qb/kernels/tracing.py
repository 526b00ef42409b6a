"""Keeping `paddle.jit.to_static` out of code that must run as it is written."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import paddle

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Traced, a call would free tensors whose addresses the kernel holds, and skip host tallies."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        tracer = paddle.base.core.set_eval_frame(None)
        try:
            if not paddle.in_dynamic_mode():
                raise ValueError("routing cannot be part of a static graph: pass full_graph=False")
            return function(*args, **kwargs)
        finally:
            paddle.base.core.set_eval_frame(tracer)

    return call
