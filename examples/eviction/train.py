"""Data-parallel training that evicts a slow worker. restart.py launches it.

Each rank plays one of the workers named on the command line. Sleep stands in for their work.
"""

import sys
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_qb as qb
from paddle_qb.stragglers.remedies import evict

STEPS, GLOBAL_BATCH = 72, 12
SLOW_WORKER, SLOW_FROM_STEP = "b", 10


def new_model():
    paddle.seed(0)
    model = paddle.nn.Linear(8, 1)
    return model, paddle.optimizer.Adam(0.01, parameters=model.parameters())


def loss_of(model, step, rank=0, ranks=1):
    """A step's samples are the same, however many ranks share them."""
    samples = np.random.default_rng(step).normal(size=(GLOBAL_BATCH, 8)).astype("float32")
    inputs = paddle.to_tensor(samples[rank::ranks])
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def train(folder, worker):
    model, optimizer = new_model()
    checkpoint, done = folder / "checkpoint.pdparams", 0
    if checkpoint.exists():
        state = paddle.load(str(checkpoint))
        model.set_state_dict(state["model"])
        optimizer.set_state_dict(state["optimizer"])
        done = state["step"]
        print(f"going on after step {done}")

    def save(step):
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            paddle.save(state, f"{checkpoint}.partial")
            Path(f"{checkpoint}.partial").replace(checkpoint)
        return checkpoint

    replica = paddle.DataParallel(model)
    stragglers = qb.StragglerCallback(every=4)
    evict(stragglers, folder, save=save, slowdown=2, lasting=0.5)
    for step in range(done + 1, STEPS + 1):
        time.sleep(0.1 if worker == SLOW_WORKER and step >= SLOW_FROM_STEP else 0.02)
        loss_of(replica, step, dist.get_rank(), dist.get_world_size()).backward()
        optimizer.step()
        optimizer.clear_grad()
        stragglers.step(model, step=step)
    stragglers.close()
    save(STEPS)


if __name__ == "__main__":
    dist.init_parallel_env()
    train(Path(sys.argv[1]), worker=sys.argv[2:][dist.get_rank()])
