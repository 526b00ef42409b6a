"""A run stored by the first release. Every later one must resume it: never regenerate the files."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from paddle_qb.demo.checkpoint import read_checkpoint
from paddle_qb.demo.config import Config, read_config
from paddle_qb.demo.training import Training
from tests.single_card.demo.tiny import checkpoints, logged_losses, train

STORED = Path(__file__).parents[2] / "fixtures/format_1/train"


def test_the_config_and_the_checkpoint_open():
    config = Config(**read_config(STORED / "config.yaml"))
    checkpoint = read_checkpoint(checkpoints(STORED)[0])
    assert (config.num_experts, config.top_k, checkpoint.step) == (4, 2, 6)
    assert checkpoint.config == dataclasses.replace(config, text="text.txt")


def resumed_losses(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert train(run, "--resume", "--steps", 9) == 0
    return dict(logged_losses(run))


def test_it_resumes_with_its_weights_and_its_bias(tmp_path):
    losses = resumed_losses(tmp_path)
    assert list(losses) == [7, 8, 9] and losses[7] == pytest.approx(3.191342, abs=1e-5)


def test_its_optimizer_goes_on_as_it_did_then(tmp_path, monkeypatch):
    """The losses are release 0.1's. The bias is held, since each release has its own rule."""
    restore = Training.restore

    def restore_and_freeze(training, checkpoint):
        restore(training, checkpoint)
        for balancer in training.balancers:
            balancer.frozen = True

    monkeypatch.setattr(Training, "restore", restore_and_freeze)
    then = {7: 3.191342, 8: 3.262192, 9: 3.265355}
    assert resumed_losses(tmp_path) == pytest.approx(then, abs=1e-4)
