"""Tells the stopwatch where the forward and backward passes begin and end."""

from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb import _compat
from paddle_qb.log import warn_of_error, warn_on_error
from paddle_qb.stragglers.detect.timings import BACKWARD, DATA, FORWARD, UPDATE
from paddle_qb.stragglers.probes.stopwatch import Stopwatch

_PASSES = "timing the passes"


class PassProbe:
    """Times the passes with hooks.

    In the first step it hooks every layer and parameter, to learn which run first and last.

    From the last gradient to the end of `backward()`, a rank has nothing left to compute. It has
    reached the gradients' all-reduce, and waits there.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        stopwatch: Stopwatch,
        gradient_axis: str,
        after_backward: Callable[[], None],
    ) -> None:
        self._stopwatch = stopwatch
        self._gradient_axis = gradient_axis
        self._after_backward = after_backward
        self._layers_run: list[paddle.nn.Layer] = []
        self._gradients_made: list[paddle.Tensor] = []
        self._hooks: list[Any] = []
        with warn_on_error(_PASSES):
            for layer in model.sublayers(include_self=True):
                self._hook(layer.register_forward_pre_hook, self._note_layer, layer)
            for parameter in model.parameters():
                if not parameter.stop_gradient:
                    self._hook(parameter.register_hook, self._gradients_made.append, parameter)

    def end_step(self) -> None:
        if not self._gradients_made:
            return
        first, last = self._gradients_made[0], self._gradients_made[-1]
        self._gradients_made.clear()
        with warn_on_error(_PASSES):
            self.close()
            for layer in self._layers_run:
                self._hook(layer.register_forward_pre_hook, self.begin_forward)
            if not (first.stop_gradient or last.stop_gradient):
                self._hook(first.register_hook, self._stopwatch.switch, BACKWARD)
                self._hook(last.register_hook, self._arrive)

    def begin_forward(self) -> None:
        self._stopwatch.tick()
        if self._stopwatch.phase == UPDATE:  # Another micro-batch followed, and not an update.
            self._stopwatch.rename(DATA)
        if self._stopwatch.phase == DATA:
            self._stopwatch.switch(FORWARD)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _hook(self, register: Callable[..., Any], action: Callable[..., Any], *args: Any) -> None:
        self._hooks.append(register(_Hook(action, args)))

    def _note_layer(self, layer: paddle.nn.Layer) -> None:
        if not self._layers_run and layer.training:
            self._layers_run.append(layer)
        self.begin_forward()

    def _arrive(self) -> None:
        _compat.after_this_backward(_Hook(self._end_backward))
        self._stopwatch.switch(self._gradient_axis)

    def _end_backward(self) -> None:
        self._stopwatch.switch(UPDATE)
        self._after_backward()


def hook_first_leaf(model: paddle.nn.Layer, action: Callable[[], None]) -> Any:
    leaf = next(layer for layer in model.sublayers(include_self=True) if not layer.sublayers())
    return leaf.register_forward_pre_hook(_Hook(action))


class _Hook:
    """A hook that changes no value and never raises. Copying or pickling it copies no probe."""

    def __init__(self, action: Callable[..., Any], args: tuple[Any, ...] = ()) -> None:
        self._action, self._args = action, args

    def __call__(self, *_: Any) -> None:
        try:
            self._action(*self._args)
        except Exception as error:
            warn_of_error(_PASSES, error)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """`{}.get(layer, inputs)` is a pre-hook that does nothing, and loads without paddle_qb."""
        return getattr, ({}, "get")
