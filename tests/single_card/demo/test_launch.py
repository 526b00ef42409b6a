import pytest

from tests.single_card.demo.tiny import checkpoints, write_inputs
from tests.support.launch import launch


@pytest.mark.slow
def test_the_command_runs_under_the_launcher_and_rank_0_speaks(tmp_path):
    options = ["--out", tmp_path / "run", "--config", write_inputs(tmp_path)]
    logs = launch("-m", "paddle_qb", "train", *options, ranks=2).logs
    assert "ranks:   2, data-parallel" in logs[0]
    assert ["starved experts" in log for log in logs] == [True, False]
    assert checkpoints(tmp_path / "run")[-1].stem == "step-000008"
