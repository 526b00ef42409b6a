"""Runs job.yaml under paddle.distributed.launch."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from examples.one_machine import gpu_count, launcher, rank_environment

HERE = Path(__file__).resolve().parent

# Below the ports that Linux hands out by itself: Paddle picks one long before it binds it.
_PORTS = range(10000, 20000)


def run_job(settings, ranks):
    """Yields rank 0's lines. `settings` override job.yaml, and its `output_dir` gets all logs."""
    output = Path(settings["output_dir"])
    output.mkdir(parents=True, exist_ok=True)
    job = [HERE / "rank.py", HERE / "job.yaml"]
    job += [f"{name}={json.dumps(value, default=str)}" for name, value in settings.items()]
    env = rank_environment("nccl" if gpu_count() >= ranks else "gloo", ranks, _PORTS)
    with tempfile.TemporaryDirectory() as logs:
        with subprocess.Popen(
            [*launcher(ranks, logs), *job],
            env=env | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            try:
                yield from process.stdout
            except BaseException:
                process.terminate()  # It stops its ranks, which are in sessions of their own.
                process.communicate()
                raise
        for log in Path(logs).glob("workerlog.*"):
            shutil.copy(log, output)
    if process.returncode:
        raise RuntimeError(f"the job failed: see {output}/workerlog.*")
