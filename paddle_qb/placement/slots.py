"""`Placement`: which expert-parallel (EP) rank holds which expert, and its file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paddle_qb._writing import write_whole
from paddle_qb.placement.json_files import NotJson, read_json
from paddle_qb.placement.shape import Shape, whole_number
from paddle_qb.telemetry.model_record import ModelRecord

FORMAT = 1

MOST_VALUES = 2 << 20  # in a file; 92 layers of 896 experts have 82,432

_NOT_NUMBERS = "slots must be [layers, slots] of experts' numbers, which count from 0"


class Placement:
    """The expert in each slot of each layer.

    Args:
        slots: int `[layers, slots]`, rank by rank. An expert in several slots has copies, which
            share its tokens. Without copies, a row is a permutation: the expert that `renumber`
            gives the number `i` is the one that had the number `slots[layer, i]`.
        ranks: the EP degree.
        num_groups: the groups of group-limited routing. Without `ranks_per_node`, each is a run of
            slots, as a checkpoint needs.
        layers: the layers' names, as in the run log. By default `layers.0`, `layers.1` and so on.
        model: what the run recorded of its model, such as the numbering that it was fitted on.
        ranks_per_node: the size of the nodes that it was fitted for, in which groups may mix.
    """

    def __init__(
        self,
        slots: ArrayLike,
        ranks: int,
        num_groups: int = 1,
        layers: Sequence[str] | None = None,
        *,
        model: ModelRecord | None = None,
        ranks_per_node: int | None = None,
    ) -> None:
        self.model = model
        self.slots = _table(slots)
        self.ranks = whole_number("ranks", ranks, least=1)
        self.num_groups = whole_number("num_groups", num_groups, least=1)
        self.ranks_per_node = ranks_per_node
        if ranks_per_node is not None:
            self.ranks_per_node = whole_number("ranks_per_node", ranks_per_node, least=1)
        self.layers = _names(layers, len(self.slots))
        self.num_experts = int(self.slots.max()) + 1
        size, rest = divmod(self.slots.shape[1], self.ranks)
        if rest or self.slots.shape[1] < self.num_experts:
            raise ValueError(
                f"experts 0 to {self.num_experts - 1} in {self.slots.shape[1]} slots do not "
                f"divide evenly among {self.ranks} ranks"
            )
        self.spare = size - self.num_experts // self.ranks
        self.shape = Shape(
            self.num_experts, self.ranks, self.spare, self.num_groups, self.ranks_per_node
        )
        for name, row in zip(self.layers, self.slots, strict=True):
            if problem := self._problem_of(row):
                raise ValueError(f"layer {name!r:.200}: {problem}")

    def __repr__(self) -> str:
        nodes = f", ranks_per_node={self.ranks_per_node}" if self.ranks_per_node else ""
        return (
            f"Placement({len(self.layers)} layers x {self.num_experts} experts, "
            f"ranks={self.ranks}, spare={self.spare}, num_groups={self.num_groups}{nodes})"
        )

    def moves_from(self, start: "Placement | ArrayLike") -> np.ndarray:
        """`[layers]`: how many experts, or copies, arrive on a rank that lacked them in `start`."""
        before = rows_of(start, self.layers, self.shape)
        return np.array([self.shape.moves(*rows) for rows in zip(before, self.slots, strict=True)])

    def save(self, path: str | Path) -> None:
        """Write the JSON file that `load` and `paddle-qb renumber` read."""
        with write_whole(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        """The text of that file, with one layer a line."""
        rows = ",\n".join(f"    {json.dumps(row)}" for row in self.slots.tolist())
        model = f'  "model": {json.dumps(self.model.to_dict())},\n' if self.model else ""
        nodes = f'  "ranks_per_node": {self.ranks_per_node},\n' if self.ranks_per_node else ""
        return (
            f'{{\n  "format": {FORMAT},\n  "ranks": {self.ranks},\n{nodes}'
            f'  "num_groups": {self.num_groups},\n  "layers": {json.dumps(self.layers)},\n'
            f'{model}  "slots": [\n{rows}\n  ]\n}}\n'
        )

    @classmethod
    def load(cls, path: str | Path) -> "Placement":
        """Read what `save` or `paddle-qb place -o` wrote."""
        try:
            stored = read_json(path, most_values=MOST_VALUES)
        except NotJson as error:
            raise ValueError(f"{path} is not a placement, which is JSON: {error}") from None
        try:
            return cls(**_fields(stored))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def _missing_expert(self, row: np.ndarray) -> str | None:
        copies = np.bincount(row, minlength=self.num_experts)
        return None if copies.all() else f"expert {copies.argmin()} has no slot"

    def _problem_of(self, row: np.ndarray) -> str | None:
        if missing := self._missing_expert(row):
            return missing
        by_rank = row.reshape(self.ranks, -1)
        has_two_copies = (np.diff(np.sort(by_rank)) == 0).any(axis=1)
        if has_two_copies.any():
            return f"rank {has_two_copies.argmax()} holds two copies of one expert"
        if self.num_groups > 1 and self.ranks_per_node is None:
            if self.num_experts % self.ranks:
                return f"its groups cannot be whole on {self.ranks} ranks without ranks_per_node"
            first_slots = by_rank[:, : self.num_experts // self.ranks]
            groups = first_slots.reshape(self.num_groups, -1) * self.num_groups // self.num_experts
            if (groups != groups[:, :1]).any():
                return f"its {self.num_groups} expert groups are not whole"
        return None


def are_positions(layers: Sequence[str]) -> bool:
    """The default names count the routed layers, and so are not their numbers in the model."""
    return list(layers) == _names(None, len(layers))


def rows_of(start: Placement | ArrayLike, layers: Sequence[str] | None, shape: Shape) -> np.ndarray:
    """The slots of `start` for the layers of these names, or for all, if it has that shape."""
    rows = start if isinstance(start, Placement) else Placement(start, shape.ranks)
    if (rows.num_experts, rows.ranks, rows.spare) != (shape.experts, shape.ranks, shape.spare):
        raise ValueError(
            f"the start has {rows.num_experts} experts on {rows.ranks} ranks with {rows.spare} "
            f"spare slots, and not {shape.experts} on {shape.ranks} with {shape.spare}"
        )
    if layers is None or are_positions(rows.layers):
        return rows.slots
    if missing := [name for name in layers if name not in rows.layers]:
        raise ValueError(f"the start has no layer {missing[0]!r}, but {rows.layers!r:.200}")
    return rows.slots[[rows.layers.index(name) for name in layers]]


def _table(slots: ArrayLike) -> np.ndarray:
    # One long string among the numbers would make NumPy allocate that much for every slot.
    table = slots if isinstance(slots, np.ndarray) else _numbers(slots)
    if table.ndim != 2 or not table.size or table.dtype.kind not in "iu" or table.min() < 0:
        raise ValueError(_NOT_NUMBERS)
    table = table.astype(np.int64)
    table.flags.writeable = False
    return table


def _numbers(slots: Any) -> np.ndarray:
    rows: Any = slots if isinstance(slots, list | tuple) else [None]
    if not all(isinstance(row, list | tuple | range | np.ndarray) for row in rows):
        raise ValueError(_NOT_NUMBERS)
    if len(set(map(len, rows))) > 1:
        raise ValueError("every layer must have the same number of slots")
    kinds = {kind for row in rows for kind in map(type, row)}
    if not all(kind is int or issubclass(kind, np.integer) for kind in kinds):
        raise ValueError(_NOT_NUMBERS)
    return np.array(rows)


def _names(layers: Sequence[str] | None, count: int) -> list[str]:
    if layers is None:
        return [f"layers.{index}" for index in range(count)]
    if not isinstance(layers, list | tuple) or not all(isinstance(name, str) for name in layers):
        raise ValueError("layers must be a list of names")
    if not len(layers) == len(set(layers)) == count:
        raise ValueError(f"{count} rows of slots need as many different names in layers")
    return list(layers)


def _fields(stored: Any) -> dict[str, Any]:
    names = ("slots", "ranks", "num_groups", "layers")
    stored = stored if isinstance(stored, dict) else {}
    version = stored.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"it has format {version}, and this paddle-qb reads up to {FORMAT}: upgrade it"
        )
    if missing := [name for name in ("format", *names) if name not in stored]:
        raise ValueError(
            f"it lacks {', '.join(missing)}; `paddle-qb place` writes a placement when it is "
            "given no --format"
        )
    if version != FORMAT:
        raise ValueError(f"format must be {FORMAT}, not {version!r:.80}")
    model = ModelRecord.from_dict(stored["model"]) if "model" in stored else None
    optional = {"model": model, "ranks_per_node": stored.get("ranks_per_node")}
    return {name: stored[name] for name in names} | optional
