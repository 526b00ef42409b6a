"""Time the end of a step on two ranks, beside a loop that reduces each layer's whole histogram."""

import argparse
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paddle
import paddle.distributed as dist

import paddle_qb as qb
from tests.support.launch import launch
from tests.support.scores import Gate

EXPERTS, TOP_K, TOKENS = 896, 16, 8192


def loop_over_layers(balancers: list[qb.Balancer]) -> None:
    """The published rule in plain ops, with one all-reduce a layer and no host sync."""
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
        low, high = balancer._bin_range().astype("float64")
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


def measure(layers: int, repeats: int) -> None:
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
    arguments = parser.parse_args()
    if dist.get_world_size() > 1:
        measure(arguments.layers, arguments.repeats)
    else:
        log = launch(str(Path(__file__).resolve()), *sys.argv[1:], ranks=2).logs[0]
        print(*(line for line in log.splitlines() if line.startswith("|")), sep="\n")


if __name__ == "__main__":
    main()
