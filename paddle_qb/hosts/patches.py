"""Changes to single layers that can be taken back. Classes are never touched."""

import inspect
from collections.abc import Callable
from typing import Any

import paddle

_REPLACED = "_qb_replaced"


def patch(layer: paddle.nn.Layer, name: str, value: Any) -> None:
    """Set an attribute past `Layer.__setattr__`, which would register it in the state dict."""
    attributes = vars(layer)
    attributes.setdefault(_REPLACED, {}).setdefault(name, attributes.get(name))
    attributes[name] = value


def unpatch(layer: paddle.nn.Layer) -> None:
    attributes = vars(layer)
    for name, original in attributes.pop(_REPLACED, {}).items():
        if original is None:
            del attributes[name]
        else:
            attributes[name] = original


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
