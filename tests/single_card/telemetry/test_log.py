import os
import re
import subprocess
import sys

import numpy as np
import paddle
import pytest

from paddle_qb.log import get_logger, print_rank_0, step_line, warn_once


@pytest.fixture(params=[None, 0, 3])
def rank(request, monkeypatch):
    monkeypatch.delenv("PADDLE_TRAINER_ID", raising=False)
    if request.param is not None:
        monkeypatch.setenv("PADDLE_TRAINER_ID", str(request.param))
    return request.param or 0


def test_lines_carry_time_rank_and_role(rank, capsys):
    get_logger("actor", all_ranks=True).info("%d%% done", 50)
    line = rf"\[\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d\] \[rank {rank}\] \[actor\] INFO: 50% done\n"
    assert re.fullmatch(line, capsys.readouterr().err)


def test_by_default_rank_0_alone_speaks(rank, capsys):
    get_logger("actor").info("logged")
    print_rank_0("printed", 1, sep="-")
    out, err = capsys.readouterr()
    assert (out, err.count("logged")) == (("printed-1\n", 1) if rank == 0 else ("", 0))


def test_warnings_appear_once(rank, our_warnings):
    for _ in range(2):
        warn_once("job", "100%s of the job")
        warn_once("mine", "this rank", this_rank=True)
    assert our_warnings() == ["100%s of the job"] * (rank == 0) + ["this rank"]


def test_a_line_is_flushed_and_not_repeated_by_the_root_logger():
    script = (
        "import logging, os; from paddle_qb.log import *; logging.basicConfig();"
        "get_logger().warning('ours'); logging.warning('theirs'); print_rank_0('printed');"
        "os._exit(0)"
    )
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert (run.stderr.count("ours"), run.stderr.count("theirs"), run.stdout) == (1, 1, "printed\n")


def test_step_line():
    assert step_line(3, {"loss": 1.2}) == "step:3 - loss:1.2"
    metrics = {
        "loss": paddle.to_tensor([1.2]),
        "lr": np.float32(3e-5),
        "tokens": 123456789,
        "idle": 0,
        "name": "left out",
        "load": np.ones(4),
    }
    assert step_line(3, metrics) == "step:3 - loss:1.2 - lr:3e-05 - tokens:123456789 - idle:0"
