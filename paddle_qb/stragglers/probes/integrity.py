"""This rank's side of the check for silent data corruption."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb._compat import amp_off
from paddle_qb.parallel.groups import stage

_ELEMENTS_AT_ONCE = 1 << 24
_INTEGER_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_EXPERT_MARKS = ("no_sync", "expert", "is_moe_param")


def replica_checksums(model: paddle.nn.Layer, groups: Mapping[str, Any]) -> dict[str, int]:
    """By a name that the ranks holding the same weights share."""
    whole = [
        parameter
        for parameter in model.parameters()
        # Sharding stage 3 keeps only a slice, in `fw_storage`.
        if parameter._is_initialized() and not hasattr(parameter, "fw_storage")
    ]
    part = groups["mp"].rank if "mp" in groups else 0
    sets = {f"stage {stage()} part {part}": [one for one in whole if not _is_expert(one)]}
    if "moe_sharding" in groups:
        name = f"experts of rank {min(groups['moe_sharding'].ranks)}"
        sets[name] = [one for one in whole if _is_expert(one)]
    return {name: checksum(parameters) for name, parameters in sets.items() if parameters}


def checksum(tensors: Sequence[paddle.Tensor]) -> int:
    """Of the bits, summed on the device as integers: exact, and changed by any one flipped bit."""
    sums = []
    for tensor in tensors:
        bits = tensor.detach().flatten().view(_INTEGER_OF_SIZE[tensor.element_size()])
        for start in range(0, bits.shape[0], _ELEMENTS_AT_ONCE):
            sums.append(bits[start : start + _ELEMENTS_AT_ONCE].astype("int64").sum())
    digest = hashlib.blake2b(paddle.stack(sums).numpy().tobytes() if sums else b"", digest_size=8)
    return int.from_bytes(digest.digest(), "little")


def computes_right() -> bool:
    matrix, answer = _known_product(128 if paddle.get_device() == "cpu" else 1024)
    with amp_off():
        on_device = paddle.to_tensor(matrix)
        return np.array_equal(paddle.matmul(on_device, on_device).numpy(), answer)


def reduces_right() -> bool:
    """A collective."""
    ranks = dist.get_world_size()
    pattern = np.random.default_rng(0).integers(1 << 32, size=1024)
    total = paddle.to_tensor(pattern * (dist.get_rank() + 1))
    if ranks > 1:
        dist.all_reduce(total)
    return np.array_equal(total.numpy(), pattern * (ranks * (ranks + 1) // 2))


@cache
def _known_product(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers so small that float32 and TF32 give the same sums in any order."""
    matrix = np.random.default_rng(0).integers(-63, 64, (size, size)).astype(np.float32)
    return matrix, matrix.astype(np.float64) @ matrix.astype(np.float64)


def _is_expert(parameter: paddle.Tensor) -> bool:
    """Hosts mark the parameters that differ between data-parallel ranks."""
    return any(getattr(parameter, mark, False) for mark in _EXPERT_MARKS)
