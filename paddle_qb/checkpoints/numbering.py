"""The record of how a checkpoint's experts were renumbered. Light enough for a training job."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paddle_qb._reading import read_bytes

FILE_NAME = "paddle_qb_numbering.json"
FORMAT = 1

_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Numbering:
    """False if the experts have their original numbers.

    Attributes:
        layers: for each MoE layer, in the model's order, the original number of each expert.
        keep, gate_axis: what `renumber` was told about the tensors, and needs to undo its work.
    """

    layers: dict[str, list[int]] = field(default_factory=dict)
    keep: tuple[str, ...] = field(default=(), compare=False)
    gate_axis: int | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return any(numbers != sorted(numbers) for numbers in self.layers.values())

    @classmethod
    def load(cls, checkpoint: str | os.PathLike[str]) -> "Numbering":
        """The numbering of a checkpoint's folder, or of the folder of one of its files."""
        path = Path(checkpoint)
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        file = (path if path.is_dir() else path.parent) / FILE_NAME
        if not file.exists():
            return cls()
        text = read_bytes(file, limit=_MAX_BYTES)
        try:
            return _parse(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"cannot use {file}: {error}") from None

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self)}).replace("], ", "],\n ") + "\n"

    def translate(
        self, routes: ArrayLike, layers: Sequence[str | None] | None = None
    ) -> np.ndarray:
        """`routes [..., layers, k]` that were recorded in the original numbers, in these.

        Rows that stand for no route, by holding one value k times or no expert's number, stay.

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


def _parse(stored: Any) -> Numbering:
    match stored:
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(f"its format {version} needs a newer paddle_qb")
        case {"format": 1, "layers": dict(layers), "keep": list(keep), "gate_axis": 0 | 1 | None}:
            for name, numbers in layers.items():
                if not _is_permutation(numbers):
                    raise ValueError(f"{name!r:.200} does not hold each expert's number once")
            layers = {name: list(map(int, numbers)) for name, numbers in layers.items()}
            axis = stored["gate_axis"]
            return Numbering(layers, tuple(map(str, keep)), None if axis is None else int(axis))
    raise ValueError("it is not the record of a renumbering")


def _is_permutation(numbers: Any) -> bool:
    are_numbers = isinstance(numbers, list) and all(type(n) in (int, float) for n in numbers)
    return are_numbers and sorted(numbers) == list(range(len(numbers)))
