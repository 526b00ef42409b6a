"""Every family in the table, observed and, where it has a bias, balanced."""

import copy
import inspect
import re

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import PAD
from paddle_qb.balance.discovery import ATTACHED
from paddle_qb.integrations.families import FAMILIES
from paddle_qb.telemetry import read_records
from tests.support.balancing import state_bytes, step
from tests.support.families import (
    EXPERTS,
    LAYERS,
    TINY,
    expert_parallel_gate,
    tiny_batch,
    tiny_data,
    tiny_model,
    watching_choices,
)
from tests.support.fleet_router import hidden_states, make_router
from tests.support.formers import RECOMPUTE, make_trainer, sign_rule, unbalance
from tests.support.launch import ROOT

pytestmark = pytest.mark.slow

MODELS = {
    "DeepSeek-V3, GLM-4-MoE, GLM-4.5V": ("deepseek", "glm", "glm-v"),
    "ERNIE 4.5 MoE and VL, ernie_pretrain": ("ernie", "ernie-vl", "ernie-pretrain"),
    "Qwen2-MoE, Qwen3-MoE, Qwen3-Next": ("qwen2", "qwen3", "qwen3-next"),
    "GPT-OSS, Qwen3-VL-MoE": ("gpt-oss", "qwen3-vl"),
}
# These run as a gate alone. Each entry builds one that has a bias, or one that has none.
GATES = {
    "PaddleFleet's router": lambda method: make_router(topk_method=method, hidden_size=32),
    "PaddleFormers' expert-parallel gates": lambda method: expert_parallel_gate("Standard", method),
}
FAMILY_OF = {model: family for family in FAMILIES for model in MODELS.get(family.name, ())}
BALANCED = [model for model, family in FAMILY_OF.items() if family.balances != "no"]
each_model = pytest.mark.parametrize("name", FAMILY_OF)

LENGTHS = np.array([32, 20, 5, 1])
REAL = np.arange(32) < LENGTHS[:, None]


def loads_of(choices, real=...):
    """One row for each routed layer. ERNIE-VL numbers its vision experts after its text experts."""
    kinds = 1 + int(np.max(choices)) // EXPERTS
    counts = [np.bincount(each[real].ravel(), minlength=kinds * EXPERTS) for each in choices]
    return np.reshape(counts, [-1, EXPERTS])


def files_of(folder):
    return {x.relative_to(folder): contents_of(x) for x in folder.rglob("*") if x.is_file()}


def contents_of(file):
    """Paddle also saves the serial numbers that it gave its temporary tensors."""
    if file.parent.name != "model_state" or file.suffix != ".distcp":
        return file.read_bytes()
    return {key: x.tobytes() for key, x in paddle.load(str(file), return_numpy=True).items()}


def test_the_table_is_tested_and_documented_whole():
    assert {family.name for family in FAMILIES} == {*MODELS, *GATES}
    assert set(FAMILY_OF) == set(TINY)
    rows = re.findall(r"^\| (.+?) \| (.+?) \| .+ \|$", (ROOT / "docs/start.md").read_text(), re.M)
    assert {(family.name, family.balances) for family in FAMILIES} <= set(rows)


@each_model
def test_observing_changes_no_loss_and_nothing_in_a_checkpoint(
    name, tmp_path, fleet_for_resuming, our_warnings
):
    def train(**options):
        trainer = make_trainer(
            unbalance(tiny_model(name, **RECOMPUTE)),
            tmp_path / "job",
            callbacks=[sign_rule(0.001)],
            data=tiny_data(name),
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            evaluation_strategy="steps",
            eval_steps=1,
            prediction_loss_only=True,
            save_strategy="steps",
            save_steps=2,
            logging_dir="unused",
        )
        before = list(trainer.callback_handler.callbacks)
        callback = qb.install(trainer, **options) if options else None
        assert trainer.callback_handler.callbacks[-len(before) :] == before
        trainer.train()
        saved = (tmp_path / "job/checkpoint-2").rename(tmp_path / f"saved-{bool(options)}")
        return callback, trainer.history["loss"], files_of(saved)

    _, losses, files = train()
    options = {"observe": True, "shadow": name in BALANCED, "log_dir": tmp_path / "log"}
    callback, observed_losses, observed_files = train(**options)

    assert observed_losses == losses
    assert observed_files.keys() == files.keys()
    assert [each for each in files if observed_files[each] != files[each]] == []
    # Neither recompute nor the evaluation adds to a step's 2 x 2 x 32 tokens.
    assert callback.stats.tokens.sum() == LAYERS * 128 and callback.stats.observed.all()
    assert list(read_records(tmp_path / "log", ["balance"])) and not our_warnings()


@each_model
@pytest.mark.parametrize("padding", ["pad tokens", "mask"])
def test_a_loaded_model_counts_its_own_choices_without_padding(name, padding, our_warnings):
    model, batch = unbalance(tiny_model(name)), tiny_batch(name, 4)
    if padding == "mask":
        causal = np.tri(32, dtype=bool) & REAL[:, None, None, :]  # ERNIE-VL takes no other form.
        batch["attention_mask"] = paddle.to_tensor(
            causal if name == "ernie-vl" else REAL.astype("f")
        )
    else:
        batch["input_ids"] = batch["input_ids"].masked_fill(paddle.to_tensor(~REAL), PAD)
    if name != "gpt-oss":  # which the framework computes wrongly in that mode
        model.eval()
    with watching_choices(name) as choices:
        model(**batch)
    attributes = [set(vars(layer)) for layer in model.sublayers(include_self=True)]
    names = qb.attach(model, observe=True)
    with paddle.no_grad():
        model(**batch)
    stats = step(model)

    adapters = [vars(dict(model.named_sublayers())[each])[ATTACHED] for each in names]
    assert [type(each) for each in adapters] == [FAMILY_OF[name].adapter] * LAYERS
    np.testing.assert_array_equal(stats.load, loads_of(choices, REAL.ravel()))
    assert set(stats.has_bias) == {name in BALANCED} and not our_warnings()
    assert qb.detach(model) == names
    assert [set(vars(layer)) for layer in model.sublayers(include_self=True)] == attributes


