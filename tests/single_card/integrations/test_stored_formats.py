"""The settings file and the estimator's state. Files of format 1 must open for good."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from paddle_qb.callbacks.settings import read_install_settings
from tests.support.fleet_router import bias_of, hidden_states, make_router

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1"


def attached_model():
    model = paddle.nn.LayerDict({"gate": make_router()})
    qb.attach(model)
    return model


def test_settings_of_format_1_open():
    assert read_install_settings(FORMAT_1 / "paddle_qb.yaml") == {
        "method": "k3",
        "num_bins": 500,
        "freeze_at_step": 9000,
        "log_dir": "runs/balance",
        "log_every": 20,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("place_every: 50", "place_every needs `place: true`"),
        ("place: true\nplace_every: 0", "place_every"),
        ("format: 2\nnew_thing: 1", "format 2 needs a newer paddle_qb"),
        ("log-every: 5", "did you mean log_every"),
        ("method: sign", "method must be margin or k3"),
        ("method: [k3]", "method must be margin or k3"),
        ("log_every: 0", "log_every must be a whole number from 1"),
        ("freeze_at_step: yes", "freeze_at_step must be a whole number"),
        ("num_bins: 100", "num_bins needs `method: k3`"),
        ("format: '2'", "format 2 needs a newer paddle_qb"),
        ("log_every: '2.5'", "log_every must be a whole number"),
        ("observe: maybe", "observe must be true or false"),
        ("shadow: true", "shadow needs `observe: true`"),
        ("observe: true\nbalance: true", "balance and observe cannot both be true"),
        ("max_rerouted: 5", "max_rerouted must be a share"),
        ("expert_parallel: 0", "expert_parallel must be a whole number from 1"),
        ("log_dir: 3", "log_dir must be a folder's path"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(text, cause, tmp_path):
    (tmp_path / "ours.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"ours.yaml: .*{cause}"):
        read_install_settings(tmp_path / "ours.yaml")


def test_quoted_values_are_read(tmp_path):
    text = 'format: "1"\nlog_every: "20"\nmax_rerouted: 1e-2\nobserve: "false"\nstragglers: yes'
    (tmp_path / "ours.yaml").write_text(text)
    settings = read_install_settings(tmp_path / "ours.yaml")
    assert settings == {"log_every": 20, "max_rerouted": 0.01, "observe": False, "stragglers": True}
    assert type(settings["log_every"]) is int


def test_live_placement_can_be_asked_for(tmp_path):
    (tmp_path / "ours.yaml").write_text("place: true\nplace_every: 200")
    assert read_install_settings(tmp_path / "ours.yaml") == {"place": True, "place_every": 200}


def test_a_tilde_in_log_dir_is_the_home_folder(tmp_path):
    (tmp_path / "ours.yaml").write_text("log_dir: ~/runs")
    assert Path(read_install_settings(tmp_path / "ours.yaml")["log_dir"]) == Path.home() / "runs"


def test_a_state_of_format_1_opens():
    model = attached_model()
    qb.QuantileBalancingCallback().load_state(model, FORMAT_1)
    state = routed_layers(model)["gate"].estimator.state
    assert (state["gain"].item(), state["steps"].item()) == (0.375, 120)
    assert state["last_error"].tolist() == [0.25, -0.125, 0, 0.5, -0.5, -0.25, 0.0625, 0.0625]
    assert state["drift"].tolist() == [-0.03125, 0.03125, 0, 0, 0, 0, 0, 0]


def test_a_loop_of_ones_own_resumes_bit_for_bit(tmp_path):
    def train(model, seeds):
        for seed in seeds:
            model["gate"](hidden_states(64, seed))
            callback.step(model)

    callback, unbroken, resumed = qb.QuantileBalancingCallback(), attached_model(), attached_model()
    train(unbroken, range(6))
    callback.save_state(unbroken, tmp_path)
    resumed.set_state_dict({key: value.numpy() for key, value in unbroken.state_dict().items()})
    callback.load_state(resumed, tmp_path)
    for model in unbroken, resumed:
        train(model, range(6, 9))
    np.testing.assert_array_equal(bias_of(resumed["gate"]), bias_of(unbroken["gate"]))


def state_with(**changes):
    layer = {"gain": [1.0], "steps": [1], "last_error": [0.0] * 8, "drift": [0.0] * 8} | changes
    return json.dumps({"format": 1, "stages": [{"gate": layer}]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2}', "format 2 needs a newer paddle_qb"),
        (state_with()[:40], "line 1"),
        ("[]", "not an estimator's state"),
        (state_with(gain=[float("nan")]), "malformed"),
        (state_with(last_error=[[0.0]] * 8), "malformed"),
        (state_with(drift=[0.0]), "malformed"),
        (state_with(steps=[1 << 70]), "too large"),
    ],
)
def test_a_broken_state_is_refused_with_a_way_out(text, cause, tmp_path):
    (tmp_path / "paddle_qb_state.json").write_text(text)
    with pytest.raises(ValueError, match=f"{cause}.*Without the file"):
        qb.QuantileBalancingCallback().load_state(attached_model(), tmp_path)


def test_a_state_with_other_experts_is_refused(tmp_path):
    (tmp_path / "paddle_qb_state.json").write_text(state_with(last_error=[0.0], drift=[0.0]))
    with pytest.raises(ValueError, match="1 experts for gate, and the model has 8"):
        qb.QuantileBalancingCallback().load_state(attached_model(), tmp_path)


def test_a_layer_finds_its_state_after_the_pipeline_was_split_anew(tmp_path):
    saved, model = json.loads(state_with(gain=[0.5])), attached_model()
    saved["stages"].insert(0, {})
    (tmp_path / "paddle_qb_state.json").write_text(json.dumps(saved))
    qb.QuantileBalancingCallback().load_state(model, tmp_path)
    assert routed_layers(model)["gate"].estimator.state["gain"].item() == 0.5


def test_save_state_makes_its_folder(tmp_path):
    qb.QuantileBalancingCallback().save_state(attached_model(), tmp_path / "new")
    assert (tmp_path / "new" / "paddle_qb_state.json").exists()


def test_the_state_waits_for_a_checkpoint_that_is_written_in_the_background(tmp_path):
    model, callback, folder = (
        attached_model(),
        qb.QuantileBalancingCallback(),
        tmp_path / "checkpoint-1",
    )
    callback.step(model)
    callback.on_save(
        SimpleNamespace(output_dir=tmp_path), SimpleNamespace(global_step=1), model=model
    )
    assert not folder.exists()
    folder.mkdir()
    callback.on_optimizer_end(model=model)
    assert json.loads((folder / "paddle_qb_state.json").read_text())["stages"][0]["gate"][
        "steps"
    ] == [1]
