"""Tests of this rank's device and weights for silent data corruption (SDC)."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb import _compat
from paddle_qb.parallel.groups import stage

_ELEMENTS_AT_ONCE = 1 << 24
_INTEGER_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_EXPERT_MARKS = ("no_sync", "expert", "is_moe_param")
_SELF_TEST_PRODUCTS = 3
_SELF_TEST_WORDS = 1 << 20


def replica_checksums(model: paddle.nn.Layer, groups: Mapping[str, Any]) -> dict[str, int]:
    """A checksum for each set of replicas. Ranks that hold the same weights use the same name."""
    whole = [
        parameter
        for parameter in model.parameters()
        # Sharding stage 3 keeps only a slice, in `fw_storage`.
        if _compat.holds_memory(parameter) and not hasattr(parameter, "fw_storage")
    ]
    part = groups["mp"].rank if "mp" in groups else 0
    sets = {f"stage {stage()} part {part}": [one for one in whole if not _is_expert(one)]}
    if "moe_sharding" in groups:
        name = f"experts of rank {min(groups['moe_sharding'].ranks)}"
        sets[name] = [one for one in whole if _is_expert(one)]
    return {name: checksum(parameters) for name, parameters in sets.items() if parameters}


def checksum(tensors: Sequence[paddle.Tensor]) -> int:
    """Sum the tensors' bits as integers.

    The sum is exact, and any single flipped bit changes it.
    """
    # Paddle cannot view a tensor as integers without this flag, so then NumPy sums on the CPU.
    (on_device,) = paddle.get_flags("FLAGS_use_stride_kernel").values()
    sums = []
    for tensor in tensors:
        values = tensor.detach() if on_device else tensor.numpy()
        bits = values.reshape([-1]).view(_INTEGER_OF_SIZE[tensor.element_size()])
        for start in range(0, bits.shape[0], _ELEMENTS_AT_ONCE):
            sums.append(bits[start : start + _ELEMENTS_AT_ONCE].astype("int64").sum())
    stacked = paddle.stack(sums).numpy() if on_device and sums else np.array(sums, np.int64)
    return int.from_bytes(hashlib.blake2b(stacked.tobytes(), digest_size=8).digest(), "little")


def computes_right() -> bool:
    matrix, answer = _known_product(128 if paddle.get_device() == "cpu" else 1024)
    with _compat.amp_off():
        on_device = paddle.to_tensor(matrix)
        return np.array_equal(paddle.matmul(on_device, on_device).numpy(), answer)


def reduces_right() -> bool:
    """Whether an all-reduce gives the right sum. Every rank must call this."""
    ranks = dist.get_world_size()
    pattern = np.random.default_rng(0).integers(1 << 32, size=1024)
    total = paddle.to_tensor(pattern * (dist.get_rank() + 1))
    if ranks > 1:
        dist.all_reduce(total)
    return np.array_equal(total.numpy(), pattern * (ranks * (ranks + 1) // 2))


def self_test() -> dict[str, Any]:
    """Test this device. It needs no other rank, so it can run in a hung job.

    `passed` is None if the test could not run.
    """
    began = time.perf_counter()
    try:
        if not all(computes_right() for _ in range(_SELF_TEST_PRODUCTS)):
            return {"passed": False, "detail": "a matrix product came out wrong"}
        pattern = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, _SELF_TEST_WORDS)
        for words in (pattern, ~pattern):  # each bit as 0 and as 1
            if not np.array_equal(paddle.to_tensor(words).clone().numpy(), words):
                return {"passed": False, "detail": "memory did not hold what was written to it"}
    except MemoryError:
        return {"passed": None, "detail": "no memory was free for it"}
    except Exception as error:  # A device that has failed raises whatever its driver reports.
        return {"passed": False, "detail": repr(error)}
    return {"passed": True, "detail": f"took {time.perf_counter() - began:.3f} s"}


@cache
def _known_product(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and its square. Its integers are so small that float32 and TF32 sum them exactly."""
    matrix = np.random.default_rng(0).integers(-63, 64, (size, size)).astype(np.float32)
    return matrix, matrix.astype(np.float64) @ matrix.astype(np.float64)


def _is_expert(parameter: paddle.Tensor) -> bool:
    """Trainers mark the parameters that differ between DP ranks."""
    return any(getattr(parameter, mark, False) for mark in _EXPERT_MARKS)
