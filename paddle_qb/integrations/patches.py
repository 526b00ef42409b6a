"""Changes to single layers that can be taken back. Classes are never touched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb._compat import forward_pre_hooks_of

_REPLACED = "_qb_replaced"
_HOOK_ID = -1  # Paddle's own count up from 0


def patch(layer: paddle.nn.Layer, name: str, value: Any) -> None:
    """Set an attribute past `Layer.__setattr__`, which would register it in the state dict."""
    attributes = vars(layer)
    attributes.setdefault(_REPLACED, {}).setdefault(name, attributes.get(name))
    # `to_static` would bind a plain method to the layer that it was found on.
    attributes[name] = functools.partial(value) if inspect.ismethod(value) else value


def before_forward(layer: paddle.nn.Layer, hook: Callable[..., None]) -> None:
    """Paddle's handle for a hook would still point at the original after a `deepcopy`."""
    forward_pre_hooks_of(layer)[_HOOK_ID] = hook


def unpatch(layer: paddle.nn.Layer) -> None:
    forward_pre_hooks_of(layer).pop(_HOOK_ID, None)
    attributes = vars(layer)
    for name, original in attributes.pop(_REPLACED, {}).items():
        if original is None:
            attributes.pop(name, None)
        else:
            attributes[name] = original


def parameter_names(layer: paddle.nn.Layer, method: str | None) -> list[str]:
    """Of the class's own method, without `self`; none if there is no such method."""
    function = getattr(type(layer), method or "", None)
    return list(inspect.signature(function).parameters)[1:] if callable(function) else []


def can_replace(layer: paddle.nn.Layer, method: str, replacement: Callable[..., Any]) -> bool:
    """Whether the layer has this method, with no argument that `replacement` has no room for."""
    room = len(inspect.signature(replacement).parameters)
    return 0 < len(parameter_names(layer, method)) <= room


class Tap:
    """A `forward` that first shows its arguments, by name, to a listener.

    Paddle 3.0's hooks do not see keyword arguments. And unlike a closure, this follows a
    `deepcopy` of the model to the new layers.
    """

    def __init__(self, forward: Callable[..., Any], listener: Callable[[dict], None]) -> None:
        self.__wrapped__ = forward  # where `inspect.signature` looks
        self._listener = listener
        self._names = list(inspect.signature(forward).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Recompute turns keyword arguments into positional ones.
        self._listener(dict(zip(self._names, args, strict=False)) | kwargs)
        return self.__wrapped__(*args, **kwargs)
