"""Tiny models in the real PaddleFormers Trainer."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml

import paddle_qb as qb
from examples.tiny_paddleformers import training_settings
from paddle_qb.balance.discovery import routed_layers
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.stragglers import diagnose
from paddle_qb.telemetry import read_records
from tests.single_card.report.contents import said
from tests.support.balancing import state_bytes
from tests.support.families import model_class, tiny_model
from tests.support.fleet_router import make_router
from tests.support.formers import (
    FAMILIES,
    RECOMPUTE,
    History,
    biases,
    chosen_experts,
    gates,
    make_trainer,
    sign_rule,
    unbalance,
)

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("family", FAMILIES)
EXAMPLES = Path(__file__).parents[3] / "examples"
SAVING = {"save_strategy": "steps", "save_steps": 4}


def visualdl_scalars(folder, tag):
    from visualdl import LogReader

    (file,) = folder.rglob("vdlrecords.*.log")
    return [record.value for record in LogReader(file_path=str(file)).get_data("scalar", tag)]


@each_family
def test_max_vio_falls_and_reaches_visualdl(family, tmp_path):
    trainer = make_trainer(
        unbalance(tiny_model(family, **RECOMPUTE)),
        tmp_path,
        callbacks=[sign_rule(0.001)],
        gradient_accumulation_steps=2,
        evaluation_strategy="steps",
        eval_steps=3,
        report_to="visualdl",
        logging_dir=str(tmp_path / "visualdl"),
    )
    callback = qb.install(trainer, log_dir=tmp_path / "log", log_every=1)
    trainer.train()

    max_vio, busiest, idlest = (
        visualdl_scalars(tmp_path, f"train/moe_{name}")
        for name in ("max_vio", "max_load", "min_load")
    )
    assert len(max_vio) == 12 and max_vio[0] > 1.5 and np.mean(max_vio[-4:]) < 0.4
    assert (busiest[-1], idlest[-1]) == (np.max(callback.stats.load), np.min(callback.stats.load))
    # Neither recompute nor an evaluation adds to a step's 2 x 8 x 32 tokens.
    np.testing.assert_allclose(np.array(busiest) / (np.array(max_vio) + 1), 512 * 2 / 8, rtol=1e-6)
    logged = [record["values"] for record in read_records(tmp_path / "log", ["metrics"])]
    assert [each["loss"] for each in logged if "loss" in each] == pytest.approx(
        trainer.history["loss"], rel=1e-4
    )


@each_family
def test_a_resume_goes_on_bit_for_bit(family, tmp_path, fleet_for_resuming):
    def train(name, resume=None):
        trainer = make_trainer(
            unbalance(tiny_model(family)), tmp_path / name, max_steps=7, **SAVING
        )
        qb.install(trainer)
        trainer.train(resume)
        return state_bytes(trainer.model)

    unbroken = train("first")
    moved = shutil.move(tmp_path / "first" / "checkpoint-4", tmp_path / "elsewhere")
    assert train("second", str(moved)) == unbroken
    (moved / "paddle_qb_state.json").unlink()
    assert train("third", str(moved)) != unbroken  # The file is optional, and it does matter.


def test_a_checkpoint_passes_from_the_framework_to_us_and_back(tmp_path, fleet_for_resuming):
    keys, loads, checkpoint = [], [], None
    for steps, is_ours in (4, False), (12, True), (16, False):
        model = unbalance(tiny_model())
        trainer = make_trainer(
            model, tmp_path, callbacks=[sign_rule(0.001)], max_steps=steps, **SAVING
        )
        if is_ours:
            qb.install(trainer, balance=True)
        trainer.train(checkpoint)
        checkpoint = str(tmp_path / f"checkpoint-{steps}")
        keys.append(list(model.state_dict()))
        loads.append(max(np.bincount(layer.ravel()).max() for layer in chosen_experts(model)))
    assert keys[0] == keys[1] == keys[2]
    before, with_us, after = np.array(loads) / (16 * 32 * 2 / 8) - 1
    assert before > 1.5 and with_us < 0.5 and after < 0.6


@pytest.mark.parametrize(
    ("trainable", "bias_moves"),
    [(None, False), ([".*gate.weight"], False), ([".*gate.weight", ".*correction_bias"], True)],
)
def test_a_reloaded_adapter_picks_the_same_experts(trainable, bias_moves, tmp_path):
    base = unbalance(tiny_model())
    from paddleformers.peft import LoRAConfig, LoRAModel

    for gate in gates(base):
        gate.e_score_correction_bias.set_value(paddle.linspace(-0.6, 0.1, 8))
    before = biases(base)
    base.save_pretrained(str(tmp_path / "base"))
    model = LoRAModel(
        base, LoRAConfig(target_modules=[".*o_proj"], r=2, trainable_modules=trainable)
    )
    model.mark_only_lora_as_trainable()
    trainer = make_trainer(model, tmp_path, max_steps=3)
    qb.install(trainer, balance=True)
    if trainable and not bias_moves:
        with pytest.raises(ValueError, match=r"would not save its bias.*trainable_modules"):
            trainer.train()
        trainer = make_trainer(model, tmp_path, max_steps=3)
        qb.install(trainer)
    trainer.train()
    model.save_pretrained(str(tmp_path / "adapter"), save_checkpoint_format="unified_checkpoint")

    reloaded = LoRAModel.from_pretrained(
        model_class("deepseek").from_pretrained(str(tmp_path / "base"), fuse_rms_norm=False),
        str(tmp_path / "adapter"),
    )
    assert (biases(base) != before).any() == bias_moves
    np.testing.assert_array_equal(biases(reloaded.model), biases(base))
    qb.detach(base)  # The framework rounds differently, which decides near-ties.
    np.testing.assert_array_equal(chosen_experts(reloaded.model), chosen_experts(base))


def test_training_only_the_mtp_head_moves_only_its_bias(tmp_path):
    model = unbalance(tiny_model(num_nextn_predict_layers=1))
    for name, tensor in model.state_dict().items():  # as the framework's `train_mtp_only` does
        tensor.stop_gradient = not name.startswith("model.layers.2.")
    trainer = make_trainer(model, tmp_path, max_steps=2)
    callback = qb.install(trainer)
    trainer.train()
    assert biases(model).any(1).tolist() == [False, False, True]
    assert callback.stats.tokens.tolist() == [8 * 31] * 3


def test_freeze_training_freezes_the_bias_too(tmp_path):
    model = unbalance(tiny_model())
    trainer = make_trainer(model, tmp_path, freeze_training=True, max_steps=2)
    qb.install(trainer)
    trainer.train()
    assert not biases(model).any() and trainer.history["moe_max_vio"][-1] > 1


def test_the_peak_of_an_interval_is_logged_beside_its_last_step(tmp_path):
    class Spike(TrainerHooks):
        def on_step_begin(self, args, state, control, model, **_):
            bias = gates(model)[0].e_score_correction_bias
            bias.set_value(paddle.eye(8)[0] * 9.0 if state.global_step == 4 else paddle.zeros([8]))

    model = tiny_model()
    trainer = make_trainer(model, tmp_path, callbacks=[Spike()], max_steps=9, logging_steps=3)
    qb.install(trainer, observe=True)
    trainer.train()
    peaks = trainer.history["moe_max_vio_peak"]
    assert peaks[1] == 3.0 and max(peaks[0], peaks[2], *trainer.history["moe_max_vio"]) < 2
    assert not any("/" in key for key in trainer.history.logs[0])


def test_a_known_second_writer_stops_the_job_by_name(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, callbacks=[sign_rule(0.001)])
    qb.attach(trainer.model)
    trainer.add_callback(qb.QuantileBalancingCallback())
    with pytest.raises(ValueError, match="MoECorrectionBiasAdjustCallback is also registered"):
        trainer.train()


def test_install_also_replaces_a_bias_callback_that_is_added_later(tmp_path):
    trainer, rule = make_trainer(tiny_model(), tmp_path, max_steps=1), sign_rule(0.001)
    qb.install(trainer)
    trainer.add_callback(rule)
    trainer.train()
    assert rule not in trainer.callback_handler.callbacks


def test_an_unknown_second_writer_stops_the_job(tmp_path):
    class Meddler(TrainerHooks):
        def on_step_end(self, *_, model, **__):
            gates(model)[1].e_score_correction_bias.add_(paddle.full([8], 1e-3))

    trainer = make_trainer(tiny_model(), tmp_path, callbacks=[Meddler()], max_steps=5)
    qb.install(trainer)
    with pytest.raises(ValueError, match=r"changed the bias of model\.layers\.1\.mlp\.gate"):
        trainer.train()


def test_a_callback_added_by_hand_reaches_the_reporters_too(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, max_steps=2)
    qb.attach(trainer.model)
    trainer.add_callback(qb.QuantileBalancingCallback())
    trainer.train()
    assert len(trainer.history["moe_max_vio"]) == 2


def test_installing_twice_leaves_one_callback_and_the_attached_method(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, max_steps=1)
    first, second = qb.install(trainer, method="k3"), qb.install(trainer)
    trainer.train()
    assert first.stats is None and second.stats.updated.all()
    assert vars(gates(trainer.model)[0])["_qb_adapter"].layer.routing.method == "k3"


def test_install_refuses_what_is_no_trainer():
    with pytest.raises(ValueError, match="expected a PaddleFormers or PaddleFleet Trainer"):
        qb.install(paddle.nn.Linear(2, 2))


@pytest.fixture
def parse_job(tmp_path, monkeypatch):
    """Reads a job's YAML file as `paddleformers-cli train` does, with our settings beside it."""
    model_class("deepseek")
    from paddleformers.cli.hparams import get_train_args
    from paddleformers.trainer import trainer

    monkeypatch.setattr(trainer, "DEFAULT_CALLBACKS", trainer.DEFAULT_CALLBACKS.copy())
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(EXAMPLES / "from_yaml", tmp_path / "from_yaml")

    def parse(our_settings=None, **changes):
        if our_settings:
            (folder / "paddle_qb.yaml").write_text(our_settings)
        job = training_settings(tmp_path, custom_register_path=str(folder / "register.py"))
        job |= changes
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        monkeypatch.setattr(sys, "argv", ["paddleformers-cli", "train", str(tmp_path / "job.yaml")])
        return get_train_args()[-1]

    return parse


