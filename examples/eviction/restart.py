"""Trains on three CPU workers, and goes on without the one that is evicted.

    python examples/eviction/restart.py FOLDER

All workers are on this host, so it drops ranks. On a cluster, drop the verdict's `exclude_hosts`.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")
ON_THE_CPU = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
MOST_LAUNCHES = 3


def launch(folder, workers):
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"]
    launcher += [f"--nproc_per_node={len(workers)}", f"--log_dir={folder / 'logs'}"]
    command = [*launcher, TRAIN, folder, *workers]
    return subprocess.run(command, env=os.environ | ON_THE_CPU, timeout=600).returncode


def run(folder, workers):
    verdict = folder / "verdict.json"
    for _ in range(MOST_LAUNCHES):
        verdict.unlink(missing_ok=True)
        code = launch(folder, workers)
        if not verdict.exists():
            return code
        bad = json.loads(verdict.read_text())["exclude_ranks"]
        workers = [worker for rank, worker in enumerate(workers) if rank not in bad]
        print(f"restarting on {' and '.join(workers)}", flush=True)
    return code


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(run(Path(sys.argv[1]), ["a", "b", "c"]))
