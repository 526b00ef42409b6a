"""Launched on two ranks by test_job_logs.py. From step ONSET on, rank 1 is delayed in each job."""

import sys
import time
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle import profiler

from tests.support.families import tiny_model
from tests.support.formers import make_trainer

STEPS, ONSET = 32, 18


def trainer_job(folder):
    """The delay is four times a normal step, however fast the machine is."""
    model, moments = tiny_model("deepseek"), []

    def delay(*_):
        moments.append(time.perf_counter())
        if len(moments) >= ONSET and dist.get_rank() == 1:
            time.sleep(4 * (moments[ONSET - 1] - moments[4]) / (ONSET - 5))

    model.register_forward_pre_hook(delay)
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 1, "disable_tqdm": False}
    make_trainer(model, folder, logging_steps=1, **settings).train()


class Work(paddle.nn.Linear):
    seconds = 0.02

    def forward(self, hidden):
        time.sleep(self.seconds)
        return super().forward(hidden).mean()


def profiled_job(folder, *, wrapped):
    """The gradients are summed by DataParallel, or else by the loop itself."""
    layer = Work(8, 8)
    model = paddle.DataParallel(layer) if wrapped else layer
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    name = None if wrapped else f"rank{dist.get_rank()}"
    with profiler.Profiler(on_trace_ready=profiler.export_chrome_tracing(str(folder), name)) as on:
        for step in range(STEPS):
            layer.seconds = 0.15 if step >= ONSET and dist.get_rank() == 1 else Work.seconds
            model(paddle.ones([2, 8])).backward()
            if not wrapped:
                dist.all_reduce(layer.weight.grad)
            optimizer.step()
            optimizer.clear_grad()
            on.step()


if __name__ == "__main__":
    trainer_job(Path("trainer"))
    profiled_job(Path(sys.argv[1], "DataParallel"), wrapped=True)
    profiled_job(Path(sys.argv[1], "own all-reduce"), wrapped=False)
    dist.barrier()
