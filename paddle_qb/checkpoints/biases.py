"""Whether a checkpoint's routing biases are fit to serve. Needs no Paddle."""

import os
import re
from pathlib import Path

import numpy as np

from paddle_qb.checkpoints.tensor_files import StoredTensor, find_tensors
from paddle_qb.log import printable

# Each pattern's first group is the MoE block that the tensor belongs to.
_BIAS = re.compile(
    r"(.*?)\.?(?:(?:gate|router|moe_statics)\.)?"
    r"(?:e_score_correction_bias|expert_bias|balancer\.bias|(?<=ffn\.gate\.)bias)"
)
_GATE = re.compile(r"(.*?(?:mlp|moe|ffn))\.(?:gate|router|router\.gate)\.weight")
_HASH_TABLE = re.compile(r"(.*?)\.gate\.tid2eid")  # a hash layer routes without a bias
_LONGEST_NAME = 512


def inspect_checkpoint(path: str | os.PathLike[str]) -> tuple[list[str], bool]:
    """Lines for a user to read, and whether all is well. Reads headers and biases only.

    `path` is a safetensors file, a sharded index, or a folder that holds either.
    """
    tensors = find_tensors(Path(path), _concerns_routing)
    biases = [tensor for name, tensor in tensors.items() if _BIAS.fullmatch(name)]
    unbiased = _blocks(_GATE, tensors) - _blocks(_BIAS, tensors) - _blocks(_HASH_TABLE, tensors)
    faults = dict.fromkeys(unbiased, "the gate's bias is missing")
    faults |= {bias.name: "; ".join(found) for bias in biases if (found := _faults(bias))}
    layers = len(biases) + len(unbiased)
    if not layers:
        return ["no routing bias and no MoE gate found"], False
    lines = [f"{printable(name)}: {faults[name]}" for name in sorted(faults, key=_layer_order)]
    summary = f"{layers - len(faults)} of {layers} routing biases are fit to serve"
    return [*lines, summary], not faults


def _concerns_routing(name: str) -> bool:
    patterns = _BIAS, _GATE, _HASH_TABLE
    return (
        name.endswith(("bias", "gate.weight", "router.weight", "tid2eid"))
        and len(name) <= _LONGEST_NAME
        and any(pattern.fullmatch(name) for pattern in patterns)
    )


def _blocks(pattern: re.Pattern[str], tensors: dict[str, StoredTensor]) -> set[str]:
    return {match[1] for name in tensors if (match := pattern.fullmatch(name))}


def _faults(bias: StoredTensor) -> list[str]:
    if not bias.is_float:
        return [f"stored as {bias.dtype!r:.20}, not as float32"]
    values = bias.read()
    faults = []
    if not np.isfinite(values).all():
        faults.append(f"{(~np.isfinite(values)).sum()} of {values.size} values are not finite")
    if not values.any():
        faults.append("all zero, so it was never updated or was lost in a conversion")
    if bias.dtype in ("F16", "BF16"):
        faults.append(f"stored in 16 bits ({bias.dtype}), which reroutes tokens; keep float32")
    return faults


def _layer_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)
