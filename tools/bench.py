"""Times the whole `Balancer` call beside what it replaces, and prints the tables of the docs.

python tools/bench.py [--tokens 8192] [--rounds 7]

Each time is the best of several rounds, and each round runs every contender, so that a busy spell
on the machine does not fall on one of them alone. Each figure that misses its target is starred.
"""

import argparse
import ctypes
import functools
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paddle

import paddle_qb as qb
from paddle_qb.kernels import native, plain
from paddle_qb.kernels.abi import INSTRUCTION_SETS, RouteArgs
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.dispatch import describe
from paddle_qb.kernels.routing import Routing
from tests.support.cases import BENCHMARK_SHAPES, METHODS, Case, routing_of

SPEEDUP_OVER_PLAIN = {64: 20, 256: 30, 896: 50}  # for `margin`; `k3` needs half
SPEEDUP_OVER_TOPK = 7
SPEEDUP_OF_TWO_THREADS = 1.6
SLOWDOWN_AT_TEN_TIMES = 11
PR_SET_THP_DISABLE = 41
WEIGHED = ("margin", "margin, ten times", "k3", "k3, ten times", "plain")


def plain_ops(
    scores: paddle.Tensor, bias: paddle.Tensor, routing: Routing, histogram: paddle.Tensor
) -> paddle.Tensor:
    """The ops of PaddleFleet's eager router, but for gathering the weights, as we do not either.

    It refuses groups under quantile balancing, so those are chosen as its `noaux_tc` does it.
    """
    (tokens, experts), bins = scores.shape, histogram.shape[1]
    biased = scores + bias.unsqueeze(0)
    if routing.num_groups > 1:
        grouped = biased.reshape([tokens, routing.num_groups, -1])
        strength = grouped.topk(2)[0].sum(-1)
        strongest = strength.topk(routing.top_groups)[1]
        allowed = paddle.zeros_like(strength).put_along_axis(strongest, 1.0, axis=-1)
        biased = biased * allowed.unsqueeze(-1).expand(grouped.shape).reshape(biased.shape)
    indices = biased.topk(routing.top_k)[1]
    cutoff = biased.topk(routing.top_k + 1)[0][:, -1:]
    low, span = -1.0, 2.0
    cells = ((cutoff - scores - low) / span * bins).astype("int64").clip(0, bins - 1)
    cells = (cells + paddle.arange(experts, dtype="int64").unsqueeze(0) * bins).reshape([-1])
    added = paddle.zeros([experts * bins], "int32")
    added.put_along_axis_(cells, paddle.ones([tokens * experts], "int32"), axis=0, reduce="add")
    histogram.add_(added.reshape(histogram.shape))
    return indices


def balancer_of(routing: Routing, bias: paddle.Tensor) -> paddle.nn.Layer:
    options = {name: getattr(routing, name) for name in ("method", "num_groups", "top_groups")}
    balancer = qb.Balancer(routing.num_experts, routing.top_k, **options)
    paddle.assign(bias, balancer.bias)
    return balancer


def on_threads(threads: int, balancer: paddle.nn.Layer, scores: paddle.Tensor) -> Callable:
    def call() -> paddle.Tensor:
        os.environ["PADDLE_QB_THREADS"] = str(threads)
        return balancer(scores)

    return call


