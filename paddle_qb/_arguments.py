"""Checks of the arguments that users give."""

import numbers


def is_integer(value: object) -> bool:
    """NumPy's integers count, and a bool does not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_switch(name: str, value: object) -> bool:
    """The value as a bool. None is off, as in a config. Text is refused: `"false"` would be on."""
    if value not in (True, False, None):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)
