"""`install` suits the job that it finds in the real Trainer."""

import logging
import shutil
import sys

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.integrations.job import describe
from tests.support.balancing import state_bytes
from tests.support.families import tiny_model
from tests.support.fleet_router import make_router
from tests.support.formers import make_trainer, sign_rule, unbalance
from tools.install_trial import biases, with_parallel_gates

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fleet_for_resuming")]
RATE = 0.001
SAVING = {"save_strategy": "steps", "save_steps": 2}
STOCK = None


def fresh():
    """The framework's own rule moves the bias of these gates."""
    return unbalance(with_parallel_gates(tiny_model()))


def trained(model=None, bias=0.5):
    model = model or fresh()
    for name, tensor in model.state_dict().items():
        if "layernorm" in name:
            tensor.set_value(paddle.linspace(0.9, 1.1, tensor.shape[0]))
        elif "correction_bias" in name:
            tensor.set_value(paddle.full(tensor.shape, bias))
    return model


@pytest.fixture
def train(tmp_path):
    def run(model, rate, options=(), *, name="job", resume=None, **settings):
        """`rate` is that of the job's own rule, if it has one."""
        rules = [] if rate is None else [sign_rule(rate)]
        settings = {"max_steps": 4, "per_device_train_batch_size": 4} | settings
        trainer = make_trainer(model, tmp_path / name, callbacks=rules, **settings)
        trainer.ours = None if options is STOCK else qb.install(trainer, **dict(options))
        trainer.train(resume and str(tmp_path / resume))
        return trainer

    return run


def is_limited(trainer):
    stats = trainer.ours.stats
    return stats.updated.all() and np.allclose(stats.bias_change, RATE, rtol=0.99)


def has_full_pace(trainer):
    return trainer.ours.stats.updated.all() and trainer.ours.stats.bias_change.max() > 5 * RATE


LEFT_ALONE = {
    "no rule": (trained, None),
    "a rate of 0": (trained, 0),
    "a rule that passes over these gates": (lambda: trained(unbalance(tiny_model())), RATE),
    "a bias that balancing would lift": (lambda: trained(bias=-0.6), RATE),
    "no bias": (lambda: trained(tiny_model("qwen3")), None),
}


@pytest.mark.parametrize("cause", LEFT_ALONE)
def test_a_trained_model_that_is_left_alone_ends_as_in_the_stock_job(
    cause, train, caplog, our_warnings
):
    build, rate = LEFT_ALONE[cause]
    stock = train(build(), rate, STOCK, max_steps=2)
    with caplog.at_level(logging.INFO, "paddle_qb"):
        ours = train(build(), rate, max_steps=2)
    assert state_bytes(ours.model) == state_bytes(stock.model)
    assert ours.history["loss"] == stock.history["loss"]
    assert ours.ours.stats.observed.all() and ours.ours.stats.trained.all()
    (line,) = (each.getMessage() for each in caplog.records if each.name.startswith("paddle_qb"))
    assert "place=True" in line and ("balance=True" in line) == (cause != "no bias")
    assert not our_warnings()


def test_a_trained_bias_moves_no_faster_than_the_jobs_own_rule(train, our_warnings):
    stock, ours = (train(trained(), RATE, options) for options in (STOCK, ()))
    farthest = [np.abs(biases(each.model) - 0.5).max() for each in (stock, ours)]
    assert farthest == pytest.approx([4 * RATE] * 2, rel=1e-3)
    assert is_limited(ours) and ours.ours.stats.trained.all() and not our_warnings()


@pytest.mark.parametrize("rate", [None, 0, RATE])
def test_fresh_weights_and_balance_true_have_the_full_pace_at_any_rate(rate, train, our_warnings):
    assert has_full_pace(train(fresh(), rate, max_steps=1)) and not our_warnings()
    assert has_full_pace(train(trained(), rate, {"balance": True}, max_steps=1))
    assert "came with trained weights" in our_warnings()[0]


def test_a_trained_model_that_was_attached_by_hand_is_balanced_unless_the_rate_is_0(train):
    models = trained(), trained()
    for model in models:
        qb.attach(model)
    assert has_full_pace(train(models[0], RATE, max_steps=1))
    assert not train(models[1], 0, max_steps=1).ours.stats.updated.any()


def test_trained_quantile_balancing_routers_have_the_full_pace(train):
    model = trained(tiny_model(first_k_dense_replace=2))
    model.router = make_router()
    model.router.e_score_correction_bias.fill_(0.5)
    ours = train(model, None, max_steps=1).ours
    assert ours.stats.trained.all() and not ours.stats.observed.any()


