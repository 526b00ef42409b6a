"""The real compiler: every architecture builds, and fits its registers and shared memory."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from paddle_qb.kernels import toolchain
from tests.single_card.cuda.emulated import SOURCES
from tests.support import builds
from tests.support.cases import Case, routing_of
from tests.support.library_calls import route_case

pytestmark = pytest.mark.slow

# The most shared memory that a block may ask for. sm_75 is built by tools/gpu_check.py alone, and
# a device with no code of its own runs sm_80's.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
REGISTERS_PER_BLOCK = 65536
MOST_THREADS = {
    "select_experts": 128,
    "route_backward": 128,
    "count_choices": 1024,
    "update_layers": 512,
    "split_count": 1024,
    "split_solve": 256,
    "split_assign": 1024,
}
HUNGRIEST = [
    routing_of((4096, 64, 4096, 65)),
    routing_of((4096, 64, 1, 1)),
    routing_of((3072, 64, 1, 1)),  # four rows fill the 48 KiB that need no asking
    routing_of((2, 1, 1, 1), "k3", 65536),
]


class Usage(NamedTuple):
    kernel: str
    architecture: int
    local_bytes: int
    registers: int
    static_shared_bytes: int


def read_usage(ptxas_output):
    for entry in ptxas_output.split("Compiling entry function")[1:]:
        kernel, architecture = re.match(r" '(\w+)' for 'sm_(\d+)'", entry).groups()
        local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", entry)
        assert len(local) >= 3, entry
        registers = int(re.search(r"Used (\d+) registers", entry)[1])
        shared = sum(map(int, re.findall(r"(\d+) bytes smem", entry)))
        yield Usage(kernel, int(architecture), sum(map(int, local)), registers, shared)


@pytest.fixture(scope="module")
def architectures(nvcc):
    return [75, *toolchain.supported_architectures(nvcc)]


@pytest.fixture(scope="module")
def build(nvcc, architectures, tmp_path_factory):
    path = tmp_path_factory.mktemp("nvcc") / "libqb_cuda.so"
    flags = ["-Xptxas=-v", "-Werror=all-warnings", "-Wno-deprecated-gpu-targets"]
    command = toolchain.cuda_command(nvcc, path, architectures=architectures, flags=flags)
    return path, list(read_usage(builds.run(command)))


def test_a_spill_would_be_seen(nvcc, tmp_path):
    source = tmp_path / "spills.cu"
    source.write_text(
        "__global__ void spills(volatile float* x) { __shared__ volatile float s[9]; float v[64];\n"
        "for (int i = 0; i < 64; ++i) v[i] = x[i]; s[threadIdx.x] = x[0];\n"
        "for (int i = 0; i < 64; ++i) x[i] = v[63 - i] + s[i % 9]; }"
    )
    command = [nvcc, "-cubin", "-arch=sm_80", "-maxrregcount=24", "-Xptxas=-v", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    [usage] = read_usage(done.stdout + done.stderr)
    assert usage.local_bytes > 0
    assert usage.static_shared_bytes == 36


def test_no_kernel_spills_on_any_architecture(build, architectures):
    _, usages = build
    for name in MOST_THREADS:
        assert {each.architecture for each in usages if name in each.kernel} == set(architectures)
    assert [usage for usage in usages if usage.local_bytes] == []
    for usage in usages:
        [threads] = (most for name, most in MOST_THREADS.items() if name in usage.kernel)
        assert usage.registers * threads <= REGISTERS_PER_BLOCK, usage


@pytest.mark.parametrize("device", SHARED_KIB)
def test_shared_memory_fits_each_device(build, architectures, library, gpu, device):
    """nvcc knows the static part. The CPU code, run on the emulator, picks the dynamic part."""
    code = device if device in architectures else 80
    static = max(usage.static_shared_bytes for usage in build[1] if usage.architecture == code)
    gpu.shared_limit = SHARED_KIB[device] << 10
    most_bins = gpu.shared_limit // 128
    at_the_limit = [routing_of((2, 1, 1, 1), "k3", most_bins - less) for less in range(4)]
    gpu.thread_limit = 128
    for routing in HUNGRIEST + at_the_limit:
        route_case(library, Case(routing, tokens=1))
    assert gpu.most_shared == gpu.shared_limit
    assert static + gpu.most_shared <= gpu.shared_limit


def test_the_library_exports_only_the_abi_and_needs_no_cuda_library(build):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", build[0]], text=True)
    headers = "".join(path.read_text() for path in SOURCES.glob("qb*.h"))
    assert set(re.findall(r" T (qb_\w+)", symbols)) == set(re.findall(r"(qb_\w+)\(\w", headers))
    assert not re.findall(r" T (?!qb_|_init|_fini).*", symbols)
    assert "libcuda" not in subprocess.check_output(["ldd", build[0]], text=True)


def test_without_a_gpu_the_real_library_returns_cudas_error(build):
    script = (
        "import sys; from paddle_qb.kernels.abi import Library\n"
        "from tests.support.cases import Case, routing_of\n"
        "from tests.support.library_calls import route_case\n"
        "route_case(Library(sys.argv[1]), Case(routing_of((8, 2, 1, 1))))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, build[0]],
        cwd=SOURCES.parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert re.search("KernelError: (CUDA driver version|no CUDA-capable device)", done.stderr)
