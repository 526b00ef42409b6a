"""Whether a checkpoint's routing biases are fit to serve."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_qb.checkpoints.blocks import Block, find_blocks
from paddle_qb.checkpoints.folders import config_of, weights_of
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.checkpoints.roles import Role
from paddle_qb.checkpoints.structure import Structure
from paddle_qb.checkpoints.tensor_files import DTYPES
from paddle_qb.checkpoints.tensors import StoredTensor
from paddle_qb.log import printable
from paddle_qb.telemetry.model_record import ModelRecord

MAX_VALUES = 1 << 20

_FLOATS = ("F64", "F32", "F16", "BF16")
_BESIDE_OUR_BIAS = ("gain", "last_error", "drift", "steps")  # the other buffers of a `Balancer`
_KINDS = ("text", "vision")
_ROUNDED_ON_EXPORT = ("glm4v_moe", "kimi_k2")
_SIGNED_SCORES = ("tanh", "gelu", "leaky_relu")
_TOO_MANY_FOR_CHANCE = 8  # this many distinct values do not all fit bfloat16 by chance


def inspect_checkpoint(
    path: str | os.PathLike[str], config_file: Path | None = None, model: ModelRecord | None = None
) -> tuple[list[str], bool | None]:
    """Return lines to print, and whether all biases are valid. None means unknown.

    It reads only headers and biases.
    """
    config, tensors = config_of(Path(path), config_file), weights_of(Path(path))
    structure = Structure(config, model or Numbering.load(path).model)
    if ours := _of_balancers(tensors):
        return _summary(ours, config, doubt=None)
    blocks, strays = find_blocks(tensors, structure)
    doubt = _doubt(path, structure, blocks, strays)
    # In an unknown model, a gate without a bias may be correct.
    is_needed = not structure.why_unknown and (
        structure.has_bias or any(block.members[Role.BIAS] for block in blocks)
    )
    found = [each for block in blocks for each in _biases_of(block, is_needed)]
    if found:
        return _summary(found, config, doubt)
    if doubt:
        return [printable(f"cannot tell: {doubt}")], None
    if not blocks:
        return ["no routing bias and no MoE gate found"], False
    return [f"{len(blocks)} MoE gates without a routing bias; the model needs none"], True


class _Bias(NamedTuple):
    name: str
    tensor: StoredTensor | None  # None if it is missing
    # The gate's number of outputs is one of these. Empty if there is no gate.
    sizes: Collection[int]


def _of_balancers(tensors: list[StoredTensor]) -> list[_Bias]:
    """Find the biases of `Balancer`s. We recognise one by its buffers, in any model."""
    by_name = {tensor.name: tensor for tensor in tensors}
    prefixes = (name.removesuffix("drift") for name in by_name if f".{name}".endswith(".drift"))
    return [
        _Bias(f"{prefix}bias", by_name.get(f"{prefix}bias"), by_name[f"{prefix}drift"].shape)
        for prefix in prefixes
        if all(prefix + name in by_name for name in _BESIDE_OUR_BIAS)
    ]


def _biases_of(block: Block, is_needed: bool) -> list[_Bias]:
    sizes = [block.outputs] if block.outputs else [n for gate in block.gates for n in gate.shape]
    biases = [_Bias(bias.name, bias, sizes) for bias in block.members[Role.BIAS]]
    is_hashed = block.members[Role.HASH_TABLE]  # A hash layer routes without a bias.
    return biases or ([_Bias(block.name, None, sizes)] if is_needed and not is_hashed else [])


def _doubt(
    path: object, structure: Structure, blocks: list[Block], strays: list[StoredTensor]
) -> str | None:
    """Why a routing bias may be missing or unchecked. None if there is no such doubt."""
    if why := structure.why_unknown:
        way_out = "" if structure.config else " Give the model's config as --config FILE."
        return f"{path} {why}.{way_out} For a model of your own, name a run of it as --run RUN"
    unknown = [tensor for block in blocks for tensor in block.members[Role.UNKNOWN]] + strays
    if unknown:
        return f"{unknown[0]} is not part of this model's layout, and may be a routing bias"
    if not structure.config and structure.row and not any(x.members[Role.BIAS] for x in blocks):
        return f"{path} has no config.json to say whether it needs a bias: give --config FILE"
    return None


def _summary(
    biases: list[_Bias], config: ModelConfig, doubt: str | None
) -> tuple[list[str], bool | None]:
    verdicts = [(bias.name, "; ".join(_faults(bias.tensor, bias.sizes))) for bias in biases]
    faults = [f"{name}: {text}" for name, text in verdicts if text]
    present = [bias.tensor for bias in biases if bias.tensor]
    lines = faults + [f"warning: {text}" for text in _warnings(present, config)]
    share = f"{len(biases) - len(faults)} of {len(biases)} routing biases"
    if doubt:
        lines += [f"{share} that were found have no fault", f"cannot tell: {doubt}"]
    else:
        lines.append(f"{share} are fit to serve")
    return list(map(printable, lines)), False if faults else None if doubt else True


def _faults(bias: StoredTensor | None, sizes: Collection[int]) -> Iterator[str]:
    if bias is None:
        yield "the gate's bias is missing"
        return
    if bias.stored_as not in _FLOATS:
        yield f"stored as {bias.stored_as}, not as float32"
        return
    rows = _rows(bias)
    if sizes and rows.shape[1] not in sizes:
        yield f"its {rows.shape[1]} values are not one for each expert"
    if not np.isfinite(rows).all():
        yield f"{(~np.isfinite(rows)).sum()} of {rows.size} values are not finite"
    if not rows.any():
        yield "all zero, so it was never updated or was lost in a conversion"
    elif len(rows) == len(_KINDS):
        for row in np.flatnonzero(~rows.any(axis=1)):
            yield f"row {row} ({_KINDS[row]}) is all zero, so it was never updated or was lost"
    if bias.dtype.itemsize == 2:
        yield f"stored in 16 bits ({bias.stored_as}), which reroutes tokens; keep float32"


def _rows(bias: StoredTensor) -> np.ndarray:
    """`[kinds, experts]`"""
    if not 0 < bias.size <= MAX_VALUES:
        raise ValueError(f"{bias} is not a bias: it is empty, or has over {MAX_VALUES:,} values")
    return bias.read().astype(np.float64).reshape(-1, bias.shape[-1])


def _warnings(biases: list[StoredTensor], config: ModelConfig) -> Iterator[str]:
    """Problems that may be harmless, and so do not change the exit code."""
    values = {bias.name: _rows(bias) for bias in biases if bias.stored_as in _FLOATS}
    wide = [bias.name for bias in biases if bias.stored_as in ("F32", "F64")]
    if rounded := [name for name in wide if _was_rounded(values[name])]:
        yield f"{_some(rounded)}: every value fits bfloat16, so an export may have rounded it"
    elif wide and config.model_type.startswith(_ROUNDED_ON_EXPORT):
        yield (
            f"PaddleFormers 1.2 exports the bias of {config.model_type} as bfloat16, which "
            "reroutes tokens: check the export too"
        )
    if config.num_groups == 1 or not config.top_groups:
        return
    effect = "an expert of an excluded group can be chosen where those are masked with 0"
    if config.score in _SIGNED_SCORES:
        yield f"{config.score} scores can be negative, so {effect}"
    elif low := [name for name, rows in values.items() if _can_lose_to_zero(rows[0], config)]:
        yield (
            f"{_some(low)}: score + bias can be negative, so {effect}, but not where they are "
            "masked with -inf: the trainer and the server may route differently"
        )


def _was_rounded(values: np.ndarray) -> bool:
    fits = (values.astype(DTYPES["BF16"]).astype(values.dtype) == values).all()
    return bool(fits) and len(np.unique(values)) >= _TOO_MANY_FOR_CHANCE


def _can_lose_to_zero(bias: np.ndarray, config: ModelConfig) -> bool:
    """Whether some choice of groups holds fewer than k experts whose bias is not negative."""
    safe = sorted((group >= 0).sum() for group in np.array_split(bias, config.num_groups))
    return sum(safe[: config.top_groups]) < (config.top_k or 1)


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
