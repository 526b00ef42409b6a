"""Telling a recomputed forward pass from the first one."""

import inspect

import paddle

_ENTRY_POINTS = ("backward", "grad")
_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


def in_backward() -> bool:
    """Whether Paddle's backward pass is running, which is where recompute repeats a layer.

    That grad is enabled tells nothing: non-reentrant recompute has it on in both passes. Paddle's
    own flag is not enough either, since each reentrant layer's inner backward clears it for all
    that follow. But the engine runs on the thread that called it, so that call is on our stack.
    """
    if paddle.base.core.eager._is_run_in_backward():
        return True
    frame = inspect.currentframe()
    while frame:
        is_entry = frame.f_code.co_name in _ENTRY_POINTS
        if is_entry and frame.f_globals.get("__name__", "").startswith("paddle."):
            return True
        frame = frame.f_back
    return False


def in_non_reentrant_recompute() -> bool:
    """Whether this pass repeats one that had grad enabled too."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "unpack" and frame.f_globals.get("__name__") == _RECOMPUTE:
            return True
        frame = frame.f_back
    return False
