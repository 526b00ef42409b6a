"""Changes to single layers that can be taken back. Classes are never touched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import paddle

from paddle_qb._compat import forward_pre_hooks_of

Arguments: TypeAlias = dict[str, Any]  # of one call, by name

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


def tap(
    layer: paddle.nn.Layer,
    method: str,
    *,
    before: Callable[[Arguments], None] | None = None,
    after: Callable[[Arguments, Any], None] | None = None,
) -> None:
    """Show each call of a method to listeners, and change nothing. `after` also gets the result."""
    patch(layer, method, _Tap(getattr(layer, method), before, after))


class _Tap:
    """Paddle's hooks are for `forward` alone, and in 3.0 they do not see keyword arguments.

    Unlike a closure, this follows a `deepcopy` of the model to the new layers.
    """

    def __init__(
        self,
        method: Callable[..., Any],
        before: Callable[[Arguments], None] | None,
        after: Callable[[Arguments, Any], None] | None,
    ) -> None:
        self.__wrapped__ = method  # where `inspect.signature` looks
        self._before = before
        self._after = after
        self._names = list(inspect.signature(method).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Recompute turns keyword arguments into positional ones.
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        if self._before:
            self._before(arguments)
        result = self.__wrapped__(*args, **kwargs)
        if self._after:
            self._after(arguments, result)
        return result