def best_seconds(calls: dict[str, Callable], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(calls, math.inf)
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        best[name] = min(best[name], mean_seconds(call))
    return best


def mean_seconds(call: Callable) -> float:
    """Over at least 20 ms: the best of many short calls would be luckier than one long call."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.02 or not calls:
        call()
        calls += 1
    return elapsed / calls


def extra_megabytes(call: Callable) -> float:
    """How far a call lifts the peak of resident memory, less its result. Needs Linux and glibc."""

    def peak_bytes() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # or memory that was freed earlier would hide it
    libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or huge pages would round it up to 2 MB
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    indices = call()
    libc.prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)
    return (peak_bytes() - before - 8 * math.prod(indices.shape)) / 1e6


def assert_same_integers(routing: Routing, bias: paddle.Tensor, scores: paddle.Tensor) -> None:
    one, two = balancer_of(routing, bias), balancer_of(routing, bias)
    indices = on_threads(1, one, scores)(), on_threads(2, two, scores)()
    for first, second in (indices, *zip(one.counts, two.counts, strict=True)):
        assert (first.numpy() == second.numpy()).all()
    assert int(one.counts.load.sum()) == len(scores) * routing.top_k


@dataclass
class Measured:
    routing: Routing
    kind: str
    seconds: dict[str, float]
    megabytes: dict[str, float]

    def label(self) -> list[str]:
        return [shape_label(self.routing), self.kind]

    def ratio(self, slower: str, faster: str, least: float = 0, most: float = math.inf) -> str:
        ratio = self.seconds[slower] / self.seconds[faster]
        return f"{ratio:.{1 if ratio > 3 else 2}f}x" + ("" if least <= ratio <= most else " \\*")


def shape_label(routing: Routing) -> str:
    groups = f", {routing.top_groups} of {routing.num_groups} groups" * (routing.num_groups > 1)
    return f"{routing.num_experts}, {routing.top_k}{groups}"


def inputs(shape: tuple[int, ...], kind: str, tokens: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    given = Case(routing_of(shape), kind, tokens).inputs()
    return paddle.to_tensor(given.scores), paddle.to_tensor(given.bias)


def measure(shape: tuple[int, ...], kind: str, tokens: int, rounds: int) -> Measured:
    routing = routing_of(shape)
    scores, bias = inputs(shape, kind, tokens)
    ten_times, in_numpy = scores.tile([10, 1]), scores.numpy()
    histogram = paddle.zeros([routing.num_experts, 1000], "int32")
    calls = {
        "plain": lambda: plain_ops(scores, bias, routing, histogram),
        "topk": lambda: paddle.topk(scores, routing.top_k),
        "read": in_numpy.max,
    }
    for method in METHODS:
        assert_same_integers(routing_of(shape, method), bias, scores)
        # One each, so that none runs long enough to remind us that it has no callback.
        one, two, long = (balancer_of(routing_of(shape, method), bias) for _ in range(3))
        calls[method] = on_threads(1, one, scores)
        calls[f"{method}, two threads"] = on_threads(2, two, scores)
        calls[f"{method}, ten times"] = on_threads(1, long, ten_times)
    seconds = best_seconds(calls, rounds)
    megabytes = {name: extra_megabytes(calls[name]) for name in WEIGHED if sys.platform == "linux"}
    return Measured(routing, kind, seconds, megabytes)


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def speed_row(measured: Measured) -> list[str]:
    target = SPEEDUP_OVER_PLAIN[measured.routing.num_experts]
    return [
        *measured.label(),
        *(f"{measured.seconds[name] * 1e3:.2f}" for name in (*METHODS, "plain", "topk", "read")),
        measured.ratio("plain", "margin", target),
        measured.ratio("plain", "k3", target / 2),
        *(measured.ratio("topk", method, SPEEDUP_OVER_TOPK) for method in METHODS),
    ]


def scaling_row(measured: Measured) -> list[str]:
    return [
        *measured.label(),
        *(measured.ratio(m, f"{m}, two threads", SPEEDUP_OF_TWO_THREADS) for m in METHODS),
        *(measured.ratio(f"{m}, ten times", m, most=SLOWDOWN_AT_TEN_TIMES) for m in METHODS),
    ]


def memory_row(measured: Measured) -> list[str]:
    return [shape_label(measured.routing), *(f"{mb:.1f}" for mb in measured.megabytes.values())]


def paths_row(shape: tuple[int, ...], tokens: int, rounds: int) -> list[str]:
    """`margin` through the C call on each instruction set, and through our own plain ops."""
    routing, (scores, bias) = routing_of(shape), inputs(shape, "balanced", tokens)
    counts, indices = Counts.zeros(routing), paddle.empty([tokens, routing.top_k], "int64")
    tensors = {"scores": scores, "bias": bias, "indices": indices, **counts._asdict()}
    fields = {name: tensor.data_ptr() for name, tensor in tensors.items()} | {"tokens": tokens}
    library, calls = native.library_for(scores.place), {}
    for name in library.instruction_sets():
        args = RouteArgs.of(routing, "float32", instruction_set=INSTRUCTION_SETS[name], **fields)
        calls[name] = functools.partial(library.route, args)
    fallback = {"plain": lambda: plain.route(scores, bias, routing, None, counts, None)}
    seconds = best_seconds(fallback, 2) | best_seconds(calls, rounds)
    return [shape_label(routing), *(f"{each * 1e3:.2f}" for each in seconds.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    paddle.set_device("cpu")
    place = paddle.zeros([1]).place
    paddle.base.core.set_num_threads(1)
    kernel = describe(routing_of(BENCHMARK_SHAPES[0]), "float32", place)
    print(f"{options.tokens:,} tokens of float32, Paddle {paddle.__version__}, {kernel}")
    results = [
        measure(shape, kind, options.tokens, options.rounds)
        for shape in BENCHMARK_SHAPES
        for kind in ("balanced", "skewed")
    ]
    first = ["E, k", "Scores"]
    times = ["`margin` ms", "`k3` ms", "Plain ops ms", "`topk` ms", "One read ms"]
    ratios = [f"{other} / `{method}`" for other in ("Plain", "`topk`") for method in METHODS]
    print_table("One thread", first + times + ratios, map(speed_row, results))
    scalings = ("Two threads' speed", "Ten times the tokens' time")
    ratios = [f"{scaling}, `{method}`" for scaling in scalings for method in METHODS]
    print_table("Scaling", first + ratios, map(scaling_row, results))
    print_table("Extra memory, MB", ["E, k", *WEIGHED], map(memory_row, results[::2]))
    paths = ["Our plain ops", *native.library_for(place).instruction_sets()]
    rows = (paths_row(shape, options.tokens, options.rounds) for shape in BENCHMARK_SHAPES)
    print_table("Each path, ms", ["E, k", *paths], rows)


if __name__ == "__main__":
    main()
