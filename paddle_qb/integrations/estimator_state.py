"""Saves `margin`'s state in an optional file, since a framework's state dict takes no new keys.

Only rank 0 touches the file. Ranks that disagreed on whether it exists would get different biases.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb._reading import read_bytes
from paddle_qb.balance.agreement import raising_on_every_stage
from paddle_qb.balance.estimator import Estimator
from paddle_qb.log import get_logger
from paddle_qb.parallel.groups import stage
from paddle_qb.parallel.objects import from_each_stage, from_rank_0

FILE_NAME = "paddle_qb_state.json"
FORMAT = 1
MAX_BYTES = 64 << 20
_FIELDS = {"gain": np.float32, "last_error": np.float32, "drift": np.float32, "steps": np.int64}

_Layers = dict[str, dict[str, np.ndarray]]


def files(estimators: Mapping[str, Estimator]) -> dict[str, str]:
    """What this rank adds to a checkpoint. Every rank must call this."""
    layers = {
        name: {field: estimator.state[field].tolist() for field in _FIELDS}
        for name, estimator in estimators.items()
    }
    stages = from_each_stage(layers)
    if dist.get_rank() != 0 or not any(stages):
        return {}
    return {FILE_NAME: json.dumps({"format": FORMAT, "stages": stages}) + "\n"}


def is_saved_in(folder: Path) -> bool:
    """Every rank must call this."""
    return from_rank_0(dist.get_rank() == 0 and (folder / FILE_NAME).exists())


def load(estimators: Mapping[str, Estimator], folder: Path) -> None:
    """Every rank must call this. A layer that the file lacks starts afresh from its bias."""
    file = folder / FILE_NAME
    stages = from_rank_0(_read_or_explain(file) if dist.get_rank() == 0 else [])
    if isinstance(stages, str):
        raise ValueError(stages)
    found = {name: saved for name in estimators if (saved := _saved_layer(name, stages))}
    with raising_on_every_stage():
        for name, saved in found.items():
            sizes = saved["last_error"].size, estimators[name].state["last_error"].shape[0]
            if sizes[0] != sizes[1]:
                why = f"it has {sizes[0]} experts for {name}, and the model has {sizes[1]}"
                raise ValueError(_cannot_use(file, why))
    for name, saved in found.items():
        for field, values in saved.items():
            paddle.assign(paddle.to_tensor(values), estimators[name].state[field])
    if stages and (new := [name for name in estimators if name not in found]):
        get_logger().info("%s is not in %s, so it goes on from its bias alone.", new[0], file)


def _saved_layer(name: str, stages: list[_Layers]) -> dict[str, np.ndarray] | None:
    """A resume may split the pipeline differently, and stages may use the same layer names."""
    holders = {number: layers[name] for number, layers in enumerate(stages) if name in layers}
    return next(iter(holders.values())) if len(holders) == 1 else holders.get(stage())


def _cannot_use(file: Path, why: object) -> str:
    return f"cannot use {file}: {why}. Without the file, training resumes from the bias alone"


def _read_or_explain(file: Path) -> list[_Layers] | str:
    try:
        return _parse(json.loads(read_bytes(file, limit=MAX_BYTES))) if file.exists() else []
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        return _cannot_use(file, error)


def _parse(saved: Any) -> list[_Layers]:
    match saved:
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(f"its format {version} needs a newer paddle_qb")
        case {"format": 1, "stages": list(stages)} if all(isinstance(s, dict) for s in stages):
            return [{name: _parse_layer(name, each[name]) for name in each} for each in stages]
    raise ValueError("it is not an estimator's state")


def _parse_layer(name: str, saved: Any) -> dict[str, np.ndarray]:
    match saved:
        case {"gain": [gain], "steps": [int()], "last_error": list(errors), "drift": list(drift)}:
            are_numbers = all(isinstance(each, float | int) for each in (gain, *errors, *drift))
            if are_numbers and len(errors) == len(drift):
                layer = {field: np.array(saved[field], dtype) for field, dtype in _FIELDS.items()}
                if all(np.isfinite(values).all() for values in layer.values()):
                    return layer
    raise ValueError(f"the entry for {name!r:.200} is malformed")
