"""What each rank runs for tools/bench_remedies.py. Sleeps stand in for the work."""

import contextlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from paddle_qb.stragglers.plan.schedule import StageTimes, one_f_one_b, predict
from paddle_qb.stragglers.remedies import replan, reshape_schedule
from tests.support import gloo

FORWARD, BACKWARD, DELAY = 0.02, 0.04, 0.03
STEPS, WIDTH = 5, 8


class Sleep(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, hidden: paddle.Tensor, slowness: float) -> paddle.Tensor:
        context.slowness = slowness
        time.sleep(FORWARD * slowness)
        return hidden.clone()

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        time.sleep(BACKWARD * context.slowness)
        return gradient


class Work(paddle.nn.Linear):
    def __init__(self, slowness: float = 1):
        super().__init__(WIDTH, WIDTH)
        self.slowness = slowness

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return Sleep.apply(super().forward(hidden), self.slowness)


def timed(work: Callable[[], Any]) -> list[float]:
    work()
    seconds = []
    for _ in range(STEPS):
        dist.barrier()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def report(what: str, predicted: float, step: Callable[[], Any]) -> None:
    print(f"\nrow {json.dumps([what, predicted, timed(step)])}")


def redeal(total: int = 32) -> None:
    dist.init_parallel_env()
    slowness = [2, 1, 1, 1]
    model = paddle.DataParallel(Work(slowness[dist.get_rank()]))
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())

    def micro_batch(last: bool = False) -> None:
        with contextlib.nullcontext() if last else model.no_sync():
            (model(paddle.ones([1, WIDTH])).mean() * 4 / total).backward()

    def step(count: int) -> None:
        for index in range(count):
            micro_batch(last=index == count - 1)
        optimizer.step()
        optimizer.clear_grad()

    def sleeps(counts: tuple[int, ...]) -> float:
        return (FORWARD + BACKWARD) * max(n * s for n, s in zip(counts, slowness, strict=True))

    even = (total // 4,) * 4
    report(f"even: {list(even)}", sleeps(even), lambda: step(total // 4))
    share = replan(statistics.median(timed(micro_batch)), micro_batches=total)
    deals = (deal for deal in itertools.product(range(total), repeat=4) if sum(deal) == total)
    what = f"re-dealt: {share.now.micro_batches}"
    report(what, min(map(sleeps, deals)), lambda: step(len(share.micro_batches)))


def delayed(transfer: Callable[..., Any]) -> Callable[..., Any]:
    """The real transfer, after which both ends stay busy for the link's delay."""

    def slowly(*arguments: Any) -> Any:
        task = transfer(*arguments)
        time.sleep(DELAY)
        return task

    return slowly


def reshape(count: int = 8) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2}
    gloo.avoid_missing_collectives(strategy)
    strategy.pipeline_configs = {"accumulate_steps": count, "micro_batch_size": 1}
    fleet.init(is_collective=True, strategy=strategy)
    layer = PipelineLayer([Work(), Work()], num_stages=2, loss_fn=paddle.nn.MSELoss())
    model = fleet.distributed_model(layer)
    sgd = fleet.distributed_optimizer(paddle.optimizer.SGD(0.01, parameters=model.parameters()))
    dist.isend, dist.irecv = delayed(dist.isend), delayed(dist.irecv)

    def step() -> None:
        model.train_batch([paddle.ones([count, WIDTH])] * 2, sgd)

    figures = {"forward": [FORWARD] * 2, "backward": [BACKWARD] * 2, "link_delays": [DELAY]}
    usual = predict(one_f_one_b(2, count), StageTimes(**figures), overlap=False)
    report("Paddle's 1F1B", usual.seconds, step)
    for overlap, room in ((False, 4), (True, 2), (True, 4)):
        schedule = reshape_schedule(model, **figures, max_in_flight=room, overlap=overlap)
        what = f"`overlap={overlap}, max_in_flight={room}`: warm-ups {schedule.warm_ups}"
        report(what, schedule.seconds, step)


if __name__ == "__main__":
    {"redeal": redeal, "reshape": reshape}[sys.argv[1]]()
    dist.barrier()