def test_one_line_of_yaml_balances_a_job(parse_job, tmp_path):
    parse_job()  # A second reading must not install twice.
    trainer = make_trainer(
        unbalance(tiny_model("glm")), tmp_path, callbacks=[sign_rule(0.001)], arguments=parse_job()
    )
    trainer.train()
    assert trainer.history["moe_max_vio"][0] > 1
    assert np.mean(trainer.history["moe_max_vio"][-4:]) < 0.5


@pytest.mark.parametrize("family", ["deepseek", "glm-v", "ernie"])
@pytest.mark.parametrize("job", ["fresh", "trained", "trained, with balance"])
def test_a_yaml_job_at_the_default_rate_goes_by_its_weights(family, job, parse_job, tmp_path):
    arguments = parse_job(f"balance: {'balance' in job}", max_steps=1)
    model = unbalance(tiny_model(family))
    for name, weight in model.named_parameters():
        if "layernorm" in name and job != "fresh":
            weight.set_value(paddle.linspace(0.9, 1.1, weight.shape[0]))
    make_trainer(model, tmp_path, arguments=arguments).train()
    moved = [x.numpy().any() for key, x in model.state_dict().items() if "corr" in key]
    assert moved == [job != "trained"] * 2


def test_quantile_balancing_in_a_yaml_job_needs_no_rate(parse_job, tmp_path):
    model = tiny_model(first_k_dense_replace=2)
    model.router = make_router()
    make_trainer(model, tmp_path, arguments=parse_job())
    assert not routed_layers(model)["router"].bias.stays()


