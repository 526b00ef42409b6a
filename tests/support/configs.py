"""test_configs.yaml: which launch runs which test file."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / "test_configs.yaml"

_KEYS = {"name", "test_case", "products", "timeout", "layout"}


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    globs: list[str]
    ranks: int
    timeout: float
    layout: dict | None


def read_entries(config=CONFIG):
    try:
        settings = yaml.safe_load(config.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{config} is not YAML: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("tests"), list):
        raise ValueError(f"{config} must hold a list named `tests`")
    return [_entry(fields, f"{config}, entry {n}") for n, fields in enumerate(settings["tests"], 1)]


def entry_of(file, entries, root=ROOT):
    """The first entry that matches `file`, or None."""
    if not file.is_relative_to(root):
        return None
    name = file.relative_to(root).as_posix()
    return next((e for e in entries if any(fnmatchcase(name, glob) for glob in e.globs)), None)


def _entry(fields, where):
    match fields:
        case {
            "test_case": [str(first), *_] as globs,
            "products": [{"num_gpus": int(ranks)}],
            "timeout": int(timeout) | float(timeout),
        } if ranks > 0 and timeout > 0:
            if unknown := fields.keys() - _KEYS:
                raise ValueError(f"{where}: unknown key {unknown.pop()!r}")
            name = str(fields.get("name", first))
            return Entry(name, [str(glob) for glob in globs], ranks, timeout, fields.get("layout"))
    raise ValueError(
        f"{where}: needs `test_case: [globs]`, `products: [{{num_gpus: N}}]` and `timeout: seconds`"
    )
