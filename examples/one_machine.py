"""The command and environment that keep paddle.distributed.launch on this machine."""

import functools
import importlib.metadata
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# A cluster's settings would override our arguments, and send the ranks to other machines.
_CLUSTER_SETTINGS = re.compile("PADDLE_(?!QB_)|POD_|MASTER_|DISTRIBUTED_|FLAGS_FIXED_PORT")


@functools.cache
def gpu_count():
    if not any(importlib.metadata.distributions(name="paddlepaddle-gpu")):
        return 0
    ask = "import paddle; print(paddle.device.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", ask]).split()[-1])


def launcher(ranks, log_dir):
    """It writes the whole environment into `log_dir`, so that folder must not last."""
    options = {"host": "127.0.0.1", "nnodes": 1, "nproc_per_node": ranks, "log_dir": log_dir}
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "paddle.distributed.launch", *flags]


def rank_environment(backend, ranks, ports):
    """`backend` is "nccl", "gloo", or None for one plain process. `ports` is a range."""
    env = {key: value for key, value in os.environ.items() if not _CLUSTER_SETTINGS.match(key)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if backend:
        loopback = socket.if_indextoname(1)
        env |= {"PADDLE_DISTRI_BACKEND": backend, "PORT_RANGE": f"{ports[0]}:{ports[-1]}"}
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if backend == "gloo" and gpu_count():
        # Hide the GPUs, which are too few; the launcher still wants a label for each rank.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(["-1"] * ranks)
    return env
