"""Wrappers that must last as long as any expert has moved. `detach` leaves them alone."""

import functools
from collections.abc import Callable
from typing import Any


class Hooks:
    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method, and then its arguments."""
        method = getattr(owner, name)
        self._replaced.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = functools.wraps(method)(functools.partial(wrapper, method))

    def before(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        def run(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            action()
            return method(*args, **kwargs)

        self.around(owner, name, run)

    def remove(self) -> None:
        while self._replaced:
            owner, name, previous = self._replaced.pop()
            vars(owner).pop(name, None)
            if previous is not None:
                vars(owner)[name] = previous
