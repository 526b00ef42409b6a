"""The record of how a checkpoint's experts were renumbered. It is cheap for a job to import.

The record is kept in a file of its own, and in `config.json`. Model libraries keep settings that
they do not know, so the copy in the config survives `from_pretrained` and `save_pretrained`.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paddle_qb._reading import read_bytes, read_json_object
from paddle_qb.checkpoints.model_config import LANGUAGE_MODEL, known_type
from paddle_qb.telemetry.model_record import ORIGINAL, ModelRecord

FILE_NAME = "paddle_qb_numbering.json"
CONFIG_NAME = "config.json"
CONFIG_KEY = "paddle_qb_numbering"
FORMAT = 1

_MAX_BYTES = 16 << 20  # 92 x 896 experts take half a megabyte


@dataclass(frozen=True)
class Numbering:
    """How the experts are numbered. The object is falsy if they have their original numbers.

    Attributes:
        layers: for each MoE layer, in the model's order, the original number of each expert.
        keep, by_expert, gate_axis, model: what `renumber` knew, and needs to undo its work.
        placements: the digests of the placements that led to it.
    """

    layers: dict[str, list[int]] = field(default_factory=dict)
    keep: tuple[str, ...] = field(default=(), compare=False)
    gate_axis: int | None = field(default=None, compare=False)
    model: ModelRecord | None = field(default=None, compare=False, repr=False)
    placements: tuple[str, ...] = field(default=(), compare=False, repr=False)
    by_expert: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __bool__(self) -> bool:
        return self.digest != ORIGINAL

    @property
    def digest(self) -> str:
        """A short id of the numbering, which does not depend on the layers' names."""
        moved = [numbers for numbers in self.layers.values() if numbers != sorted(numbers)]
        return digest_of(moved) if moved else ORIGINAL

    @classmethod
    def load(cls, checkpoint: str | os.PathLike[str]) -> "Numbering":
        """The numbering of a checkpoint's folder, or of the folder of one of its files."""
        return recorded_in(Path(checkpoint)) or cls()

    def to_json(self) -> str:
        stored = {"format": FORMAT, **vars(self), "model": self.model and self.model.to_dict()}
        return json.dumps(stored, separators=(",", ":"))

    def translate(
        self, routes: ArrayLike, layers: Sequence[str | None] | None = None
    ) -> np.ndarray:
        """Convert `routes [..., layers, k]` from the original expert numbers to this numbering.

        Rows that mean "no route" stay unchanged. Such a row holds one value k times, or values that
        are not expert numbers.

        Args:
            layers: the name in `self.layers` of each layer of `routes`, or None for a dense one.
                By default the routes have every MoE layer, and no other.
        """
        routes = np.array(routes)
        if not self:
            return routes
        names = list(self.layers if layers is None else layers)
        if routes.dtype.kind not in "iu" or routes.shape[-2:-1] != (len(names),):
            raise ValueError(
                f"routes must be integers [..., {len(names)} layers, k], not {routes.dtype} "
                f"{list(routes.shape)}: say with layers= which layers they hold"
            )
        if unknown := set(names) - {None, *self.layers}:
            raise ValueError(f"{unknown.pop()!r} is none of {list(self.layers)!r:.200}")
        for layer, name in enumerate(names):
            if name is not None:
                ids, new_numbers = routes[..., layer, :], np.argsort(self.layers[name])
                is_route = (ids >= 0) & (ids < len(new_numbers))
                if ids.shape[-1] > 1:
                    is_route &= (ids != ids[..., :1]).any(axis=-1, keepdims=True)
                ids[is_route] = new_numbers[ids[is_route]]
        return routes