@pytest.mark.parametrize("name", ["deepseek", "ernie-vl", "qwen3"])
def test_evaluation_stops_counting_once_a_model_is_trained(name):
    model, batch = tiny_model(name, **RECOMPUTE), tiny_batch(name, 2)
    qb.attach(model, observe=True)
    model(**tiny_batch(name, 2, images=False))[0].sum().backward()
    model.eval()
    model(**batch)
    assert step(model).tokens.sum() == LAYERS * 64


def test_an_observed_model_shows_the_same_arguments():
    model = tiny_model("qwen3")
    arguments = inspect.getfullargspec(model.forward).args[1:]
    qb.attach(model, observe=True)
    assert inspect.getfullargspec(model.forward).args == arguments


def test_a_pass_that_raised_leaves_no_padding_behind():
    model = tiny_model("qwen3")
    qb.attach(model, observe=True)
    hook = model.model.layers[0].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(paddle.to_tensor([[3, 4, PAD, PAD]]))
    hook.remove()
    model(inputs_embeds=paddle.randn([1, 4, 32]))
    assert step(model).tokens.tolist() == [4] * LAYERS


def test_a_model_that_to_static_has_converted_is_refused_and_left_alone():
    model = paddle.jit.to_static(tiny_model("glm"))
    with pytest.raises(ValueError, match="cannot watch a method that to_static converts"):
        qb.attach(model)
    assert qb.detach(model) == []


def test_a_copy_of_an_observed_model_counts_by_itself():
    model = tiny_model("qwen3")
    qb.attach(model, observe=True)
    twin = copy.deepcopy(model)
    twin(paddle.to_tensor([[3, 4, PAD]]))
    assert (step(twin).tokens.tolist(), step(model).tokens.tolist()) == ([2, 2], [0, 0])


@pytest.mark.parametrize("name", BALANCED)
def test_a_trainer_balances_it_and_the_stock_class_picks_the_same_experts(name, tmp_path):
    model = unbalance(tiny_model(name, **RECOMPUTE))
    keys = list(model.state_dict())
    trainer = make_trainer(model, tmp_path, data=tiny_data(name), max_steps=8, learning_rate=1e-4)
    callback = qb.install(trainer)
    trainer.train()
    max_vio = trainer.history["moe_max_vio"]
    assert max_vio[0] > 1.2 and max_vio[-1] < max_vio[0] / 2.5
    assert callback.stats.tokens.sum() == LAYERS * 8 * 32 and callback.stats.updated.all()

    stock, batch = tiny_model(name), tiny_batch(name)
    assert list(model.state_dict()) == keys
    stock.set_state_dict({key: value.numpy() for key, value in model.state_dict().items()})
    with watching_choices(name) as choices:
        stock(**batch)
    model(**batch)
    np.testing.assert_array_equal(step(model).load, loads_of(choices))


@pytest.mark.parametrize("name", sorted(set(FAMILY_OF) - set(BALANCED)))
def test_a_model_without_a_bias_is_refused_by_name_with_what_to_do(name):
    model = tiny_model(name)
    message = f"cannot balance {TINY[name].class_name}.*could not serve.*observe=True.*place"
    with pytest.raises(ValueError, match=message):
        qb.attach(model)
    assert qb.detach(model) == []


@pytest.mark.parametrize("name", ["deepseek", "ernie-vl"])
def test_the_shadow_has_the_max_vio_that_balancing_the_first_layer_gives(name):
    observed, balanced = (unbalance(tiny_model(name)) for _ in range(2))
    state, batch = state_bytes(observed), tiny_batch(name, 8)
    qb.attach(observed, observe=True, shadow=True)
    qb.attach(balanced)
    for _ in range(6):
        with paddle.no_grad():
            observed(**batch), balanced(**batch)
        ours, truth = step(observed), step(balanced)
        assert ours.shadow_max_vio[0] == truth.max_vio[0]
    assert ours.shadow_max_vio[0] < ours.max_vio[0] / 3 and state_bytes(observed) == state


@pytest.mark.parametrize("family", [each for each in FAMILIES if each.name in GATES], ids=str)
@pytest.mark.parametrize("method", ["greedy", "noaux_tc"])
def test_a_gate_alone_is_observed_and_with_a_bias_balanced(family, method):
    gate, hidden = GATES[family.name](method), hidden_states(512, size=32)
    gate.weight.set_value(np.random.default_rng(0).normal(0, 0.2, gate.weight.shape).astype("f"))
    qb.attach(gate, observe=True)
    indices = gate(hidden)[2].numpy()
    stats = step(gate)
    assert type(vars(gate)[ATTACHED]) is family.adapter
    np.testing.assert_array_equal(stats.load, loads_of([indices]))
    if method == "greedy":
        assert stats.num_groups.tolist() == [1]
        with pytest.raises(ValueError, match="has no routing bias"):
            qb.attach(gate)
        return
    np.testing.assert_array_equal(gate.expert_usage, stats.load[0])  # The gate keeps its own count.
    qb.attach(gate)
    for _ in range(10):
        gate(hidden)
        balanced = step(gate)
    assert balanced.max_vio[0] < 0.1 < stats.max_vio[0] / 5
