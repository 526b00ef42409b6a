"""`paddle-qb train` when all goes well."""

import re
import sys

import numpy as np
import pytest

from paddle_qb.demo.checkpoint import read_checkpoint
from paddle_qb.demo.config import BALANCE_RULES
from paddle_qb.telemetry.run_log import read_records
from tests.single_card.demo.tiny import checkpoints, contents, logged_losses, train, write_inputs

BIAS = "model/layers.0.moe.router.balancer.bias"


def test_it_shows_the_kernel_and_the_result(tmp_path, capsys):
    assert train(tmp_path / "run", "--config", write_inputs(tmp_path), "--steps", 5) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^kernel:  \w+", printed, re.MULTILINE)
    assert "times the mean load with margin." in printed
    assert [path.stem for path in checkpoints(tmp_path / "run")] == ["step-000004", "step-000005"]


def test_checkpoints_do_not_make_an_unbroken_run_look_resumed(tmp_path):
    train(tmp_path / "run", "--config", write_inputs(tmp_path))
    assert len({each["attempt"] for each in read_records(tmp_path / "run", ["balance"])}) == 1


def test_on_a_terminal_a_bar_shows_the_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train(tmp_path / "run", "--config", write_inputs(tmp_path), "--steps", 3)
    assert re.search(r"3/3 .*loss \d\.\d+, MaxVio \d\.\d+", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize("balance", BALANCE_RULES)
def test_a_resumed_run_ends_as_an_unbroken_one_bit_for_bit(tmp_path, balance):
    config = write_inputs(tmp_path, balance=balance, jitter=True)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, "--config", config)
    train(broken, "--config", config, "--steps", 3)
    train(broken, "--resume", "--steps", 8)
    assert checkpoints(broken)[-1].read_bytes() == checkpoints(whole)[-1].read_bytes()
    assert logged_losses(broken) == logged_losses(whole)
    assert [step for step, _ in logged_losses(whole)] == list(range(1, 9))
    assert max(record["step"] for record in read_records(broken, ["loads"])) >= 6
    assert read_checkpoint(checkpoints(whole)[-1]).arrays[BIAS].any() == (balance != "none")


def test_sign_moves_each_bias_by_its_rate_against_the_load(tmp_path):
    config = write_inputs(tmp_path, balance="sign", sign_rate=0.25, steps=3)
    train(tmp_path / "run", "--config", config)
    arrays = read_checkpoint(checkpoints(tmp_path / "run")[-1]).arrays
    fair_share = 8 * 8 * 2 / 4
    expected = 0.25 * np.sign(fair_share - arrays["recent_loads"][:, 0]).sum(0)
    assert arrays[BIAS].tolist() == expected.tolist()


def test_resuming_a_finished_run_only_repeats_its_result(tmp_path, capsys):
    train(tmp_path / "run", "--config", write_inputs(tmp_path, steps=2))
    result, before = capsys.readouterr().out.splitlines()[-3:], contents(tmp_path)
    assert train(tmp_path / "run", "--resume") == 0
    assert capsys.readouterr().out.splitlines()[-3:] == result
    assert contents(tmp_path) == before


def test_a_resume_follows_an_edit_of_the_runs_config(tmp_path):
    train(tmp_path / "run", "--config", write_inputs(tmp_path, steps=1))
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("\nsteps: 1", "\nsteps: 2"))
    train(tmp_path / "run", "--resume")
    assert checkpoints(tmp_path / "run")[-1].stem == "step-000002"


@pytest.mark.parametrize("score", ["softmax", "sqrt-softplus"])
def test_the_smallest_settings_train(tmp_path, score):
    ones = ["expert_size", "top_k", "sequence_length", "batch_size", "warmup_steps", "steps"]
    config = write_inputs(tmp_path, **dict.fromkeys(ones, 1), num_experts=2, score=score)
    assert train(tmp_path / "run", "--config", config) == 0
    assert np.isfinite(read_checkpoint(checkpoints(tmp_path / "run")[-1]).held_out_loss)


@pytest.mark.slow
def test_on_the_built_in_text_it_learns_and_balancing_shows(tmp_path, capsys):
    config = write_inputs(
        tmp_path,
        text=None,
        steps=60,
        num_experts=8,
        batch_size=128,
        checkpoint_every=60,
        log_every=1,
    )
    train(tmp_path / "none", "--config", config, "--balance", "none")
    train(tmp_path / "margin", "--config", config, "--compare", tmp_path / "none")
    gain, _, none, margin, sentence = capsys.readouterr().out.splitlines()[-5:]
    assert gain.startswith("If expert-parallel: The busiest of 4 EP ranks")
    assert [none.split()[0], margin.split()[0]] == ["none", "margin"]
    assert float(margin.split()[2]) < float(none.split()[2]) / 2
    assert float(margin.split()[-1]) < logged_losses(tmp_path / "margin")[0][1] - 0.5
    assert re.search(r"without balancing, and [\d.]+ times with margin\.$", sentence)
