"""Launched by test_eviction_launches.py: `hang.py FOLDER HOW RANK` hangs that rank in step 6."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import paddle
import paddle.distributed as dist

import paddle_qb as qb
from paddle_qb.stragglers.remedies import evict
from tests.support.sleeping_model import SleepingModel, train

folder, how, bad_rank = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])


def load_data(step):
    if (step, dist.get_rank()) == (6, bad_rank):
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if how == "holding the GIL":
            ctypes.PyDLL(None).sleep(600)
        time.sleep(600)


def note(event):
    with (folder / "events").open("a") as events:
        print(event, file=events)


def hook(verdict):
    time.sleep(0.5)  # No rank may exit meanwhile.
    note(f"hook {verdict['exclude_ranks']}")


if dist.get_world_size() > 1:
    dist.init_parallel_env()
stragglers = qb.StragglerCallback(every=2)
evict(stragglers, folder, save=lambda step: note("save"), hook=hook, heartbeat_timeout=1)
train(paddle.DataParallel(SleepingModel(work=0)), stragglers, 10, load_data)