def test_yaml_switches_on_observing_each_layers_values_and_stragglers(parse_job, tmp_path):
    ours = "observe: true\nexpert_parallel: 4\nreport_layers: true\nstragglers: true\n"
    arguments = parse_job(ours + 'log_dir: "{output_dir}/log"', max_steps=4, logging_steps=2)
    trainer = make_trainer(unbalance(tiny_model("qwen3")), tmp_path, arguments=arguments)
    trainer.train()
    logs = trainer.history.logs[-1]
    for key in "moe_max_vio", "moe_max_vio_peak", "moe_rank_peak":
        each_layer = [logs[f"{key}/model.layers.{number}.mlp.gate"] for number in range(2)]
        assert logs[key] == max(each_layer) > min(each_layer) > 1
    assert diagnose(tmp_path / "log").timings.steps.tolist() == [2, 3, 4]
    assert list(read_records(tmp_path / "log", ["balance"]))


def test_the_whole_job_in_from_yaml(tmp_path, monkeypatch):
    model_class("deepseek")
    from paddleformers.trainer import trainer

    history = History()
    monkeypatch.setattr(trainer, "DEFAULT_CALLBACKS", [*trainer.DEFAULT_CALLBACKS, history])
    shutil.copytree(EXAMPLES / "from_yaml", tmp_path / "examples/from_yaml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["from_yaml", "max_steps=10", "logging_steps=1"])
    runpy.run_module("examples.from_yaml", run_name="__main__")
    assert history["loss"][-1] < history["loss"][0] - 0.5
    assert history["moe_max_vio"][-1] < history["moe_max_vio"][0] / 2
    assert list(read_records(tmp_path / "runs/from_yaml/paddle_qb", ["balance"]))


def test_a_failed_install_stops_the_job(parse_job, tmp_path):
    with pytest.raises(RuntimeError, match="did you mean method"):
        parse_job("metod: k3")
    arguments = parse_job("method: k3")
    with pytest.raises(ValueError, match="found no router"):
        make_trainer(tiny_model(first_k_dense_replace=2), tmp_path, arguments=arguments)


def test_the_trainer_example(tmp_path, monkeypatch):
    tiny_model()
    from paddleformers.trainer import trainer

    history = make_trainer(tiny_model(), tmp_path).history
    monkeypatch.setattr(trainer, "DEFAULT_CALLBACKS", [*trainer.DEFAULT_CALLBACKS, history])
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["paddleformers_trainer.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "paddleformers_trainer.py"), run_name="__main__")
    assert len(history["moe_max_vio"]) == 12


def test_the_example_of_a_loaded_model(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "observe_loaded_model.py"), run_name="__main__")
    assert "mean rank, by layer: [1." in capsys.readouterr().out
    assert len(list(read_records(tmp_path / "runs/observed", ["balance"]))) == 16


def test_the_report_says_that_the_frameworks_rule_does_not_move_deepseeks_bias(
    tmp_path, fleet_for_resuming
):
    trainer = make_trainer(tiny_model(), tmp_path, callbacks=[sign_rule(0.001)], max_steps=3)
    qb.install(trainer, observe=True, log_dir=tmp_path / "log", log_every=1)
    trainer.train()
    assert any("The job's own bias does not move" in each for each in said(tmp_path / "log"))
