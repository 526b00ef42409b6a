"""Calls the compiled kernels on Paddle's tensors."""

from __future__ import annotations

import functools
import os

import paddle

from paddle_qb._compat import Place, current_stream, empty
from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import KernelError, Library, RouteArgs
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing

DTYPE_NAMES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}
_DEFAULT_THREADS_AT_MOST = 8
_HOW_TO_GET_A_COMPILER = {
    "cpu": "install g++ or clang++",
    "cuda": "put a CUDA toolkit's nvcc on PATH, no newer than the driver supports",
}


def library_for(place: Place) -> Library:
    if place.is_cpu_place():
        return _load("cpu")
    if place.is_gpu_place() and not paddle.is_compiled_with_rocm():
        return _load("cuda")
    raise KernelError(f"there is no kernel for {place}")


def route(
    scores: paddle.Tensor,  # [T, E]; all tensors are contiguous, and on one device
    bias: paddle.Tensor,  # float32 [E]
    routing: Routing,
    mask: paddle.Tensor | None,  # bool [T]
    counts: Counts | None,
    jitter_step: paddle.Tensor | None,  # int64 [1]
) -> paddle.Tensor:  # int64 [T, k]
    place, tokens = scores.place, scores.shape[0]
    library = library_for(place)
    indices = empty([tokens, routing.top_k], paddle.int64, place)
    args = RouteArgs.of(routing, DTYPE_NAMES[scores.dtype], tokens=tokens)
    args.scores, args.bias, args.indices = scores.data_ptr(), bias.data_ptr(), indices.data_ptr()
    if mask is not None:
        args.mask = mask.data_ptr()
    if jitter_step is not None:
        args.jitter_step = jitter_step.data_ptr()
    if counts is not None:
        args.histogram, args.load, args.bad_rows = (tensor.data_ptr() for tensor in counts[:3])
    if place.is_cpu_place():
        args.threads = thread_count()
    else:
        args.device = place.gpu_device_id()
        args.stream = current_stream(args.device)
    if counts is not None and (size := library.workspace_bytes(args)):
        # Paddle reuses memory in stream order, so this may be freed before the kernel has run.
        workspace = empty([size], paddle.uint8, place)
        args.workspace = workspace.data_ptr()
    library.route(args)
    return indices


def thread_count() -> int:
    """PADDLE_QB_THREADS, or this rank's share of the cores. Paddle sets OMP_NUM_THREADS to 1."""
    return _thread_count(os.environ.get("PADDLE_QB_THREADS", ""))


@functools.cache
def _thread_count(setting: str) -> int:
    if setting:
        if not (setting.isdecimal() and len(setting) < 5 and int(setting) > 0):
            raise ValueError(f"PADDLE_QB_THREADS must be from 1 to 9999, not {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("PADDLE_LOCAL_SIZE") or 1)
    return max(1, min(share, _DEFAULT_THREADS_AT_MOST))


@functools.cache
def _load(device: str) -> Library:
    path = toolchain.library_path(device)
    if not path.exists():
        cause = toolchain.build_record(device).get("error", "it is missing")
        raise KernelError(
            f"the {device.upper()} kernel was not built ({cause}); to get it, "
            f"{_HOW_TO_GET_A_COMPILER[device]}, and run `{toolchain.REBUILD_COMMAND}`"
        )
    return Library(path)
