"""Which of a checkpoint's files hold what, in each of the Trainer's formats and on model hubs.

| Format | Weights | Optimizer state and master weights |
|---|---|---|
| hub, `unified_checkpoint` | `*.safetensors` | `optimizer*` and `master_weights*.safetensors` |
| `flex_checkpoint` | `model_state/` | `optimizer_state/`, `master_weight/`, `ema_state/` |
| `sharding_io`, `paddle.save` | `*.safetensors` or `*.pdparams` | `*.pdopt` |
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import CONFIG_NAME
from paddle_qb.checkpoints.paddle_files import flex_tensors, saved_in
from paddle_qb.checkpoints.tensor_files import json_object, safetensors_in, shards_of
from paddle_qb.checkpoints.tensors import StoredTensor

FLEX_FOLDERS = ("model_state", "optimizer_state", "master_weight", "ema_state")

_NOT_WEIGHTS = ("optimizer", "master_weight", "ema_state", "scheduler", "scaler")
_PICKLES = (".pdparams", ".pdopt", ".distcp")
_STATE = r"(?:moment\w*|beta\d_pow_acc|velocity)_\d+"
_STATE_AFTER_KEY = re.compile(rf"(.*?)(?:/(.*)|\.(w_0|{_STATE}))", re.DOTALL)
_STATE_AFTER_TENSOR_NAME = re.compile(rf".*_{_STATE}|(?:.*\.)?master_weights\..*", re.DOTALL)
_RANK = re.compile(r"(?<=[._])(tp|pp|shard|moe|moe_sharding)(\d+)")


def folder_of(checkpoint: Path) -> Path:
    return checkpoint if checkpoint.is_dir() else checkpoint.parent


def config_of(checkpoint: Path, given: Path | None = None) -> ModelConfig:
    beside = folder_of(checkpoint) / CONFIG_NAME
    return ModelConfig(given or (beside if beside.exists() else None))


def weights_of(checkpoint: Path) -> list[StoredTensor]:
    """The model's own tensors, from a file, an index, or a folder in any of the formats."""
    if not checkpoint.is_dir():
        files = shards_of(checkpoint) if checkpoint.suffix == ".json" else [checkpoint]
    else:
        indexes = _named(checkpoint, "*.safetensors.index.json")
        files = (
            [shard for index in indexes for shard in shards_of(index)]
            or _named(checkpoint, "*.safetensors")
            or _named(checkpoint, "model_state/[0-9]*.metadata")
            or _named(checkpoint, "[0-9]*.metadata")
            or _named(checkpoint, "*.pdparams")
        )
    if not files:
        steps = sorted(each.name for each in checkpoint.glob("checkpoint-*"))
        hint = f"; name one of its checkpoints, such as {steps[-1]}" if steps else ""
        raise ValueError(f"{checkpoint} holds no .safetensors, .pdparams or flex weights{hint}")
    return [tensor for file in files for tensor in _tensors_in(file)]


def is_adapter(tensors: list[StoredTensor]) -> bool:
    return any("lora_A" in tensor.name for tensor in tensors)


def holds_tensors(file: Path) -> bool:
    """Whether `all_tensors` reads this file."""
    is_twin = file.name.startswith(".")  # macOS adds hidden "._" files on other file systems
    return not is_twin and (file.suffix in (".safetensors", *_PICKLES) or _is_flex_metadata(file))


def all_tensors(files: Iterable[Path]) -> list[StoredTensor]:
    """Weights and optimizer state alike, each under its parameter's name."""
    files = sorted(filter(holds_tensors, files))
    flex_folders = {file.parent for file in files if _is_flex_metadata(file)}
    files = [
        file
        for file in files
        if not (file.parent in flex_folders and re.fullmatch(r"\d+_\d+", file.stem))  # rank file
    ]
    saved = {file: saved_in(file) for file in files if file.suffix in _PICKLES}
    tables = {
        file.name: {name: key for name, key in each.parameters.items() if not _is_state(file, key)}
        for file, each in saved.items()
    }
    tensors = []
    for file in files:
        if file not in saved:
            tensors += [_with_state(tensor, file) for tensor in _tensors_in(file)]
            continue
        states = [tensor for tensor in saved[file].tensors if _is_state(file, tensor.name)]
        keys = _keys_for(file, tables) if states else {}
        tensors += [tensor for tensor in saved[file].tensors if not _is_state(file, tensor.name)]
        tensors += [_under_its_key(tensor, keys) for tensor in states]
    _require_parameters(tensors)
    return tensors


