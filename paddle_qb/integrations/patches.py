"""Changes to single layers that can be taken back. Classes are never touched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import paddle

from paddle_qb._compat import forward_post_hooks_of, forward_pre_hooks_of

Arguments: TypeAlias = dict[str, Any]  # of one call, by name

_REPLACED = "_qb_replaced"
_TAPS = "_qb_taps"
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


def after_forward(layer: paddle.nn.Layer, hook: Callable[..., None]) -> None:
    """Unlike `tap`, it leaves a `forward` that `to_static` can take."""
    forward_post_hooks_of(layer)[_HOOK_ID] = hook


def unpatch(layer: paddle.nn.Layer) -> None:
    forward_post_hooks_of(layer).pop(_HOOK_ID, None)
    forward_pre_hooks_of(layer).pop(_HOOK_ID, None)
    attributes = vars(layer)
    replaced = attributes.pop(_REPLACED, {})
    taps = attributes.pop(_TAPS, [])
    for name, each in dict(taps).items():  # the outermost of each method
        if attributes.get(name) is not each:  # Someone has wrapped it since, and that must stay.
            del replaced[name]
    for _, each in taps:
        each.listeners = _Listeners()
    for name, original in replaced.items():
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
    at_exit: Callable[[], None] | None = None,
) -> None:
    """Show each call of a method to listeners, and change nothing.

    `after` also gets the result. `at_exit` runs last, even if the call raises.
    """
    tapped = _Tap(getattr(layer, method), _Listeners(before, after, at_exit))
    patch(layer, method, tapped)
    vars(layer).setdefault(_TAPS, []).append((method, tapped))


class _Listeners(NamedTuple):
    before: Callable[[Arguments], None] | None = None
    after: Callable[[Arguments, Any], None] | None = None
    at_exit: Callable[[], None] | None = None


class _Tap:
    """Paddle's hooks are for `forward` alone, and in 3.0 they do not see keyword arguments.

    Unlike a closure, this follows a `deepcopy` of the model to the new layers.
    """

    def __init__(self, method: Callable[..., Any], listeners: _Listeners) -> None:
        self.listeners = listeners
        self.__wrapped__ = method
        self._names = list(inspect.signature(method).parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        """PaddleFormers asks `getfullargspec`, which ignores `__wrapped__`, what to pass."""
        return inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, after, at_exit = self.listeners
        # Recompute turns keyword arguments into positional ones.
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        try:
            if before:
                before(arguments)
            result = self.__wrapped__(*args, **kwargs)
            if after:
                after(arguments, result)
            return result
        finally:
            if at_exit:
                at_exit()
