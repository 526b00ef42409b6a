"""`install`'s options as a YAML file."""

import difflib
from pathlib import Path
from typing import Any

from paddle_qb._reading import number_in, read_settings

FORMAT = 1
_METHODS = ("margin", "k3")
_SWITCHES = ("observe", "balance", "shadow", "report_layers", "stragglers", "place")
_LEAST = {"freeze_at_step": 0, "spare": 0} | dict.fromkeys(
    ("format", "num_bins", "log_every", "expert_parallel", "place_every"), 1
)
_NAMES = ("method", "log_dir", "max_rerouted", *_SWITCHES, *_LEAST)


def read_install_settings(path: str | Path) -> dict[str, Any]:
    """Checks the settings now, so that a mistake shows before the model is loaded."""
    given = read_settings(path)
    try:
        if (version := number_in(given.get("format"))) > FORMAT:
            raise ValueError(f"format {version:g} needs a newer paddle_qb")
        for name in given:
            _require_known(name)
        settings = {name: _checked(name, x) for name, x in given.items() if x is not None}
        if "num_bins" in settings and settings.get("method") != "k3":
            raise ValueError("num_bins needs `method: k3`")
        if settings.get("shadow") and not settings.get("observe"):
            raise ValueError("shadow needs `observe: true`")
        for name in ("place_every", "spare"):
            if settings.get(name) and not settings.get("place"):
                raise ValueError(f"{name} needs `place: true`")
        if settings.get("balance") and settings.get("observe"):
            raise ValueError("balance and observe cannot both be true")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    settings.pop("format", None)
    return settings


def _require_known(name: str) -> None:
    if name not in _NAMES:
        choices = difflib.get_close_matches(name.lower(), _NAMES, 1) or _NAMES
        raise ValueError(f"unknown setting {name!r:.80}; did you mean {' or '.join(choices)}?")


def _checked(name: str, value: Any) -> Any:
    number = number_in(value)
    if name == "method":
        if value in _METHODS:
            return value
        expected = " or ".join(_METHODS)
    elif name == "log_dir":
        if isinstance(value, str) and value:  # No shell has expanded a `~` in it.
            return str(Path(value).expanduser()) if value.startswith("~/") else value
        expected = "a folder's path"
    elif name in _SWITCHES:
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        expected = "true or false"
    elif name == "max_rerouted":
        if 0 < number <= 1:
            return number
        expected = "a share above 0 and at most 1"
    else:
        if number.is_integer() and number >= _LEAST[name]:
            return int(number)
        expected = f"a whole number from {_LEAST[name]} up"
    raise ValueError(f"{name} must be {expected}, not {value!r:.80}")