def _named(folder: Path, pattern: str) -> list[Path]:
    skipped = (".", *_NOT_WEIGHTS)
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith(skipped))


def _is_flex_metadata(file: Path) -> bool:
    return file.suffix == ".metadata" and file.stem.isdecimal()


def _tensors_in(file: Path) -> list[StoredTensor]:
    if _is_flex_metadata(file):
        return flex_tensors(file)
    return saved_in(file).tensors if file.suffix in _PICKLES else safetensors_in(file)


def _with_state(tensor: StoredTensor, file: Path) -> StoredTensor:
    """Set `state`.

    Unified and flex checkpoints give it after the parameter's key or in the path.
    """
    place = file.parent.name if _is_flex_metadata(file) else file.name
    role = next((name for name in _NOT_WEIGHTS if place.startswith(name)), "")
    found = _STATE_AFTER_KEY.fullmatch(tensor.name) if role else None
    if found:
        return replace(tensor, name=found[1], state=found[2] or found[3], has_hub_layout=False)
    return replace(tensor, state=role, has_hub_layout=False) if role else tensor


def _is_state(file: Path, key: str) -> bool:
    return file.suffix == ".pdopt" or bool(_STATE_AFTER_TENSOR_NAME.fullmatch(key))


def _keys_for(optimizer: Path, tables: dict[str, dict[str, str]]) -> dict[str, str | None]:
    """Map tensor names such as `linear_3.w_0` to keys, for the rank that saved this optimizer.

    Each rank numbers its tensors separately. A name that could mean several keys maps to None.
    """
    meta = optimizer.with_name("model_meta.json")
    if not any(tables.values()) and meta.exists():
        tables = _tables_in(meta)
    own_ranks = dict(_RANK.findall(optimizer.name))
    keys: dict[str, str | None] = {}
    for label, table in tables.items():
        if all(own_ranks.get(axis, rank) == rank for axis, rank in _RANK.findall(f".{label}")):
            keys |= {
                name: key if keys.get(name, key) == key else None for name, key in table.items()
            }
    return keys


def _tables_in(meta: Path) -> dict[str, dict[str, str]]:
    try:
        return {
            ranks: {name: key for key, name in each["structure_name_mapping"].items()}
            for ranks, each in (json_object(meta).get("sharding_metas") or {}).items()
        }
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{meta} has no structure_name_mapping for each rank") from None


def _under_its_key(tensor: StoredTensor, keys: dict[str, str | None]) -> StoredTensor:
    """Rename a state tensor to its parameter's key.

    A plain optimizer uses tensor names, as in `linear_3.w_0_moment1_0` or `master_weights.NAME`.
    """
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", tensor.name))]
    ends = [len(tensor.name), *(gap.start() for gap in re.finditer("_", tensor.name))]
    for start in starts:
        for end in sorted(ends, reverse=True):
            if key := keys.get(tensor.name[start:end]):
                state = (tensor.name[:start] + tensor.name[end:]).strip("._")
                return replace(tensor, name=key, state=state)
    return replace(tensor, state="optimizer")


def _require_parameters(tensors: list[StoredTensor]) -> None:
    """Refuse state with no known parameter: it could be an expert's, and would not move with it."""
    parameters = {
        tensor.name
        for tensor in tensors
        if tensor.state.startswith(("master_weight", "w_0"))
        or not (tensor.state or _STATE_AFTER_TENSOR_NAME.fullmatch(tensor.name))
    }
    for tensor in tensors:
        if tensor.name not in parameters and tensor.size > 1:
            raise ValueError(
                f"the checkpoint does not say which parameter {tensor} belongs to. Resume the job "
                "and save it as flex_checkpoint or unified_checkpoint, or go on without the "
                "optimizer's state by naming its files to --leave-out"
            )
