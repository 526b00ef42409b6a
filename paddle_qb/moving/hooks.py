"""Wrappers that must last as long as any expert has moved. `detach` leaves them alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes without a layer's `__setattr__`, so the tree of layers stays as it is."""
    own = vars(owner)
    previous = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(previous)
