"""The examples, and the real Trainer on two real ranks."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support.launch import launch

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"


def assert_balance_improves(output, tokens):
    max_vios = [float(value) for value in re.findall(rf"{tokens} tokens, MaxVio (\S+)", output)]
    assert len(max_vios) == 20 and max_vios[0] > 1.5 and np.mean(max_vios[-5:]) < 0.5


@pytest.mark.slow
def test_the_own_loop_example(capsys):
    runpy.run_path(str(EXAMPLES / "own_loop.py"), run_name="__main__")
    assert_balance_improves(capsys.readouterr().out, 1024)


@pytest.mark.slow
def test_the_two_ranks_example(tmp_path):
    run = launch(str(EXAMPLES / "two_ranks.py"), ranks=2, cwd=tmp_path, timeout=300)
    assert_balance_improves(run.logs[0], 2048)
    first, second = (re.search(r"bias: .*", log)[0] for log in run.logs)
    assert first == second


@pytest.mark.slow
def test_the_trainer_on_two_data_parallel_ranks(tmp_path):
    script = HERE / "train_on_two_ranks.py"
    launch(str(script), str(tmp_path), ranks=2, cwd=tmp_path, timeout=600, gloo_patches=True)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second and len(first) == 2
    for result in first.values():
        assert (result["local_tokens"], result["tokens"]) == ([512, 512], [1024, 1024])
        assert result["max_vio"][0] > 1 and np.mean(result["max_vio"][-4:]) < 0.4
