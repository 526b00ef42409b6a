"""Builds the CUDA kernel, checks it on this machine's first GPU, and times it.

python tools/gpu_check.py [--framework paddle|torch] [--tokens 8192]

It needs nvcc, NumPy and a CUDA build of Paddle or PyTorch; paddle-qb need not be installed.
Exit status: 0 if every check passed, 1 if one failed, 2 if nothing could be checked.
"""

import argparse
import ctypes
import itertools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from gpu_frameworks import FRAMEWORKS, Framework, first_with_a_gpu

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import KernelError, Library, RouteArgs
from paddle_qb.kernels.routing import DEFAULT_BINS
from tests.support import cases
from tests.support.cases import BENCHMARK_SHAPES, METHODS, Case, routing_of
from tests.support.host_library import blank_outputs
from tests.support.reference import Routed, assert_same

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
CALLS, ROUNDS = 20, 7


class CannotCheck(Exception):
    """This machine lacks something; the message says what, in one line."""


class Call:
    """One case's tensors on the device, ready to be routed again and again."""

    def __init__(self, framework: Framework, library: Library, case: Case) -> None:
        self._framework, self._library = framework, library
        arrays = vars(case.inputs()) | blank_outputs(case)._asdict()
        self._args = RouteArgs.of(case.routing, case.dtype, tokens=case.tokens)
        arrays["workspace"] = np.full(library.workspace_bytes(self._args), 0xA5, np.uint8)
        self.tensors = {name: framework.upload(a) for name, a in arrays.items() if a is not None}
        for name, tensor in self.tensors.items():
            setattr(self._args, name, tensor.data_ptr())

    def __call__(self) -> None:
        self._args.stream = self._framework.stream()
        self._library.route(self._args)

    def outputs(self) -> Routed:
        self._framework.synchronize()
        return Routed(*(self._framework.download(self.tensors[name]) for name in Routed._fields))


def all_cases() -> Iterable[Case]:
    yield from cases.sweep()
    yield from cases.random_cases(300)
    for shape, method in itertools.product(BENCHMARK_SHAPES, METHODS):
        yield Case(routing_of(shape, method), "skewed", tokens=8192)
    yield Case(routing_of((16, 2, 4, 2)), "not_finite", 300_000, masked=True, jitter_step=1)


def few_cases() -> Iterable[Case]:
    yield from cases.sweep(kinds=["not_finite"], max_scores=10_000)
    yield Case(routing_of((64, 8, 8, 4)), "skewed", tokens=2051, masked=True)


def check_results(framework: Framework, library: Library, to_check: Iterable[Case]) -> str:
    to_check = list(to_check)
    for case in to_check:
        call = Call(framework, library, case)
        call()
        try:
            assert_same(call.outputs(), case.expected())
        except AssertionError as error:
            raise KernelError(f"{case!r} differs from the reference: {error}") from None
    return f"{len(to_check)} cases give the reference's integers"


def check_graph(framework: Framework, library: Library) -> str:
    for method in METHODS:
        case = Case(routing_of((256, 8, 8, 4), method), "not_finite", masked=True, jitter_step=1)
        call = Call(framework, library, case)
        call()  # loads the kernels, which a capture may not
        replay = framework.capture(call)
        replay()
        replay()
        indices, *counts = case.expected()
        assert_same(call.outputs(), Routed(indices, *(3 * count for count in counts)))
    return "a captured call counts once at each replay"


