"""Reversible changes to single layers. Classes are never changed."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import paddle

from paddle_qb._compat import forward_post_hooks_of, forward_pre_hooks_of

Arguments: TypeAlias = dict[str, Any]  # of one call, by name

_REPLACED = "_qb_replaced"
_TAPS = "_qb_taps"
NO_TO_STATIC = (
    "paddle_qb cannot watch a method that to_static converts: leave this layer dynamic, or call "
    "paddle_qb.detach(model)"
)
_HOOK_ID = -1  # Paddle's own hook ids count up from 0.


def patch(layer: paddle.nn.Layer, name: str, value: Any) -> None:
    """Set an attribute without `Layer.__setattr__`, which would add it to the state dict."""
    attributes = vars(layer)
    attributes.setdefault(_REPLACED, {}).setdefault(name, attributes.get(name))
    # `to_static` would bind a plain method to the layer that it was found on.
    attributes[name] = functools.partial(value) if inspect.ismethod(value) else value


@contextlib.contextmanager
def patched(owner: Any, /, **values: Any) -> Iterator[None]:
    """It has these attributes for one block. They hide a layer's parts of the same names."""
    attributes = vars(owner)
    replaced = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(replaced)


def before_forward(layer: paddle.nn.Layer, hook: Callable[..., None]) -> None:
    """Paddle's handle for a hook would still point at the original after a `deepcopy`."""
    forward_pre_hooks_of(layer)[_HOOK_ID] = hook


def after_forward(layer: paddle.nn.Layer, hook: Callable[..., None]) -> None:
    """Unlike `tap`, it leaves a `forward` that `to_static` can convert."""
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
    """The parameters of the class's own method, without `self`. Empty if it has no such method."""
    function = getattr(type(layer), method or "", None)
    return list(inspect.signature(function).parameters)[1:] if callable(function) else []


def can_replace(layer: paddle.nn.Layer, method: str, replacement: Callable[..., Any]) -> bool:
    """Whether the layer has this method, and `replacement` takes at least as many arguments."""
    room = len(inspect.signature(replacement).parameters)
    return 0 < len(parameter_names(layer, method)) <= room


def tap(
    layer: paddle.nn.Layer,
    method: str,
    *,
    before: Callable[[Arguments], None] | None = None,
    after: Callable[[Arguments, Any], Any] | None = None,
    at_exit: Callable[[], None] | None = None,
    around: Callable[..., Any] | None = None,
) -> None:
    """Show each call of a method to listeners.

    Args:
        after: also gets the result, and replaces it by returning anything but None.
        at_exit: runs last, even if the call raises.
        around: makes the call itself. It gets the method, and then the arguments.
    """
    tapped = _Tap(getattr(layer, method), _Listeners(before, after, at_exit, around))
    patch(layer, method, tapped)
    vars(layer).setdefault(_TAPS, []).append((method, tapped))


def is_tapped(layer: paddle.nn.Layer, method: str) -> bool:
    return method in dict(vars(layer).get(_TAPS, []))


def mentions(method: Callable[..., Any], *names: str) -> bool:
    """Whether it is a plain method, whose own body uses all these globals and attributes."""
    code = getattr(method.__func__, "__code__", None) if inspect.ismethod(method) else None
    return code is not None and set(names) <= set(code.co_names)


def with_globals(method: Any, **replacements: Any) -> Callable[..., Any]:
    """A copy of a plain method that sees other values under these global names.

    This intercepts a call in the middle of a framework's method, and leaves the module and the
    class alone.
    """
    function = method.__func__
    names = function.__globals__ | replacements
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return types.MethodType(copy, method.__self__)


class PaddleWith:
    """The `paddle` module with other functions under some names, for `with_globals`."""

    def __init__(self, **functions: Callable[..., Any]) -> None:
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)


class _Listeners(NamedTuple):
    before: Callable[[Arguments], None] | None = None
    after: Callable[[Arguments, Any], Any] | None = None
    at_exit: Callable[[], None] | None = None
    around: Callable[..., Any] | None = None


class _Tap:
    """Wraps a method. Paddle's hooks cover only `forward`, and in 3.0 miss keyword arguments.

    Unlike a closure, this follows a `deepcopy` of the model to the new layers.
    """

    def __init__(self, method: Callable[..., Any], listeners: _Listeners) -> None:
        self.listeners = listeners
        self.__wrapped__ = method
        self._names = list(inspect.signature(method).parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        """PaddleFormers uses `getfullargspec` to see what to pass. That ignores `__wrapped__`."""
        return inspect.signature(self.__wrapped__)

    @property
    def __name__(self) -> str:
        """`to_static` needs one. It gets none, since a copy of its result would run this layer."""
        raise AttributeError(NO_TO_STATIC)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, after, at_exit, around = self.listeners
        # Recompute turns keyword arguments into positional ones.
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        try:
            if before:
                before(arguments)
            method = self.__wrapped__
            result = around(method, *args, **kwargs) if around else method(*args, **kwargs)
            replacement = after(arguments, result) if after else None
            return result if replacement is None else replacement
        finally:
            if at_exit:
                at_exit()
