"""A run stored by the first release. Every later one must resume it: never regenerate the files."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from paddle_qb.demo.checkpoint import read_checkpoint
from paddle_qb.demo.config import Config, read_config
from tests.single_card.demo.tiny import checkpoints, logged_losses, train

STORED = Path(__file__).parents[2] / "fixtures/format_1/train"


def test_the_config_and_the_checkpoint_open():
    config = Config(**read_config(STORED / "config.yaml"))
    checkpoint = read_checkpoint(checkpoints(STORED)[0])
    assert (config.num_experts, config.top_k, checkpoint.step) == (4, 2, 6)
    assert checkpoint.config == dataclasses.replace(config, text="text.txt")


def test_it_goes_on_as_it_did_then(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert train(run, "--resume", "--steps", 9) == 0
    losses = dict(logged_losses(run))
    assert losses[7] == pytest.approx(3.191342, abs=1e-5)  # the weights and the bias
    assert losses == pytest.approx({7: 3.191, 8: 3.281, 9: 3.311}, abs=2e-3)  # and the optimizer