def check_with_sanitizer(tool: str, framework_name: str, library: Path) -> str:
    beside_nvcc = Path(toolchain.find_nvcc() or "nvcc").resolve().parent
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(beside_nvcc / "compute-sanitizer")
    if not sanitizer:
        return "skipped, as compute-sanitizer is not installed"
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command += [sys.executable, __file__, "--framework", framework_name, "--few-on", str(library)]
    environment = os.environ | {FRAMEWORKS[framework_name].UNPOOLED: "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        raise KernelError(f"exit status {done.returncode}\n{(done.stdout + done.stderr)[:4000]}")
    return "clean"


def passes(title: str, check: Callable[..., str], *arguments: object) -> bool:
    """Whatever a check raises is its verdict, so that the later ones still run."""
    try:
        print(f"{title}: {check(*arguments)}", flush=True)
    except Exception as error:
        print(f"{title}: FAILED: {error}", flush=True)
        return False
    return True


def microseconds(framework: Framework, call: Callable[[], object], calls: int) -> float:
    best = math.inf
    for _ in range(ROUNDS):
        framework.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        framework.synchronize()
        best = min(best, time.perf_counter() - start)
    return best / calls * 1e6


def time_shape(
    framework: Framework, library: Library, case: Case, with_graphs: bool
) -> dict[str, float]:
    routing = case.routing
    k3 = replace(case, routing=replace(routing, method="k3", num_bins=DEFAULT_BINS["k3"]))
    ours = {"margin": Call(framework, library, case), "k3": Call(framework, library, k3)}
    scores, bias, counts = (ours["k3"].tensors[name] for name in ("scores", "bias", "histogram"))
    others = {
        "Plain ops": lambda: framework.plain_ops(scores, bias, routing, counts),
        "`topk`": lambda: scores.topk(routing.top_k),
        "One read": scores.sum,
    }
    calls = {f"`{method}`": call for method, call in ours.items()} | others
    times = {name: microseconds(framework, call, CALLS) for name, call in calls.items()}
    for method, call in ours.items() if with_graphs else ():
        replay = framework.capture(lambda call=call: [call() for _ in range(CALLS)])
        times[f"`{method}` in a graph"] = microseconds(framework, replay, 1) / CALLS
    return times


def print_benchmark(framework: Framework, library: Library, tokens: int, with_graphs: bool) -> None:
    print(f"\nMicroseconds a call on {tokens:,} tokens of float32, with the cache warm:\n")
    for row, (shape, kind) in enumerate(
        itertools.product(BENCHMARK_SHAPES, ("balanced", "skewed"))
    ):
        times = time_shape(framework, library, Case(routing_of(shape), kind, tokens), with_graphs)
        groups = f", {shape[3]} of {shape[2]} groups" * (shape[2] > 1)
        cells = {"E, k": f"{shape[0]}, {shape[1]}{groups}", "Scores": kind}
        cells |= {name: f"{value:.1f}" for name, value in times.items()}
        for other, ours in itertools.product(("Plain ops", "`topk`"), ("`margin`", "`k3`")):
            cells[f"{other} / {ours}"] = f"{times[other] / times[ours]:.1f}x"
        header = [cells, ["---"] * len(cells)] if row == 0 else []
        for line in (*header, cells.values()):
            print(f"| {' | '.join(line)} |", flush=True)


def require_a_gpu() -> None:
    """Asks the driver, which is quicker and quieter than importing a framework."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        raise CannotCheck("no GPU: there is no NVIDIA driver on this machine") from None
    if status:
        raise CannotCheck(f"no GPU: the NVIDIA driver offers none (cuInit returned {status})")


def build(folder: Path, capability: tuple[int, int]) -> Path:
    try:
        return toolchain.build_cuda(folder, architectures=[capability[0] * 10 + capability[1]])
    except toolchain.BuildError as error:
        if "Unsupported gpu architecture" not in str(error):
            raise
    return toolchain.build_cuda(folder)  # A GPU that is newer than nvcc runs the PTX.


def run(options: argparse.Namespace, folder: Path) -> bool:
    require_a_gpu()
    names = [options.framework] if options.framework else list(FRAMEWORKS)
    if not (found := first_with_a_gpu(names)):
        raise CannotCheck(f"there is a GPU, but no CUDA build of {' or '.join(names)} can use it")
    name, framework = found
    if options.few_on:
        return passes("Results", check_results, framework, Library(options.few_on), few_cases())

    gpu, capability = framework.gpu()
    print(f"{gpu} (compute capability {capability[0]}.{capability[1]}), {framework.name}")
    path = build(folder, capability)
    library = Library(path)
    is_right = passes("Results", check_results, framework, library, all_cases())
    graphs_work = passes("CUDA graph", check_graph, framework, library)
    clean = [passes(tool, check_with_sanitizer, tool, name, path) for tool in SANITIZER_TOOLS]
    if is_right:
        print_benchmark(framework, library, options.tokens, graphs_work)
    return is_right and graphs_work and all(clean)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--framework", choices=FRAMEWORKS, help="default: the first with a GPU")
    parser.add_argument("--tokens", type=int, default=8192, help="for the benchmark")
    parser.add_argument("--few-on", help=argparse.SUPPRESS)  # what compute-sanitizer watches
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        with tempfile.TemporaryDirectory(prefix="paddle-qb-") as folder:
            return 0 if run(options, Path(folder)) else 1
    except (CannotCheck, toolchain.BuildError, KernelError) as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
