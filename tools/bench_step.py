"""What the end of a step costs: Paddle ops, launches and Python time, and time on two ranks.

python tools/bench_step.py [--layers 92]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paddle
import paddle.distributed as dist

import paddle_qb as qb
from paddle_qb.kernels.abi import Library
from tests.support.fleet_router import hidden_states, make_router
from tests.support.launch import launch
from tests.support.scores import Gate
from tests.support.update_cases import STAGES

EXPERTS, TOP_K, TOKENS = 896, 16, 8192
KINDS = [(owner, method) for owner in ("own", "attached") for method in ("margin", "k3")]


def small_step(owner: str, method: str, layers: int) -> Callable[[], float]:
    """With 8 experts the kernels have next to no work, so what is left is Python time."""
    if owner == "own":
        model = [qb.QuantileRouter(16, 8, 2, method=method) for _ in range(layers)]
    else:
        model = [make_router(qb_n_bins=256) for _ in range(layers)]
        qb.attach(model, method=method)
    callback, hidden = qb.QuantileBalancingCallback(log_every=10**9), hidden_states(16)

    def seconds() -> float:
        for router in model:
            router(hidden)
        print("BEGIN", file=sys.stderr, flush=True)
        start = time.perf_counter()
        callback.step(model)
        taken = time.perf_counter() - start
        print("END", file=sys.stderr, flush=True)
        return taken

    seconds()
    return seconds


def count_ops(layers: int) -> list[int]:
    """Of each kind's second step. Paddle prints each op that it dispatches, if told at import."""
    command = [sys.executable, __file__, "--layers", str(layers), "--two-steps-each"]
    environment = os.environ | {"GLOG_vmodule": "api=6"}
    log = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stderr
    return [text.count("API kernel key") for text in re.findall(r"BEGIN(.*?)END", log, re.S)[1::2]]


def python_costs(layers: int, repeats: int) -> None:
    print("| Routers | Paddle ops | Launches | ms | ms in NumPy |\n|---|---|---|---|---|")
    for (owner, method), ops in zip(KINDS, count_ops(layers), strict=True):
        with mock.patch("sys.stderr"):
            step = small_step(owner, method, layers)
            with mock.patch.object(
                Library, "call", autospec=True, side_effect=Library.call
            ) as call:
                step()
            launches = sum(each.args[1] in STAGES for each in call.call_args_list)
            native = min(step() for _ in range(repeats))
            with mock.patch.dict(os.environ, PADDLE_QB_KERNEL="plain"):
                plain = min(step() for _ in range(3))
        print(
            f"| {owner}, `{method}` | {ops} | {launches} | {native * 1e3:.2f} | {plain * 1e3:.1f} |"
        )


def loop_over_layers(balancers: list[qb.Balancer]) -> None:
    """The published rule in plain ops, with one all-reduce a layer and no device sync."""
    for balancer in balancers:
        histogram = balancer.counts.histogram.astype("int64")
        dist.all_reduce(histogram)
        running = histogram.cumsum(1)
        bins = histogram.shape[1]
        target = (running[:, -1:] * TOP_K // EXPERTS).clip(min=1)
        at = (running <= target).sum(1, keepdim=True).clip(max=bins - 1)
        inside = paddle.index_sample(histogram, at).astype("float64")
        before = paddle.index_sample(running, at).astype("float64") - inside
        fraction = ((target.astype("float64") - before) / inside.clip(min=1)).clip(0, 1)
        low, high = paddle.stack([balancer.bias.min() - 1, balancer.bias.max() + 1]).astype(
            "float64"
        )
        bias = (low + (at.astype("float64") + fraction) * (high - low) / bins).astype("float32")
        paddle.assign((bias - bias.mean()).flatten(), balancer.bias)
        balancer.counts.clear()


class Contender:
    def __init__(self, name: str, method: str, layers: int, *, loop: bool = False) -> None:
        self.name = name
        self.balancers = [qb.Balancer(EXPERTS, TOP_K, method=method) for _ in range(layers)]
        self.end_step = loop_over_layers if loop else qb.QuantileBalancingCallback().step
        self.sample = qb.Balancer(EXPERTS, TOP_K, method=method)
        self.sample(paddle.to_tensor(Gate(EXPERTS, dist.get_rank()).scores(TOKENS)))
        self.seconds: list[float] = []
        self.messages: list[int] = []

    def run(self) -> None:
        for balancer in self.balancers:
            balancer.bias.zero_()
            for source, target in zip(self.sample.counts, balancer.counts, strict=True):
                if source is not None:
                    paddle.assign(source, target)
        self.messages.clear()
        all_reduce = dist.all_reduce

        def weighed(tensor: paddle.Tensor, **options: object) -> None:
            self.messages.append(tensor.size * tensor.element_size())
            all_reduce(tensor, **options)

        wait_for_all()
        start = time.perf_counter()
        with mock.patch.object(dist, "all_reduce", weighed):
            self.end_step(self.balancers)
        wait_for_all()
        self.seconds.append(time.perf_counter() - start)


def wait_for_all() -> None:
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    dist.barrier()


def on_two_ranks(layers: int, repeats: int) -> None:
    dist.init_parallel_env()
    loop, *_ = contenders = [
        Contender("loop over layers, whole `k3` histograms", "k3", layers, loop=True),
        Contender("`k3`", "k3", layers),
        Contender("`margin`", "margin", layers),
    ]
    for _ in range(1 + repeats):  # in turns, so that a busy moment hits all alike
        for contender in contenders:
            contender.run()
    assert paddle.allclose(loop.balancers[0].bias, contenders[1].balancers[0].bias, atol=1e-6)
    print("| End of step | All-reduces | MB | ms | Times fewer bytes | Times faster |")
    print("|---|---|---|---|---|---|")
    for each in contenders:
        seconds, loop_seconds = (statistics.median(one.seconds[1:]) for one in (each, loop))
        sent = sum(each.messages)
        print(
            f"| {each.name} | {len(each.messages)} | {sent / 1e6:.1f} | {seconds * 1e3:.0f} "
            f"| {sum(loop.messages) / sent:.1f} | {loop_seconds / seconds:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=92)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--two-steps-each", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.two_steps_each:
        for kind in KINDS:
            small_step(*kind, arguments.layers)()
    elif dist.get_world_size() > 1:
        on_two_ranks(arguments.layers, arguments.repeats)
    else:
        python_costs(arguments.layers, 3 * arguments.repeats)
        print()
        log = launch(str(Path(__file__).resolve()), *sys.argv[1:], ranks=2).logs[0]
        print(*(line for line in log.splitlines() if line.startswith("|")), sep="\n")


if __name__ == "__main__":
    main()
