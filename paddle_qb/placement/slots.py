"""`Placement`: which expert-parallel (EP) rank holds which expert, and its file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paddle_qb._arguments import is_integer
from paddle_qb._reading import read_bytes
from paddle_qb._writing import write_whole
from paddle_qb.telemetry.model_record import ModelRecord

FORMAT = 1

_LARGEST_FILE = 64 << 20  # bytes; 92 x 896 experts take half a megabyte


class Placement:
    """The expert in each slot of each layer.

    Args:
        slots: int `[layers, slots]`, rank by rank. An expert in several slots has copies, which
            share its tokens evenly. Without copies, a row is a permutation: the expert that
            `renumber` gives the number `i` is the one that had the number `slots[layer, i]`.
        ranks: the EP degree.
        num_groups: the groups of group-limited routing, which stay whole.
        layers: the layers' names, as in the run log. By default `layers.0`, `layers.1` and so on.
        model: what the run recorded of its model, such as the numbering that it was fitted on.
    """

    def __init__(
        self,
        slots: ArrayLike,
        ranks: int,
        num_groups: int = 1,
        layers: Sequence[str] | None = None,
        *,
        model: ModelRecord | None = None,
    ) -> None:
        self.model = model
        self.slots = _table(slots)
        self.ranks = _whole_number("ranks", ranks, least=1)
        self.num_groups = _whole_number("num_groups", num_groups, least=1)
        self.layers = _names(layers, len(self.slots))
        self.num_experts = int(self.slots.max()) + 1
        self.spare, rest = divmod(self.slots.shape[1] - self.num_experts, self.ranks)
        if rest or self.spare < 0:
            raise ValueError(
                f"experts 0 to {self.num_experts - 1} in {self.slots.shape[1]} slots do not "
                f"divide evenly among {self.ranks} ranks"
            )
        check_shape(self.num_experts, self.ranks, self.spare, self.num_groups)
        for name, row in zip(self.layers, self.slots, strict=True):
            if problem := self._problem_of(row):
                raise ValueError(f"layer {name!r}: {problem}")

    def __repr__(self) -> str:
        return (
            f"Placement({len(self.layers)} layers x {self.num_experts} experts, "
            f"ranks={self.ranks}, spare={self.spare}, num_groups={self.num_groups})"
        )

    def save(self, path: str | Path) -> None:
        """Write the JSON file that `load` and `paddle-qb renumber` read."""
        with write_whole(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        """The text of that file, with one layer a line."""
        rows = ",\n".join(f"    {json.dumps(row)}" for row in self.slots.tolist())
        model = f'  "model": {json.dumps(self.model.to_dict())},\n' if self.model else ""
        return (
            f'{{\n  "format": {FORMAT},\n  "ranks": {self.ranks},\n'
            f'  "num_groups": {self.num_groups},\n  "layers": {json.dumps(self.layers)},\n'
            f'{model}  "slots": [\n{rows}\n  ]\n}}\n'
        )

    @classmethod
    def load(cls, path: str | Path) -> "Placement":
        """Read what `save` or `paddle-qb place -o` wrote."""
        data = read_bytes(path, limit=_LARGEST_FILE)
        try:
            return cls(**_fields(json.loads(data, parse_float=_whole_if_it_is)))
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"{path} is not a placement, which is JSON: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def _problem_of(self, row: np.ndarray) -> str | None:
        copies = np.bincount(row, minlength=self.num_experts)
        if not copies.all():
            return f"expert {copies.argmin()} has no slot"
        by_rank = row.reshape(self.ranks, -1)
        has_two_copies = (np.diff(np.sort(by_rank)) == 0).any(axis=1)
        if has_two_copies.any():
            return f"rank {has_two_copies.argmax()} holds two copies of one expert"
        if self.num_groups > 1:
            first_slots = by_rank[:, : self.num_experts // self.ranks]
            groups = first_slots.reshape(self.num_groups, -1) * self.num_groups // self.num_experts
            if (groups != groups[:, :1]).any():
                return f"its {self.num_groups} expert groups are not whole"
        return None


def check_shape(experts: int, ranks: int, spare: int, num_groups: int) -> None:
    """Raise unless a placement of this shape exists."""
    _whole_number("ranks", ranks, least=1)
    _whole_number("spare", spare, least=0)
    _whole_number("num_groups", num_groups, least=1)
    for count, parts in ((ranks, "ranks"), (num_groups, "groups")):
        if experts % count:
            raise ValueError(f"{experts} experts do not divide evenly among {count} {parts}")
    if experts // ranks + spare > experts:
        raise ValueError(
            f"with {spare} spare slots, a rank would hold two copies of one of {experts} experts"
        )


def _whole_number(name: str, value: Any, *, least: int) -> int:
    if not is_integer(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _table(slots: ArrayLike) -> np.ndarray:
    try:
        table = np.array(slots)
    except ValueError:
        raise ValueError("every layer must have the same number of slots") from None
    if table.ndim != 2 or not table.size or table.dtype.kind not in "iu" or table.min() < 0:
        raise ValueError("slots must be [layers, slots] of experts' numbers, which count from 0")
    table = table.astype(np.int64)
    table.flags.writeable = False
    return table


def _names(layers: Sequence[str] | None, count: int) -> list[str]:
    if layers is None:
        return [f"layers.{index}" for index in range(count)]
    if not isinstance(layers, list | tuple) or not all(isinstance(name, str) for name in layers):
        raise ValueError("layers must be a list of names")
    if not len(layers) == len(set(layers)) == count:
        raise ValueError(f"{count} rows of slots need as many different names in layers")
    return list(layers)


def _whole_if_it_is(text: str) -> float:
    """Some tools save 1 as 1.0."""
    return int(number) if (number := float(text)).is_integer() else number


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
        raise ValueError(f"format must be {FORMAT}, not {version!r}")
    model = ModelRecord.from_dict(stored["model"]) if "model" in stored else None
    return {name: stored[name] for name in names} | {"model": model}
