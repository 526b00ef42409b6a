"""Times the router beside what it replaces: the whole of it, its Python time, and the choosing.

python tools/bench.py [router] [gate] [python] [choosing] [paths] [--tokens 8192] [--rounds 7]
python tools/bench.py router --torch PYTHON    also PyTorch's router, from that interpreter

Each time is the best of several rounds, and each round runs every contender, so that a busy spell
on the machine does not fall on one of them alone. Each figure that misses its target is starred.
"""

import argparse
import ctypes
import functools
import itertools
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paddle
import paddle.nn.functional as F

import paddle_qb as qb
from paddle_qb.kernels import native
from paddle_qb.kernels.abi import INSTRUCTION_SETS, Library
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.dispatch import describe
from paddle_qb.kernels.plain import PlainRouter
from paddle_qb.kernels.routing import CONTROL_PERIOD, Routing, Weighting
from tests.support.cases import BENCHMARK_SHAPES, METHODS, Case, label_of, routing_of
from tests.support.fleet_router import StandInRouter, make_router
from tests.support.library_calls import Call

SPEEDUP_OVER_BARE = 8
SPEEDUP_OVER_TORCH = 4  # eager or compiled, whichever is faster
MOST_PERCENT_FOR_CONTROL = 10
ATTACHED, BARE = "An attached PaddleFleet router", "A gate and the bare router"
MOST_ADDITIONS = {"`Balancer`": 6, ATTACHED: 18}  # `QuantileRouter` must take fewer than BARE
SPEEDUP_OVER_PLAIN = {64: 20, 256: 30, 896: 50}  # for `margin`; `k3` needs half
SPEEDUP_OVER_TOPK = 7
SPEEDUP_OF_TWO_THREADS = 1.6
SLOWDOWN_AT_TEN_TIMES = 11
PR_SET_THP_DISABLE = 41

SIGMOID, SOFTMAX = Weighting("sigmoid", renormalize=True, scale=2.5), Weighting("softmax")
Calls = dict[str, Callable[[], object]]


def bare_router(logits: paddle.Tensor, top_k: int, weighting: Weighting) -> paddle.Tensor:
    """The fewest Paddle ops from logits to weights: no bias, no groups and no counts."""
    weights, _ = getattr(F, weighting.score)(logits).topk(top_k)
    if weighting.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights if weighting.scale == 1 else weights * weighting.scale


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


class TorchRouter:
    """tools/bench_torch.py in a process of its own."""

    def __init__(self, python: str) -> None:
        command = [python, Path(__file__).with_name("bench_torch.py")]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.version = self._answer()

    def seconds(self, tokens: int, routing: Routing, weighting: Weighting, mode: str) -> float:
        request = {name: getattr(weighting, name) for name in ("score", "renormalize", "scale")}
        request |= {"tokens": tokens, "experts": routing.num_experts, "top_k": routing.top_k}
        print(json.dumps(request | {"mode": mode}), file=self._process.stdin, flush=True)
        return float(self._answer())

    def _answer(self) -> str:
        return self._process.stdout.readline().strip() or sys.exit("PyTorch's process has failed")


def balancer_of(routing: Routing, bias: paddle.Tensor | None = None) -> qb.Balancer:
    options = {name: getattr(routing, name) for name in ("method", "num_groups", "top_groups")}
    balancer = qb.Balancer(routing.num_experts, routing.top_k, **options)
    balancer.routed_layer.counter.has_callback = True  # as in a job
    if bias is not None:
        paddle.assign(bias, balancer.bias)
    return balancer


def in_control_step(balancer: qb.Balancer) -> qb.Balancer:
    """The benchmarks never end a step, so a balancer stays in the step that it is set to."""
    balancer.steps.fill_(CONTROL_PERIOD - 1)
    return balancer


def over_all_steps(usual: float, in_control_step: float) -> float:
    return ((CONTROL_PERIOD - 1) * usual + in_control_step) / CONTROL_PERIOD


def best_seconds(
    calls: Calls, rounds: int, clock: Callable[[], float] = time.process_time
) -> dict[str, float]:
    best = dict.fromkeys(calls, math.inf)
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        best[name] = min(best[name], mean_seconds(call, clock))
    return best


def mean_seconds(call: Callable, clock: Callable[[], float]) -> float:
    """Over at least 20 ms: the best of many short calls would be luckier than one long call."""
    start, calls = clock(), 0
    while (elapsed := clock() - start) < 0.02 or not calls:
        call()
        calls += 1
    return elapsed / calls


