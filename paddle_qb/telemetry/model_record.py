"""What a run knows of its model. A placement carries it on to `renumber` and to a server's map."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from paddle_qb.telemetry.run_log import read_records

KIND = "model"
ORIGINAL = "original"


@dataclass(frozen=True)
class RouterRecord:
    """
    Attributes:
        stored_as: the router's name in a checkpoint, as `model.layers.3.mlp.gate`. The number is
            that of the hub and of servers, which count no empty layers.
        num_groups: the groups of group-limited routing; 1 if a token may choose any experts.
        tie: routers with the same tie share weights, so their experts must get one order.
        block, parts, gate_axis: only for a model that is not in the table of layouts: the layer
            that holds the router and its experts, the role of each thing in that layer, and the
            axis of experts in the gate's weight.
    """

    stored_as: str
    num_groups: int = 1
    tie: str | None = None
    block: str = ""
    parts: dict[str, str] = field(default_factory=dict)
    gate_axis: int | None = None


@dataclass(frozen=True)
class ModelRecord:
    """
    Attributes:
        routers: by their names in the run log.
        model_type: as in `config.json`; empty for a model that has none.
        source: the folder or hub name that the weights were loaded from, if that is known.
        numbering: `ORIGINAL`, the `digest` of a renumbered model's `Numbering`, or None if unknown.
        hash_layers: the checkpoint names of gates that route by a table, and so have no bias.
        empty_layers: how many layers PaddleFleet's own checkpoints count before the first.
    """

    routers: dict[str, RouterRecord]
    model_type: str = ""
    source: str = ""
    numbering: str | None = None
    hash_layers: list[str] = field(default_factory=list)
    empty_layers: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Any) -> ModelRecord:
        match stored:
            case {
                "routers": dict(routers),
                "model_type": str(model_type),
                "source": str(source),
                "numbering": str() | None as numbering,
                "hash_layers": list(hash_layers),
                "empty_layers": int() | float() as empty,
            } if _is_whole(empty):
                routers = {name: _router(each) for name, each in routers.items()}
                hashed = list(map(str, hash_layers))
                return cls(routers, model_type, source, numbering, hashed, int(empty))
        raise ValueError("its record of the model is damaged")


def read_stages(folder: str | os.PathLike[str]) -> dict[int, ModelRecord]:
    """Each pipeline stage's latest record. It is empty for a log of release 0.2 or before."""
    records = sorted(read_records(folder, [KIND]), key=lambda record: record["attempt"])
    try:
        return {
            record.get("stage", 0): ModelRecord.from_dict(record)
            for record in records
            if record.get("stages") == records[-1].get("stages")
        }
    except ValueError as error:
        raise ValueError(f"cannot use the run log in {folder}: {error}") from None


def whole_model(stages: Iterable[ModelRecord]) -> ModelRecord | None:
    """One record for all stages, with the routers by their checkpoint names. None if none."""
    if not (stages := list(stages)):
        return None
    numberings = {stage.numbering for stage in stages}
    return replace(
        stages[0],
        routers={each.stored_as: each for stage in stages for each in stage.routers.values()},
        numbering=numberings.pop() if len(numberings) == 1 else None,
        hash_layers=[name for stage in stages for name in stage.hash_layers],
    )


def _router(stored: Any) -> RouterRecord:
    match stored:
        case {
            "stored_as": str(name),
            "num_groups": int() | float() as groups,
            "tie": str() | None as tie,
            "block": str(block),
            "parts": dict(parts),
            "gate_axis": 0 | 1 | None as axis,
        } if _is_whole(groups) and groups >= 1:
            roles = {part: str(role) for part, role in parts.items()}
            gate_axis = None if axis is None else int(axis)
            return RouterRecord(name, int(groups), tie, block, roles, gate_axis)
    raise ValueError("its record of a router is damaged")


def _is_whole(number: float) -> bool:
    """Some tools save 1 as 1.0."""
    return number >= 0 and number % 1 == 0
