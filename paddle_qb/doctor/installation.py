"""The versions, the devices and the kernel that routes on them."""

import ctypes
import platform
from collections.abc import Iterator

import numpy as np
import paddle

from paddle_qb import __version__
from paddle_qb.kernels import toolchain
from paddle_qb.kernels.dispatch import describe
from paddle_qb.kernels.native import DTYPE_NAMES
from paddle_qb.kernels.routing import DEFAULT_BINS, Routing

Release = tuple[int, int]

# Experts, k, groups and top groups.
_SHAPES = ((64, 8, 1, 1), (256, 8, 8, 4), (896, 16, 1, 1))


def versions() -> str:
    build = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "no CUDA"
    return (
        f"paddle-qb {__version__}, Paddle {paddle.__version__} ({build}), NumPy {np.__version__}, "
        f"Python {platform.python_version()}"
    )


def devices() -> Iterator[str]:
    yield f"devices: {platform.machine()} CPU; Paddle computes on {paddle.get_device()}"
    if paddle.is_compiled_with_cuda():
        for index in range(paddle.device.cuda.device_count()):
            gpu = paddle.device.cuda.get_device_properties(index)
            yield f"  gpu:{index} {gpu.name}, sm_{gpu.major}{gpu.minor}"


def cuda_library() -> Iterator[str]:
    record, driver = toolchain.build_record("cuda"), _driver_release()
    nvcc = toolchain.nvcc_release(record.get("compiler", ""))
    if nvcc and toolchain.library_path("cuda").exists():
        built = f"built by nvcc {_text(nvcc)}"
    else:
        cause = record.get("error", "it is missing")
        built = f"not built ({cause}); with nvcc on PATH, run `{toolchain.REBUILD_COMMAND}`"
    yield f"CUDA library: {built}"
    yield f"CUDA driver: {f'for CUDA {_text(driver)}' if driver else 'none found'}"
    if nvcc and driver and nvcc > driver:
        effect = "cannot launch" if nvcc[0] > driver[0] else "cannot fall back on its PTX"
        yield (
            f"  nvcc {_text(nvcc)} is newer than the driver, so the kernel {effect}. Update the "
            f"driver, or run `{toolchain.REBUILD_COMMAND}` with nvcc {_text(driver)} or older."
        )


def kernel() -> Iterator[str]:
    """Run the kernel's first-use check on this rank's device, for some common kinds of router."""
    place = paddle.zeros([1]).place
    verdicts = [
        describe(Routing(experts, top_k, method, bins, groups, top_groups), dtype, place)
        for experts, top_k, groups, top_groups in _SHAPES
        for method, bins in DEFAULT_BINS.items()
        for dtype in DTYPE_NAMES
    ]
    for verdict in dict.fromkeys(verdicts):
        share = f"{verdicts.count(verdict)} of {len(verdicts)} checks"
        outcome = (
            f"equal to plain ops in {share}" if verdict.startswith("native") else f"in {share}"
        )
        yield f"kernel: {verdict}, {outcome}"


def _driver_release() -> Release | None:
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _text(release: Release) -> str:
    return ".".join(map(str, release))