def extra_megabytes(call: Callable) -> float:
    """How far a call lifts the peak of resident memory, by Linux and glibc."""

    def peak_bytes() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # or memory that was freed earlier would hide it
    libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or huge pages would round it up to 2 MB
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    call()
    libc.prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)
    return (peak_bytes() - before) / 1e6


def figure(value: float, least: float = 0, most: float = math.inf, unit: str = "x") -> str:
    return f"{value:.{1 if value > 3 else 2}f}{unit}" + ("" if least <= value <= most else " \\*")


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def router_row(
    shape: tuple[int, ...],
    weighting: Weighting,
    tokens: int,
    rounds: int,
    torch: TorchRouter | None,
) -> list[str]:
    """What `QuantileRouter` does after its gate, and its gradient, beside the bare routers."""
    routing = routing_of(shape)
    logits, upstream = paddle.randn([tokens, routing.num_experts]), paddle.randn([tokens, shape[1]])
    logits.stop_gradient = False
    usual, controlled = balancer_of(routing), in_control_step(balancer_of(routing))
    forward = {
        "usual": lambda: usual.routed_layer.route(logits, weighting)[0],
        "controlled": lambda: controlled.routed_layer.route(logits, weighting)[0],
        "bare": lambda: bare_router(logits, routing.top_k, weighting),
    }
    both = {
        name: lambda call=call: paddle.grad(call(), logits, upstream)
        for name, call in forward.items()
    }
    best: dict[str, float] = {}
    for _ in range(rounds):
        seconds = best_seconds(both, 1)
        for mode in ("eager", "compiled") if torch else ():
            seconds[mode] = torch.seconds(tokens, routing, weighting, mode)
        best = {name: min(each, best.get(name, math.inf)) for name, each in seconds.items()}
    ours = over_all_steps(best["usual"], best["controlled"])
    cells = [label_of(routing), weighting.score + ", renormalised" * weighting.renormalize]
    cells += [f"{ours * 1e3:.2f}", f"{best['bare'] * 1e3:.1f}"]
    cells.append(figure(best["bare"] / ours, SPEEDUP_OVER_BARE))
    if torch:
        peers = best["eager"], best["compiled"]
        cells += [f"{each * 1e3:.1f}" for each in peers]
        cells.append(figure(min(peers) / ours, SPEEDUP_OVER_TORCH))
    cells.append(figure(100 * (ours / best["usual"] - 1), -math.inf, MOST_PERCENT_FOR_CONTROL, "%"))
    return cells + [f"{extra_megabytes(forward[name]):.1f}" for name in ("controlled", "bare")]


def whole_router(tokens: int, rounds: int, torch: TorchRouter | None = None) -> None:
    header = ["E, k", "Scores", "ms", "Paddle's bare router", "Faster"]
    header += [f"PyTorch {torch.version}", "Compiled", "Faster"] if torch else []
    rows = (
        router_row(shape, weighting, tokens, rounds, torch)
        for weighting in (SIGMOID, SOFTMAX)
        for shape in BENCHMARK_SHAPES
    )
    title = "The whole router, forward and backward, one thread"
    print_table(title, [*header, "The control adds", "Forward MB", "Bare"], rows)


def with_the_gate(tokens: int, rounds: int) -> None:
    """The gate's matmul is the same for both routers, and on a CPU it takes most of the time."""

    def row(width: int, experts: int, top_k: int) -> list[str]:
        router = qb.QuantileRouter(width, experts, top_k, renormalize=True, scale=2.5)
        router.balancer.routed_layer.counter.has_callback = True
        hidden, upstream = paddle.randn([tokens, width]), paddle.randn([tokens, top_k])
        hidden.stop_gradient = False
        leaves = [hidden, router.gate.weight]
        calls = {
            "ours": lambda: paddle.grad(router(hidden)[0], leaves, upstream),
            "bare": lambda: paddle.grad(
                bare_router(router.gate(hidden), top_k, SIGMOID), leaves, upstream
            ),
        }
        ours, bare = best_seconds(calls, rounds).values()
        times = [f"{each * 1e3:.0f}" for each in (ours, bare)]
        return [f"{width}, {experts}, {top_k}", *times, figure(bare / ours)]

    header = ["Width, E, k", "`QuantileRouter` ms", BARE, "Faster"]
    rows = (row(*shape) for shape in [(2048, 64, 8), (7168, 256, 8)])
    print_table("With the gate's matmul, forward and backward, one thread", header, rows)


