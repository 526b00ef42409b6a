"""Builds the CUDA kernels, checks them on this machine's first GPU, and times them.

python tools/gpu_check.py [--framework paddle|torch] [--tokens 8192]

It needs nvcc, NumPy and a CUDA build of Paddle or PyTorch; paddle-qb need not be installed.
Exit status: 0 if every check passed, 1 if one failed, 2 if nothing could be checked.
"""

import argparse
import ctypes
import functools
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

import gpu_check_split
import gpu_check_update
import numpy as np
from gpu_frameworks import FRAMEWORKS, Framework, Tensor, first_with_a_gpu

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import KernelError, Library
from paddle_qb.kernels.routing import CONTROL_PERIOD, SCORES, Weighting
from tests.support import cases
from tests.support.cases import BENCHMARK_SHAPES, METHODS, Case, routing_of
from tests.support.library_calls import Call, check_case, check_count
from tests.support.reference import Routed, assert_same

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
CALLS, ROUNDS = 20, 7
WEIGHTING = Weighting("sigmoid", renormalize=True, scale=2.5)


class CannotCheck(Exception):
    """This machine lacks something; the message says what, in one line."""


def all_cases() -> Iterable[Case]:
    yield from cases.sweep()
    yield from cases.random_cases(300)
    for shape, method in itertools.product(BENCHMARK_SHAPES, METHODS):
        yield Case(routing_of(shape, method), "skewed", tokens=8192)
    for shape, score in itertools.product(BENCHMARK_SHAPES, SCORES):
        case = Case(routing_of(shape), "logits", 8192, masked=True, weighting=Weighting(score))
        yield replace(case, control=(CONTROL_PERIOD - 1, 1))
    long = Case(routing_of((16, 2, 4, 2)), "not_finite", 300_000, masked=True, jitter_step=1)
    yield replace(long, control=(0, -1))


def few_cases() -> Iterable[Case]:
    yield from cases.sweep(kinds=["not_finite", "logits"], max_scores=10_000)
    yield Case(routing_of((64, 8, 8, 4)), "skewed", tokens=2051, masked=True)


def check_routing(framework: Framework, library: Library, to_check: Iterable[Case]) -> str:
    to_check = list(to_check)
    for case in to_check:
        check_case(library, case, framework)
    return f"{len(to_check)} cases give the reference's integers, weights and gradients"


def check_counting(framework: Framework, library: Library) -> str:
    to_check = list(cases.counting_cases())
    for case in to_check:
        check_count(library, *case, framework)
    return f"{len(to_check)} cases give the reference's loads"


def check_graph(framework: Framework, library: Library) -> str:
    for method in METHODS:
        routing = routing_of((256, 8, 8, 4), method)
        case = Case(routing, "not_finite", masked=True, jitter_step=1, weighting=WEIGHTING)
        call = Call(library, case, framework).forward().backward()  # A capture may not load them.
        replay = framework.capture(lambda call=call: call.forward().backward())
        replay()
        replay()
        indices, *counts = case.expected()
        assert_same(call.routed(), Routed(indices, *(3 * count for count in counts)))
        case.assert_weighed(indices, call.read("weights"), call.read("logits_grad"))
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


def check_all_kernels(framework: Framework, library: Library, *, few: bool) -> bool:
    verdicts = [
        passes("Routing", check_routing, framework, library, few_cases() if few else all_cases()),
        passes("Counting", check_counting, framework, library),
        passes("End of step", lambda: gpu_check_update.check(framework, library, few=few)),
        passes("Split", lambda: gpu_check_split.check(framework, library, few=few)),
    ]
    return all(verdicts)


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


def time_kernels(framework: Framework, library: Library, case: Case) -> dict[str, float]:
    """From a CUDA graph, so without any Python."""
    k3 = replace(case.routing, method="k3", num_bins=1000)
    ours, controlled = (
        Call(library, replace(case, control=(steps, 1)), framework).forward()
        for steps in (0, CONTROL_PERIOD - 1)
    )
    calls = {
        "forward": ours.forward,
        f"forward, in the control's one step of {CONTROL_PERIOD}": controlled.forward,
        "forward, `k3`": Call(library, replace(case, routing=k3), framework).forward().forward,
        "backward": ours.backward().backward,
        "counting only": ours.count().count,
    }
    times = {}
    for name, call in calls.items():
        replay = framework.capture(lambda call=call: [call() for _ in range(CALLS)])
        times[f"Our kernels in a graph: {name}"] = microseconds(framework, replay, 1) / CALLS
    return times


def time_routers(framework: Framework, library: Library, case: Case) -> dict[str, float]:
    """As a job calls them: through Python, with the outputs allocated and the gradient recorded."""
    given, routing = case.inputs(), case.routing
    logits, bias = framework.leaf(given.scores), framework.upload(given.bias)
    upstream = framework.upload(case.weights_grad())
    histogram = framework.upload(np.zeros((routing.num_experts, 1000), np.int32))

    def router(logits: Tensor, bias: Tensor, *, counts: bool) -> Tensor:
        scores = logits.sigmoid()
        if counts:
            indices = framework.plain_ops(scores.detach(), bias, routing, histogram)
        else:
            indices = (scores.detach() + bias).topk(routing.top_k)[1]
        weights = framework.gather(scores, indices)
        return weights / (weights.sum(-1, keepdim=True) + 1e-20) * WEIGHTING.scale

    routers = {"Ours": framework.our_router(library, routing, WEIGHTING)}
    for job, counts in (("no groups or histogram", False), ("the whole job", True)):
        routers[f"Eager, {job}"] = eager = functools.partial(router, counts=counts)
        if compiled := framework.compiled(eager, logits, bias):
            routers[f"`torch.compile`, {job}"] = compiled
    times = {}
    for name, route in routers.items():
        forward = functools.partial(route, logits, bias)
        times[f"{name}: forward"] = microseconds(framework, forward, CALLS)
        times[f"{name}: and backward"] = microseconds(
            framework, lambda forward=forward: framework.grad(forward(), logits, upstream), CALLS
        )
    return times | {"One read of the logits": microseconds(framework, logits.detach().sum, CALLS)}


def print_benchmark(framework: Framework, library: Library, tokens: int, with_graphs: bool) -> None:
    columns = {}
    for shape in BENCHMARK_SHAPES:
        case = Case(routing_of(shape), "skewed", tokens, weighting=WEIGHTING)
        in_graphs = time_kernels(framework, library, case) if with_graphs else {}
        columns[cases.label_of(case.routing)] = in_graphs | time_routers(framework, library, case)
    print(f"\nMicroseconds from logits to weights, {tokens:,} tokens of float32, cache warm:\n")
    print(f"| E, k | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in dict.fromkeys(itertools.chain(*columns.values())):
        cells = (f"{times.get(name, math.nan):.1f}" for times in columns.values())
        print(f"| {name} | {' | '.join(cells)} |")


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
        return check_all_kernels(framework, Library(options.few_on), few=True)

    gpu, capability = framework.gpu()
    print(f"{gpu} (compute capability {capability[0]}.{capability[1]}), {framework.name}")
    path = build(folder, capability)
    library = Library(path)
    is_right = check_all_kernels(framework, library, few=False)
    graphs_work = passes("CUDA graph", check_graph, framework, library)
    clean = [passes(tool, check_with_sanitizer, tool, name, path) for tool in SANITIZER_TOOLS]
    if is_right:
        print_benchmark(framework, library, options.tokens, graphs_work)
        gpu_check_split.benchmark(framework, library, options.tokens)
        gpu_check_update.benchmark(framework, library)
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
