"""The file that holds a checkpoint's placement. The saved weights are in their original slots."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from paddle_qb._reading import read_json_object

FILE_NAME = "paddle_qb_slots.json"
FORMAT = 1

_MAX_BYTES = 16 << 20


class SavedTables(NamedTuple):
    ranks: int
    numbering: str | None  # of the model's experts
    slots: dict[str, list[int]]  # for each layer, the expert in each slot, rank by rank
    copies: dict[str, list[list[int]]]  # for each layer, [ranks, spare], with -1 for no expert

    def text(self) -> str:
        return json.dumps({"format": FORMAT} | self._asdict()) + "\n"

    @classmethod
    def read(cls, folder: Path) -> SavedTables | None:
        if not (file := folder / FILE_NAME).exists():
            return None
        try:
            stored = read_json_object(file, limit=_MAX_BYTES)
            if stored.get("format") != FORMAT:
                raise ValueError(
                    f"{file} is not of format {FORMAT}, and may need a newer paddle_qb"
                )
            saved = cls(*map(stored.get, cls._fields))  # type: ignore[arg-type]
            if not saved._is_valid():
                raise ValueError(f"{file} does not give each expert to one rank")
        except ValueError as error:
            raise ValueError(
                f"{error}. Without that file, the job places its experts anew"
            ) from None
        return saved

    def _is_valid(self) -> bool:
        return (
            type(self.ranks) is int
            and self.ranks > 0
            and isinstance(self.slots, dict)
            and isinstance(self.copies, dict)
            and self.slots.keys() == self.copies.keys()
            and all(_is_table(self.slots[x], self.copies[x], self.ranks) for x in self.slots)
        )


def _is_table(slots: Any, copies: Any, ranks: int) -> bool:
    if not (_are_integers(slots) and isinstance(copies, list) and len(copies) == ranks):
        return False
    size, rest = divmod(len(slots), ranks)
    if rest or sorted(slots) != list(range(len(slots))) or not all(map(_are_integers, copies)):
        return False
    for rank, row in enumerate(copies):
        held = [*slots[rank * size : (rank + 1) * size], *(each for each in row if each != -1)]
        is_known = all(0 <= each < len(slots) for each in held)
        if len(row) != len(copies[0]) or len(set(held)) < len(held) or not is_known:
            return False
    return True


def _are_integers(values: Any) -> bool:
    return isinstance(values, list) and all(type(each) is int for each in values)
