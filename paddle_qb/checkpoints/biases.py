"""Whether a checkpoint's routing biases are fit to serve."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from paddle_qb.checkpoints.blocks import Block, Role, find_blocks
from paddle_qb.checkpoints.folders import config_of, weights_of
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.tensor_files import DTYPES
from paddle_qb.checkpoints.tensors import StoredTensor
from paddle_qb.log import printable

MAX_VALUES = 1 << 20

_FLOATS = ("F64", "F32", "F16", "BF16")
_KINDS = ("text", "vision")
_ROUNDED_ON_EXPORT = ("glm4v_moe", "kimi_k2")
_SIGNED_SCORES = ("tanh", "gelu", "leaky_relu")
_TOO_MANY_FOR_CHANCE = 8  # distinct values that all fit bfloat16


def inspect_checkpoint(
    path: str | os.PathLike[str], config_file: Path | None = None
) -> tuple[list[str], bool]:
    """Lines for a user to read, and whether all is well. Reads headers and biases only."""
    config = config_of(Path(path), config_file)
    blocks = [
        block
        for block in find_blocks(weights_of(Path(path)), config)
        if block.members[Role.GATE] or block.members[Role.BIAS]
    ]
    if not blocks:
        return ["no routing bias and no MoE gate found"], False
    if not config.has_bias and not any(block.members[Role.BIAS] for block in blocks):
        found = f"{len(blocks)} MoE gates without a routing bias"
        if not config:
            raise ValueError(
                f"{path} has {found}, and no config.json to say whether the model needs one: "
                "give the model's as --config FILE"
            )
        return [f"{found}; the model needs none, by its config"], True
    verdicts = [verdict for block in blocks for verdict in _verdicts(block, config)]
    lines = [f"{name}: {'; '.join(faults)}" for name, faults in verdicts if faults]
    summary = f"{len(verdicts) - len(lines)} of {len(verdicts)} routing biases are fit to serve"
    biases = [bias for block in blocks for bias in _biases(block, config)]
    warnings = [f"warning: {text}" for text in _warnings(biases, config)]
    return [*map(printable, lines + warnings), summary], not lines


def _biases(block: Block, config: ModelConfig) -> list[StoredTensor]:
    """A gate's plain `bias` is its routing bias if it has no other and the config promises one."""
    plain = [each for each in block.members[Role.BY_EXPERT] if each.name.endswith(".bias")]
    return block.members[Role.BIAS] or (plain if config.has_bias else [])


def _verdicts(block: Block, config: ModelConfig) -> list[tuple[str, list[str]]]:
    biases = _biases(block, config)
    if not biases and not block.members[Role.HASH_TABLE]:  # a hash layer routes without a bias
        return [(block.name, ["the gate's bias is missing"])]
    return [(bias.name, list(_faults(bias, block))) for bias in biases]


def _faults(bias: StoredTensor, block: Block) -> Iterator[str]:
    if bias.stored_as not in _FLOATS:
        yield f"stored as {bias.stored_as}, not as float32"
        return
    rows = _rows(bias)
    if block.num_experts not in (None, rows.shape[1]):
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
        raise ValueError(f"{bias} is no bias: it is empty, or has more than {MAX_VALUES:,} values")
    return bias.read().astype(np.float64).reshape(-1, bias.shape[-1])


def _warnings(biases: list[StoredTensor], config: ModelConfig) -> Iterator[str]:
    """What may be harmless, and so does not decide the exit code."""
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
