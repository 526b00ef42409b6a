"""Notices where a model's forward and backward passes begin and end, with three hooks."""

from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb.stragglers.detect.timings import BACKWARD, DATA, FORWARD, UPDATE
from paddle_qb.stragglers.probes.stopwatch import Stopwatch


class PassProbe:
    """For one step it hooks every layer and parameter, to learn which come first and last.

    From the last gradient to the end of `backward()` a rank has nothing left to compute: it has
    arrived at the gradients' all-reduce, and waits.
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
        self._hooks = [
            layer.register_forward_pre_hook(_calling(self._note_layer, layer))
            for layer in model.sublayers(include_self=True)
        ]
        self._hooks += [
            parameter.register_hook(_calling(self._gradients_made.append, parameter))
            for parameter in model.parameters()
            if not parameter.stop_gradient
        ]

    def end_step(self) -> None:
        if not self._gradients_made:
            return
        self.close()
        first, last = self._gradients_made[0], self._gradients_made[-1]
        for layer in self._layers_run:
            self._hooks.append(layer.register_forward_pre_hook(_calling(self.begin_forward)))
        if not (first.stop_gradient or last.stop_gradient):
            self._hooks.append(first.register_hook(_calling(self._stopwatch.switch, BACKWARD)))
            self._hooks.append(last.register_hook(_calling(self._arrive)))
        self._gradients_made.clear()

    def begin_forward(self) -> None:
        if self._stopwatch.phase == UPDATE:  # No update followed, but another micro-batch.
            self._stopwatch.rename(DATA)
        if self._stopwatch.phase == DATA:
            self._stopwatch.switch(FORWARD)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def _note_layer(self, layer: paddle.nn.Layer) -> None:
        if not self._layers_run and layer.training:
            self._layers_run.append(layer)
        self.begin_forward()

    def _arrive(self) -> None:
        self._stopwatch.switch(self._gradient_axis)
        paddle.base.core.eager._add_backward_final_hook(self._end_backward)

    def _end_backward(self) -> None:
        self._stopwatch.switch(UPDATE)
        self._after_backward()


def _calling(action: Callable[..., Any], *arguments: Any) -> Callable[..., None]:
    """A hook that changes nothing; a function, so that a copy of the model copies no probe."""

    def hook(*_: Any) -> None:
        action(*arguments)

    return hook
