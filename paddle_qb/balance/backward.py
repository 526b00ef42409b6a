"""Detecting recompute, by checking whether a backward pass is running."""

import sys
from types import FrameType

import paddle

from paddle_qb._compat import is_backward_flag_set

_ENTRY_POINTS = frozenset({"backward", "grad"})
_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


def in_backward() -> bool:
    """Whether this thread is in Paddle's backward pass, which is where recompute repeats a layer.

    That grad is enabled tells nothing: non-reentrant recompute has it on in both passes. Paddle's
    own flag is not enough either: each reentrant layer's inner backward clears it for all that
    follow, and all threads share it. But the engine runs on the thread that called it, so that
    call is on the stack.
    """
    if _has_entered_backward(sys._getframe()):
        return True
    return is_backward_flag_set() and not any(
        map(_has_entered_backward, sys._current_frames().values())
    )


def in_non_reentrant_recompute() -> bool:
    """Whether this pass repeats one that had grad enabled too."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "unpack" and frame.f_globals.get("__name__") == _RECOMPUTE:
            return True
        frame = frame.f_back
    return False


def may_be_recomputed() -> bool:
    """Whether this forward pass is inside Paddle's recompute, or a PyLayer that may do the same."""
    frame: FrameType | None = sys._getframe()
    has_grad = paddle.is_grad_enabled()  # a PyLayer's static forward runs without
    while frame:
        code = frame.f_code
        is_static_forward = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        if (is_static_forward and not has_grad) or frame.f_globals.get("__name__") == _RECOMPUTE:
            return True
        frame = frame.f_back
    return False


def _has_entered_backward(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name in _ENTRY_POINTS:  # noqa: SIM102  (the first test is the cheap one)
            if frame.f_globals.get("__name__", "").startswith("paddle."):
                return True
        frame = frame.f_back
    return False
