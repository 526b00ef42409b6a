"""`install`'s options as a YAML file."""

import difflib
from pathlib import Path
from typing import Any

from paddle_qb._files import read_settings

FORMAT = 1
_METHODS = ("margin", "k3")
_LEAST = {"format": 1, "num_bins": 1, "freeze_at_step": 0, "log_every": 1}
_NAMES = ("method", "log_dir", *_LEAST)


def read_install_settings(path: str | Path) -> dict[str, Any]:
    """Checked here, so that a mistake shows before the model has been loaded."""
    settings = read_settings(path)
    version = settings.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path}: format {version} needs a newer paddle_qb")
    for name, value in settings.items():
        if problem := _problem(name, value):
            raise ValueError(f"{path}: {problem}")
    if settings.get("num_bins") is not None and settings.get("method") != "k3":
        raise ValueError(f"{path}: num_bins needs `method: k3`")
    settings.pop("format", None)
    if (settings.get("log_dir") or "").startswith("~/"):  # no shell has read this file
        settings["log_dir"] = str(Path(settings["log_dir"]).expanduser())
    return {name: value for name, value in settings.items() if value is not None}


def _problem(name: str, value: Any) -> str | None:
    if name not in _NAMES:
        choices = difflib.get_close_matches(name.lower(), _NAMES, 1) or _NAMES
        return f"unknown setting {name!r:.80}; did you mean {' or '.join(choices)}?"
    if value is None:
        return None
    if name == "method":
        is_valid, expected = value in _METHODS, " or ".join(_METHODS)
    elif name == "log_dir":
        is_valid, expected = isinstance(value, str) and bool(value), "a folder's path"
    else:
        is_valid = type(value) is int and value >= _LEAST[name]
        expected = f"a whole number from {_LEAST[name]} up"
    return None if is_valid else f"{name} must be {expected}, not {value!r:.80}"