@pytest.mark.parametrize(
    ("build", "rate", "pace"),
    [
        (fresh, RATE, "full"),
        (fresh, 0, "full"),
        (trained, RATE, "limited"),
        (trained, 0, None),
        (lambda: trained(bias=-1e-4), RATE, "own rule"),
    ],
)
def test_a_resume_goes_on_as_its_job_did(build, rate, pace, train, tmp_path):
    unbroken = train(build(), rate, **SAVING)
    saved = paddle.load(str(tmp_path / "job/checkpoint-2/trainer_state.bin"))
    assert (saved.trial_params or {}).get("paddle_qb_pace") == pace
    # Before the checkpoint is loaded, the weights look like those of the other kind of job.
    model = trained() if build is fresh else fresh()
    resumed = train(model, rate, name="second", resume="job/checkpoint-2")
    assert state_bytes(resumed.model) == state_bytes(unbroken.model)
    assert resumed.ours.stats.trained.tolist() == [build is not fresh] * 2


def test_pretraining_resumes_at_full_pace_from_either_trace_of_it(train, tmp_path):
    unbroken = train(fresh(), RATE, **SAVING)
    checkpoint = tmp_path / "job/checkpoint-2"
    # A zero-cost checkpoint may lack our file. Those of paddle_qb 0.2 have only that.
    (shutil.copytree(checkpoint, tmp_path / "no file") / "paddle_qb_state.json").unlink()
    state = paddle.load(str(checkpoint / "trainer_state.bin"))
    state.trial_params = None
    state.save(str(checkpoint / "trainer_state.bin"))

    assert has_full_pace(train(fresh(), RATE, resume="no file", max_steps=3))
    assert state_bytes(train(fresh(), RATE, resume=checkpoint).model) == state_bytes(unbroken.model)
    assert train(fresh(), 0, resume=checkpoint, max_steps=3).ours.stats.observed.all()


def test_a_lora_job_of_the_last_release_resumes_though_its_adapter_cannot_save_the_bias(
    train, tmp_path
):
    def with_lora():
        base = trained()
        from paddleformers.peft import LoRAConfig, LoRAModel

        config = LoRAConfig(target_modules=[".*o_proj"], r=2, trainable_modules=[".*gate.weight"])
        model = LoRAModel(base, config)
        model.mark_only_lora_as_trainable()
        return model

    train(with_lora(), None, STOCK, max_steps=2, **SAVING)
    # That release left such a bias frozen, and still wrote its file.
    (tmp_path / "job/checkpoint-2/paddle_qb_state.json").write_text('{"format": 1, "stages": [{}]}')
    resumed = train(with_lora(), None, resume="job/checkpoint-2", max_steps=3)
    assert resumed.state.global_step == 3 and resumed.ours.stats.observed.all()


def test_a_rule_that_paddlefleet_has_switched_off_does_not_set_the_pace(train, monkeypatch):
    framework = sys.modules[type(sign_rule(RATE)).__module__]
    monkeypatch.setattr(framework, "use_dsv4_accuracy_compatible", lambda: True, raising=False)
    assert train(trained(), RATE, max_steps=1).ours.stats.observed.all()


def test_our_checkpoint_counts_as_trained_in_a_new_job(train):
    pretrained = train(fresh(), RATE, max_steps=2, **SAVING).model
    weights_only = {"resume": "job/checkpoint-2", "ignore_load_lr_and_optim": True}
    assert is_limited(train(fresh(), RATE, max_steps=1, **weights_only))
    assert is_limited(train(pretrained, RATE, max_steps=1))  # which is still attached
    assert train(pretrained, None, max_steps=1).ours.stats.observed.all()


def test_freeze_at_step_stops_the_jobs_own_rule_where_that_stands_in(train):
    ours = train(trained(bias=-0.6), RATE, {"freeze_at_step": 2})
    assert np.abs(biases(ours.model) + 0.6).max() == pytest.approx(2 * RATE, rel=1e-3)


def test_a_second_install_still_knows_the_jobs_own_rule(tmp_path):
    trainer = make_trainer(trained(), tmp_path, callbacks=[sign_rule(RATE)], max_steps=1)
    stock = list(trainer.callback_handler.callbacks)
    qb.install(trainer)
    observer = qb.install(trainer, observe=True)
    assert trainer.callback_handler.callbacks == [observer, *stock]
    qb.install(trainer)
    trainer.ours = qb.install(trainer)
    trainer.train()
    assert is_limited(trainer)


def test_balance_and_observe_contradict_each_other(tmp_path):
    with pytest.raises(ValueError, match="contradict"):
        qb.install(make_trainer(tiny_model(), tmp_path), balance=True, observe=True)


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_only_a_router_that_masks_groups_with_zero_needs_a_lift(fused, is_attached):
    router = make_router(topk_method="noaux_tc", n_group=4, topk_group=2, moe_topk_fusion=fused)
    router.e_score_correction_bias.fill_(-0.6)
    if is_attached:
        qb.attach(router)
    assert describe(router, []).needs_lift == (not fused)


def test_a_balancer_that_has_taken_steps_did_not_come_trained(train):
    model = trained(tiny_model(first_k_dense_replace=2))
    model.balancer = qb.Balancer(8, 2)
    model.balancer.bias.fill_(0.5), model.balancer.steps.fill_(50)
    assert not train(model, None, max_steps=1).ours.stats.trained.any()