def digest_of(rows: list[list[int]]) -> str:
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def recorded_in(checkpoint: Path, started_from: Path | None = None) -> Numbering | None:
    """The folder's numbering. None means unknown: it has neither our file nor a config.

    Args:
        started_from: the config of the model that the job loaded. It is used if the folder has
            neither file.
    """
    if not checkpoint.exists():
        raise ValueError(f"{checkpoint} does not exist")
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    file, config = folder / FILE_NAME, folder / CONFIG_NAME
    if not file.is_file():
        if config.is_file():
            return in_config(config)
        if started_from and (started_from.parent / FILE_NAME).is_file():
            return recorded_in(started_from)
        return in_config(started_from) if started_from else None
    of_file = parse(read_bytes(file, limit=_MAX_BYTES), file)
    of_config = in_config(config) if config.is_file() else of_file
    if of_config.digest != of_file.digest and (of_config or _is_also_in_configs(of_file, folder)):
        raise ValueError(
            f"{file} and {config} give different numberings, so one of them is left over from "
            "another model. Delete the one that was there before the weights were saved"
        )
    return of_file


def in_config(file: Path) -> Numbering:
    """A config without our key stands for the original numbers."""
    texts = (each.get(CONFIG_KEY) for each in _sections(read_json_object(file, limit=_MAX_BYTES)))
    text = next(filter(None, texts), None)
    return Numbering() if text is None else parse(text, f"{CONFIG_KEY} in {file}")


def config_with(config: bytes, numbering: Numbering) -> bytes:
    """The bytes of a config with this numbering in it. All other settings stay, byte for byte."""
    encoding, settings = json.detect_encoding(config), json.loads(config)
    text = config.decode(encoding)
    for section in _sections(settings):
        if CONFIG_KEY in section:
            text = text.replace(_entry(section.pop(CONFIG_KEY), section), "", 1)
    if json.loads(text) != settings:  # A library has saved the file since we wrote it.
        text = json.dumps(settings, indent=2) + "\n"
    for name in ("", *_language_models(settings)) if numbering else ():
        start = re.search(rf'"{name}"\s*:\s*\{{' if name else r"\{", text)
        entry = _entry(numbering.to_json(), settings[name] if name else settings)
        text = text[: start.end()] + entry + text[start.end() :] if start else text
    return text.encode(encoding)


def parse(text: Any, source: object) -> Numbering:
    try:
        return _from_json(json.loads(text) if isinstance(text, str | bytes) else None)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot use {source}: {error}") from None


def _language_models(settings: dict[str, Any]) -> list[str]:
    return [name for name in LANGUAGE_MODEL if isinstance(settings.get(name), dict)]


def _sections(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and its language model's section, which is all that stays if that loads alone."""
    return [settings, *(settings[name] for name in _language_models(settings))]


def _is_also_in_configs(numbering: Numbering, folder: Path) -> bool:
    """Whether the config should hold this numbering too.

    It need not if release 0.2 wrote the record, if the model is the user's own, or if the user
    copied the config in.
    """
    has_row = numbering.model is not None and known_type(numbering.model.model_type) is not None
    return has_row and any(folder.glob("*.safetensors"))


def _entry(numbering: str, others: dict[str, Any]) -> str:
    """The config entry.

    It is one string, or libraries would sort it and give each number a line.
    """
    return f'\n  "{CONFIG_KEY}": {json.dumps(numbering)}{"," if others else ""}'


def _from_json(stored: Any) -> Numbering:
    match stored:
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(f"its format {version} needs a newer paddle_qb")
        case {"format": 1, "layers": dict(layers), "keep": list(keep), "gate_axis": 0 | 1 | None}:
            for name, numbers in layers.items():
                if not _is_permutation(numbers):
                    raise ValueError(f"{name!r:.200} does not hold each expert's number once")
            axis, model = stored["gate_axis"], stored.get("model")
            return Numbering(
                {name: list(map(int, numbers)) for name, numbers in layers.items()},
                tuple(map(str, keep)),
                None if axis is None else int(axis),
                None if model is None else ModelRecord.from_dict(model),
                _texts(stored.get("placements")),
                _texts(stored.get("by_expert")),
            )
    raise ValueError("it is not the record of a renumbering")


def _texts(stored: Any) -> tuple[str, ...]:
    return tuple(map(str, stored)) if isinstance(stored, list) else ()


def _is_permutation(numbers: Any) -> bool:
    are_numbers = isinstance(numbers, list) and all(type(n) in (int, float) for n in numbers)
    return are_numbers and sorted(numbers) == list(range(len(numbers)))
