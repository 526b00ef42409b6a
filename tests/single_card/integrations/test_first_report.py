"""The README's observe line in a real Trainer, for 40 steps, and then the advice as printed."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

import paddle_qb as qb
from paddle_qb.cli import main
from tests.single_card.integrations.test_install_pace import trained
from tests.support.families import tiny_model
from tests.support.formers import make_trainer, unbalance

pytestmark = pytest.mark.slow


@pytest.fixture
def first_screen(tmp_path, monkeypatch, capsys):
    def train_and_report(model, **options):
        settings = {"max_steps": 40, "logging_steps": 500, "per_device_train_batch_size": 4}
        trainer = make_trainer(model, tmp_path / "out", learning_rate=1e-5, **settings)
        qb.install(trainer, log_dir="run", **options)
        trainer.train()
        capsys.readouterr()
        assert main(["report", "run"]) == 0
        return capsys.readouterr().out.partition("\n\nDetails")[0]

    monkeypatch.chdir(tmp_path)
    return train_and_report


def test_a_trained_model_is_told_to_place_with_a_command_that_helps_as_promised(
    first_screen, capsys
):
    words = first_screen(trained(unbalance(tiny_model("qwen3"))), observe=True)
    (gain,) = re.findall(r"Next: place the experts .* for (\d+%) less", words)
    (pasted,) = re.findall(r"paddle-qb (place .*)", words)
    assert main(shlex.split(pasted)) == 0
    assert f"{gain} less" in capsys.readouterr().out
    assert Path("placement.json").is_file()


def test_fresh_weights_are_told_to_balance_with_settings_that_do(first_screen):
    words = first_screen(unbalance(tiny_model()), observe=True)
    assert "Next: balance" in words
    settings = yaml.safe_load("\n".join(re.findall(r"\w+: (?:true|false)", words)))
    after = first_screen(unbalance(tiny_model()), **settings)
    assert "Unbalanced" not in after
    before, now = (float(re.search(r"MaxVio +(\S+)", each)[1]) for each in (words, after))
    assert now < before / 2
