"""The examples that need no framework."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support.launch import launch

EXAMPLES = Path(__file__).parents[3] / "examples"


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
