"""A training job lives in other people's environments, so it must import little."""

import re
import subprocess
import sys

import pytest

from tests.support.launch import ROOT

A_JOB = """
import sys, tempfile
import paddle, paddle.distributed.fleet
before = set(sys.modules)
import paddle_qb as qb
from paddle_qb.callbacks import install_from_yaml
qb.attach, qb.install, qb.replay_routes
with tempfile.TemporaryDirectory() as folder:
    router = qb.QuantileRouter(8, 8, 2)
    balancing = qb.QuantileBalancingCallback(log_dir=folder, log_every=1, expert_parallel=2)
    stragglers = qb.StragglerCallback(log_dir=folder, balancing=balancing)
    for _ in range(2):
        router(paddle.randn([16, 8]))[0].sum().backward()
        balancing.step(router)
        stragglers.step(router)
    balancing.close(), stragglers.close()
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


@pytest.mark.slow
def test_a_training_job_loads_none_of_the_commands_libraries():
    done = subprocess.run([sys.executable, "-c", A_JOB], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.splitlines()[-1].split())
    assert "paddle_qb" in loaded
    assert not loaded & {
        "ml_dtypes",
        "plotly",
        "pyarrow",
        "safetensors",
        "tqdm",
    }


def test_paddles_private_modules_are_used_in_one_place():
    private = re.compile(r"paddle\.base\b|_C_ops")
    users = [
        path.name for path in ROOT.glob("paddle_qb/**/*.py") if private.search(path.read_text())
    ]
    assert users == ["_compat.py"]
