"""test_configs.yaml: which launch runs which test file."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / "test_configs.yaml"

_KEYS = {"name", "test_case", "products", "timeout", "launch", "layout", "trainer"}


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    globs: list[str]
    ranks: int
    timeout: float
    launch: str | None  # entries that name the same launch run in the same processes
    layout: dict | None
    trainer: dict | None


def read_entries(config=CONFIG):
    try:
        settings = yaml.safe_load(config.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{config} is not YAML: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("tests"), list):
        raise ValueError(f"{config} must hold a list named `tests`")
    listed = enumerate(settings["tests"], 1)
    entries = [_entry(fields, f"{config}, entry {n}") for n, fields in listed]
    for first, *others in by_launch(entries):
        if any(entry.ranks != first.ranks for entry in others):
            raise ValueError(f"{config}: the entries of launch {first.launch!r} differ in num_gpus")
    return entries


def by_launch(entries):
    """The entries of each launch, in their order."""
    launches = {}
    for entry in entries:
        launches.setdefault(entry.launch or entry, []).append(entry)
    return list(launches.values())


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
            if "layout" in fields and "trainer" in fields:
                raise ValueError(f"{where}: give `layout` or `trainer`, since each starts fleet")
            name, options = fields.get("name", first), ("launch", "layout", "trainer")
            return Entry(
                str(name), list(map(str, globs)), ranks, timeout, *map(fields.get, options)
            )
    raise ValueError(
        f"{where}: needs `test_case: [globs]`, `products: [{{num_gpus: N}}]` and `timeout: seconds`"
    )
