import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_qb.cli import main
from paddle_qb.doctor import installation
from paddle_qb.kernels import toolchain
from tests.support.launch import launch


@pytest.mark.slow
def test_it_names_the_versions_and_tests_the_kernel(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"Paddle {paddle.__version__}" in text
    assert "kernel: native" in text
    assert "equal to plain ops in 18 of 18 checks" in text


def test_it_says_why_plain_ops_run(capsys, monkeypatch):
    monkeypatch.setenv("PADDLE_QB_KERNEL", "plain")
    assert main(["doctor"]) == 0
    assert "kernel: plain ops (PADDLE_QB_KERNEL=plain)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("driver", "advice"),
    [((11, 8), "cannot launch"), ((12, 2), "its PTX"), ((12, 6), None), (None, None)],
)
def test_it_notices_an_nvcc_newer_than_the_driver(monkeypatch, driver, advice):
    monkeypatch.setattr(toolchain, "build_record", lambda _: {"compiler": "release 12.6, V12.6.85"})
    monkeypatch.setattr(installation, "_driver_release", lambda: driver)
    notes = [line for line in installation.cuda_library() if "newer than the driver" in line]
    assert [advice in note for note in notes] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [("mp=2", "needs 2 ranks"), ("tp=1", "'tp=1'"), ("mp=0", "'mp=0'"), ("cp=2", "fleet needs")],
)
def test_a_wrong_layout_is_one_line(capsys, layout, cause):
    assert main(["doctor", "--layout", layout]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_checkpoint_decides_the_exit_code(tmp_path):
    path, name = tmp_path / "model.safetensors", "layers.0.mlp.gate.e_score_correction_bias"
    (tmp_path / "config.json").write_text('{"model_type": "glm4_moe"}')
    for bias, code in [([0.1, -0.1], 0), ([0, 0], 1)]:
        save_file({name: np.array(bias, "f4")}, path)
        assert main(["doctor", str(path)]) == code
    assert main(["doctor", str(tmp_path / "absent")]) == 2


@pytest.mark.slow
def test_under_a_launch_it_starts_the_layout():
    arguments = "-m", "paddle_qb", "doctor", "--layout", "mp=2", "--sequence-parallel"
    for log in launch(*arguments, ranks=2, gloo_patches=True).logs:
        assert "  summed: mp [0, 1]: the router's input is sequence-parallel" in log
        assert "a trial sum over 2 ranks was exact" in log
