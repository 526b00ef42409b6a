"""Detecting recompute, by checking whether a backward pass is running."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import paddle

from paddle_qb._compat import is_backward_flag_set, is_non_reentrant_second_pass, recompute_context

_ENTRY_POINTS = frozenset({"backward", "grad"})


def in_backward() -> bool:
    """Whether this thread is in Paddle's backward pass, which is where recompute repeats a layer.

    The grad mode does not show this, since non-reentrant recompute has it on in both passes.
    Paddle's own flag is not enough either: all threads share it, and a reentrant layer's inner
    backward clears it. But backward runs on the thread that called it, so we look for that call on
    the stack.
    """
    if _has_entered_backward(sys._getframe(1)):
        return True
    return is_backward_flag_set() and not any(
        map(_has_entered_backward, sys._current_frames().values())
    )


def in_non_reentrant_recompute() -> bool:
    """Whether this is a recompute whose first pass also had gradients enabled."""
    return any(map(is_non_reentrant_second_pass, _frames()))


class Segment(NamedTuple):
    """A running call of Paddle's `recompute`, or of a PyLayer, which may be another recompute."""

    context: object  # Both passes share it, and it lives as long as the graph.
    is_paddles: bool


def running_segments(*, second_pass: bool) -> list[Segment]:
    """The segments that are now running the given pass, innermost first."""
    segments, method = [], "backward" if second_pass else "forward"
    for frame in _frames():
        code = frame.f_code
        if (context := recompute_context(frame, second_pass=second_pass)) is not None:
            segments.append(Segment(context, is_paddles=True))
        elif code.co_name == method and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, paddle.autograd.PyLayerContext):
                segments.append(Segment(context, is_paddles=False))
    return segments


def recompute_contexts(*, second_pass: bool) -> list[object]:
    """The contexts of `running_segments`."""
    return [each.context for each in running_segments(second_pass=second_pass)]


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


def _has_entered_backward(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_name in _ENTRY_POINTS:  # noqa: SIM102  (the first test is the cheap one)
            if frame.f_globals.get("__name__", "").startswith("paddle."):
                return True
        frame = frame.f_back
    return False
