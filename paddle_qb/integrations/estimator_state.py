"""What `margin` remembers, in an optional file, since a host's state dict can take no new key.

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
from paddle_qb._writing import write_whole
from paddle_qb.balance.estimator import Estimator
from paddle_qb.log import warn_once
from paddle_qb.parallel.groups import stage
from paddle_qb.parallel.objects import from_each_stage, from_rank_0

FILE_NAME = "paddle_qb_state.json"
FORMAT = 1
MAX_BYTES = 64 << 20
_FIELDS = {"gain": np.float32, "last_error": np.float32, "drift": np.float32, "steps": np.int64}

_Layers = dict[str, dict[str, np.ndarray]]


def save(estimators: Mapping[str, Estimator], folder: Path) -> None:
    """Every rank must call this."""
    layers = {
        name: {field: estimator.state[field].tolist() for field in _FIELDS}
        for name, estimator in estimators.items()
    }
    stages = from_each_stage(layers)
    if dist.get_rank() != 0 or not any(stages):
        return
    if not folder.is_dir():
        # A Trainer would take a folder that we made for a finished checkpoint.
        warn_once("no checkpoint", f"{folder} does not exist, so {FILE_NAME} was not saved in it.")
        return
    with write_whole(folder / FILE_NAME) as draft:
        draft.write_text(json.dumps({"format": FORMAT, "stages": stages}) + "\n")


def load(estimators: Mapping[str, Estimator], folder: Path) -> None:
    """Every rank must call this. A layer without saved state starts afresh from its bias."""
    stages = from_rank_0(_read_or_explain(folder / FILE_NAME) if dist.get_rank() == 0 else [])
    if isinstance(stages, str):
        raise ValueError(stages)
    layers = stages[stage()] if stage() < len(stages) else {}
    for name, estimator in estimators.items():
        saved = layers.get(name)
        if saved and saved["last_error"].size == estimator.state["last_error"].shape[0]:
            for field, values in saved.items():
                paddle.assign(paddle.to_tensor(values), estimator.state[field])
        elif stages:
            warn_once(
                "state misfit",
                f"{folder / FILE_NAME} holds nothing that fits {name}, as after a change of "
                "pipeline stages. Its bias is kept, and its gain starts afresh.",
            )


def _read_or_explain(file: Path) -> list[_Layers] | str:
    try:
        return _parse(json.loads(read_bytes(file, limit=MAX_BYTES))) if file.exists() else []
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        return f"cannot use {file}: {error}. Without the file, training resumes from the bias alone"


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