class OnlyChoosing(StandInRouter):
    """A PaddleFleet router with nothing in its pass but the method that `attach` replaces."""

    def forward(self, scores: paddle.Tensor, valid: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        return self._call_topk_method(self.topk_method, scores, 8, 1, 1, valid_mask=valid)


def fleets_choice(
    scores: paddle.Tensor, bias: paddle.Tensor, routing: Routing, histogram: paddle.Tensor
) -> paddle.Tensor:
    """What that method does in PaddleFleet, but for masking the padding."""
    return scores.take_along_axis(plain_ops(scores.detach(), bias, routing, histogram), 1)


def small_calls() -> tuple[Calls, Callable[[], None]]:
    """Calls on four tokens, which are all Python time; and the end of their step."""
    hidden, mask, balancer = paddle.rand([4, 64]), paddle.arange(4) < 3, qb.Balancer(64, 8)
    router = qb.QuantileRouter(64, 64, 8, renormalize=True, scale=2.5)
    gate, histogram = paddle.nn.Linear(64, 64, bias_attr=False), paddle.zeros([64, 1000], "int32")
    sizes = {"n_routed_experts": 64, "num_experts_per_tok": 8}
    attached, valid = make_router(stand_in=OnlyChoosing, **sizes), mask.unsqueeze(1)
    qb.attach(attached)
    scores = hidden.detach()
    scores.stop_gradient = False
    calls = {
        "An addition": lambda: hidden + hidden,
        "`Balancer`": lambda: balancer(hidden),
        "`Balancer`, with a mask": lambda: balancer(hidden, mask),
        ATTACHED: lambda: attached(scores, valid),
        "PaddleFleet's ops for the same": functools.partial(
            fleets_choice, scores, balancer.bias, balancer.routing, histogram
        ),
        "`QuantileRouter`": lambda: router(hidden),
        "`QuantileRouter`, with a mask": lambda: router(hidden, mask),
        BARE: lambda: bare_router(gate(hidden), 8, SIGMOID),
    }
    step = functools.partial(qb.QuantileBalancingCallback().step, [balancer, router, attached])
    for call in calls.values():
        call()
    step()
    return calls, step


def mark_each_call() -> None:
    for call in small_calls()[0].values():
        print("BEGIN", file=sys.stderr, flush=True)
        call()
        print("END", file=sys.stderr, flush=True)


def count_ops() -> list[int]:
    """Paddle prints each op that it dispatches, if told at import. `empty` launches nothing."""
    command, environment = [sys.executable, __file__, "--mark-calls"], {"GLOG_vmodule": "api=6"}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    done.check_returncode()
    texts = re.findall(r"BEGIN(.*?)END", done.stderr, re.S)
    return [text.count("API kernel key") - text.count("empty API kernel key") for text in texts]


def python_time(tokens: int, rounds: int) -> None:
    (calls, step), repeats = small_calls(), 20
    best = dict.fromkeys(calls, math.inf)
    for _ in range(20 * rounds):
        for name, call in calls.items():
            call()  # The one before has taken its place in the caches.
            start = time.thread_time()  # On a busy machine, the longer calls would be preempted.
            for _ in range(repeats):
                call()
            best[name] = min(best[name], (time.thread_time() - start) / repeats)
        step()
    additions = {name: each / best["An addition"] for name, each in best.items()}
    rows, most = [], MOST_ADDITIONS | {"`QuantileRouter`": additions[BARE]}
    for (name, call), ops in zip(calls.items(), count_ops(), strict=True):
        with mock.patch.object(Library, "call", autospec=True, side_effect=Library.call) as ours:
            call()
        cost = figure(additions[name], 0, most.get(name, math.inf), "")
        rows.append([name, str(ops), str(ours.call_count), f"{best[name] * 1e6:.1f}", cost])
    print_table("Python time", ["Call", "Paddle ops", "Kernel calls", "us", "In additions"], rows)


def on_threads(threads: int, balancer: qb.Balancer, scores: paddle.Tensor) -> Callable:
    def call() -> paddle.Tensor:
        os.environ["PADDLE_QB_THREADS"] = str(threads)
        return balancer(scores)

    return call


def assert_same_integers(routing: Routing, bias: paddle.Tensor, scores: paddle.Tensor) -> None:
    one, two = balancer_of(routing, bias), balancer_of(routing, bias)
    indices = on_threads(2, two, scores)(), on_threads(1, one, scores)()
    for first, second in (indices, *zip(one.counts, two.counts, strict=True)):
        assert first is None or (first.numpy() == second.numpy()).all()
    assert int(one.counts.load.sum()) == len(scores) * routing.top_k


def choosing_row(shape: tuple[int, ...], kind: str, tokens: int, rounds: int) -> list[str]:
    routing = routing_of(shape)
    given = Case(routing, kind, tokens).inputs()
    scores, bias = paddle.to_tensor(given.scores), paddle.to_tensor(given.bias)
    histogram = paddle.zeros([routing.num_experts, 1000], "int32")
    calls = {
        "plain": lambda: plain_ops(scores, bias, routing, histogram),
        "topk": lambda: paddle.topk(scores, routing.top_k),
        "two threads": on_threads(2, balancer_of(routing, bias), scores),
        "controlled": on_threads(1, in_control_step(balancer_of(routing, bias)), scores),
        "ten times": on_threads(1, balancer_of(routing, bias), scores.tile([10, 1])),
    }
    for method in METHODS:
        assert_same_integers(routing_of(shape, method), bias, scores)
        calls[method] = on_threads(1, balancer_of(routing_of(shape, method), bias), scores)
    seconds = best_seconds(calls, rounds, time.perf_counter)
    usual = seconds["margin"]
    seconds["margin"] = over_all_steps(usual, seconds["controlled"])
    ours, target = seconds["margin"], SPEEDUP_OVER_PLAIN[routing.num_experts]
    return [
        label_of(routing),
        kind,
        *(f"{seconds[method] * 1e3:.2f}" for method in METHODS),
        figure(seconds["plain"] / ours, target),
        figure(seconds["plain"] / seconds["k3"], target / 2),
        figure(seconds["topk"] / ours, SPEEDUP_OVER_TOPK),
        figure(usual / seconds["two threads"], SPEEDUP_OF_TWO_THREADS),
        figure(seconds["ten times"] / usual, most=SLOWDOWN_AT_TEN_TIMES),
    ]


def choosing(tokens: int, rounds: int) -> None:
    header = ["E, k", "Scores", "`margin` ms", "`k3` ms", "PaddleFleet's ops / `margin`", "/ `k3`"]
    header += ["`topk` / `margin`", "Two threads' speed", "Ten times the tokens' time"]
    both = itertools.product(BENCHMARK_SHAPES, ("balanced", "skewed"))
    print_table("A `Balancer` call", header, (choosing_row(*each, tokens, rounds) for each in both))


def paths_row(library: Library, shape: tuple[int, ...], tokens: int, rounds: int) -> list[str]:
    case = Case(routing_of(shape), "skewed", tokens, weighting=SIGMOID)
    given, counts = case.inputs(), Counts.zeros(case.routing)
    inputs = paddle.to_tensor(given.scores), paddle.to_tensor(given.bias)
    fallback = {"plain": lambda: PlainRouter(case.routing, SIGMOID, counts).route(*inputs)}
    calls = {
        name: Call(library, case, instruction_set=INSTRUCTION_SETS[name]).forward
        for name in library.instruction_sets()
    }
    seconds = best_seconds(fallback, 1) | best_seconds(calls, rounds)
    return [label_of(case.routing), *(f"{each * 1e3:.2f}" for each in seconds.values())]


def paths(tokens: int, rounds: int) -> None:
    library = native.library_for(paddle.zeros([1]).place)
    header = ["E, k", "Our plain ops", *library.instruction_sets()]
    rows = (paths_row(library, shape, tokens, rounds) for shape in BENCHMARK_SHAPES)
    print_table("Each path from logits to weights, ms", header, rows)


TABLES = {
    "router": whole_router,
    "gate": with_the_gate,
    "python": python_time,
    "choosing": choosing,
    "paths": paths,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; by default all")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--mark-calls", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}")
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(1)
    os.environ["PADDLE_QB_THREADS"] = "1"
    if options.mark_calls:
        return mark_each_call()
    kernel = describe(routing_of(BENCHMARK_SHAPES[0]), "float32", paddle.CPUPlace())
    print(f"{options.tokens:,} tokens of float32, Paddle {paddle.__version__}, {kernel}")
    torch = TorchRouter(options.torch) if options.torch else None
    tables = TABLES | {"router": functools.partial(whole_router, torch=torch)}
    for name in options.tables or tables:
        os.environ["PADDLE_QB_THREADS"] = "1"
        tables[name](options.tokens, options.rounds)
    return None


if __name__ == "__main__":
    main()
