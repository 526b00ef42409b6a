"""Detecting recompute, by checking whether a backward pass is running."""

import sys
from collections.abc import Iterator
from types import FrameType

import paddle

from paddle_qb._compat import (
    RECOMPUTE_MODULE,
    is_backward_flag_set,
    is_non_reentrant_second_pass,
    recompute_context,
)

_ENTRY_POINTS = frozenset({"backward", "grad"})


def in_backward() -> bool:
    """Whether this thread is in Paddle's backward pass, which is where recompute repeats a layer.

    The grad mode cannot tell, since non-reentrant recompute has it on in both passes. Paddle's own
    flag is not enough either: all threads share it, and a reentrant layer's inner backward clears
    it. But backward runs on the thread that called it, so that call is on the stack.
    """
    if _has_entered_backward(sys._getframe()):
        return True
    return is_backward_flag_set() and not any(
        map(_has_entered_backward, sys._current_frames().values())
    )


def in_non_reentrant_recompute() -> bool:
    """Whether this pass repeats one that had grad enabled too."""
    return any(map(is_non_reentrant_second_pass, _frames()))


def may_be_recomputed() -> bool:
    """Whether this forward pass is inside Paddle's recompute, or a PyLayer that may do the same."""
    has_grad = paddle.is_grad_enabled()  # a PyLayer's static forward runs without
    for frame in _frames():
        code, module = frame.f_code, frame.f_globals.get("__name__")
        is_static_forward = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        if (is_static_forward and not has_grad) or module == RECOMPUTE_MODULE:
            return True
    return False


def recompute_contexts(*, second_pass: bool) -> list[object]:
    """One for each call of Paddle's `recompute` that is now in that pass, innermost first."""
    found = (recompute_context(frame, second_pass=second_pass) for frame in _frames())
    return [each for each in found if each is not None]


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


def _has_entered_backward(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name in _ENTRY_POINTS:  # noqa: SIM102  (the first test is the cheap one)
            if frame.f_globals.get("__name__", "").startswith("paddle."):
                return True
        frame = frame.f_back
    return False
