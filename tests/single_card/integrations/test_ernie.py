"""What is particular to ERNIE 4.5."""

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import PAD
from tests.support.balancing import step
from tests.support.families import (
    EXPERTS,
    model_class,
    tiny_batch,
    tiny_data,
    tiny_model,
    watching_choices,
)
from tests.support.formers import make_trainer, unbalance

pytestmark = pytest.mark.slow
# In this mode the stock VL model runs without a bias and router losses only.
ALL_TO_ALL = {
    "moe_multimodal_dispatch_use_allgather": "",
    "moe_use_aux_free": False,
    "router_aux_loss_coef": 0.0,
    "router_z_loss_coef": 0.0,
}


def biases(model):
    """`[layers, rows, experts]`."""
    return np.array([x.numpy() for key, x in model.state_dict().items() if "correction" in key])


def choices_of(name, model, batch):
    with watching_choices(name) as choices:
        model(**batch)
    return np.array(choices)


def test_text_and_vision_are_each_counted_over_their_own_tokens():
    model = unbalance(tiny_model("ernie-vl"))
    qb.attach(model)
    model(**tiny_batch("ernie-vl", 4))
    model(**tiny_batch("ernie-vl", 2, images=False))
    stats = step(model)
    assert stats.names[:2] == ["model.layers.0.mlp.gate:text", "model.layers.0.mlp.gate:vision"]
    assert stats.tokens.tolist() == [4 * 24 + 2 * 32, 4 * 8] * 2
    np.testing.assert_array_equal(biases(model).reshape(-1, EXPERTS), stats.bias)
    assert not model.model.layers[0].mlp.moe_statics.expert_usage.numpy().any()
    assert "text and vision experts together" in stats.rank_peak_note


@pytest.mark.parametrize("pad_id", [PAD, None])
def test_each_pass_is_counted_by_its_own_token_types(pad_id):
    model, batch = tiny_model("ernie-vl", pad_token_id=pad_id), tiny_batch("ernie-vl", 2)
    qb.attach(model, observe=True)
    model(**batch)
    batch["token_type_ids"][0, 12:15] = 1
    model(**batch)
    assert step(model).tokens.tolist() == [48 + 45, 16 + 19] * 2


def test_a_step_without_images_leaves_the_vision_row_alone():
    model = unbalance(tiny_model("ernie-vl"))
    qb.attach(model)
    model(**tiny_batch("ernie-vl"))
    step(model)
    before = biases(model)
    model(**tiny_batch("ernie-vl", images=False))
    assert step(model).updated.tolist() == [True, False] * 2
    assert before[:, 1].any() and biases(model)[:, 1].tobytes() == before[:, 1].tobytes()
    assert (biases(model)[:, 0] != before[:, 0]).any()


def test_a_frozen_text_gate_keeps_its_row_while_vision_is_balanced():
    model = unbalance(tiny_model("ernie-vl"))
    for layer in model.model.layers:
        layer.mlp.gate.weight.stop_gradient = True
    qb.attach(model)
    model(**tiny_batch("ernie-vl"))
    step(model)
    assert biases(model).any(-1).tolist() == [[False, True]] * 2


def test_detach_also_frees_the_hidden_block_for_text():
    model = tiny_model("ernie-vl")
    hidden = model.model.layers[0].mlp_text()
    model(**tiny_batch("ernie-vl", 1, images=False))
    attributes = set(vars(hidden))
    qb.attach(model, observe=True), qb.attach(model)
    model(**tiny_batch("ernie-vl", 1, images=False))
    assert step(model).tokens.tolist() == [32, 0] * 2
    qb.detach(model)
    assert set(vars(hidden)) == attributes


@pytest.mark.parametrize("name", ["ernie", "ernie-vl"])
def test_an_exported_model_picks_the_same_experts_in_the_stock_class(name, tmp_path):
    model, batch = unbalance(tiny_model(name)), tiny_batch(name)
    unbalanced = choices_of(name, model, batch)
    qb.attach(model)
    for _ in range(3):
        model(**batch)
        step(model)
    model.save_pretrained(str(tmp_path))
    stock = model_class(name).from_pretrained(str(tmp_path), moe_group="dummy")
    choices = choices_of(name, stock, batch)
    np.testing.assert_array_equal(choices, choices_of(name, model, batch))
    assert (choices != unbalanced).mean() > 0.2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ernie", {"moe_use_aux_free": False}),
        ("ernie", {"moe_use_aux_free": False, "moe_group_experts": True}),
        ("ernie", {"moe_capacity": [1, 1, 1]}),  # Choices count even if a full expert drops them.
        ("ernie-pretrain", {"moe_use_aux_free": False}),
        ("ernie-vl", ALL_TO_ALL),
    ],
)
def test_other_ways_of_routing_are_observed_too(name, changes):
    model = unbalance(tiny_model(name, **changes))
    qb.attach(model, observe=True)
    choices = choices_of(name, model, tiny_batch(name, 4))
    loads = np.reshape(step(model).load, [len(choices), -1])
    expected = [np.bincount(each.ravel(), minlength=loads.shape[1]) for each in choices]
    np.testing.assert_array_equal(loads, expected)


def test_it_is_not_balanced_without_its_bias():
    with pytest.raises(ValueError, match=r"Ernie4_5_MoeForCausalLM.*has no routing bias"):
        qb.attach(tiny_model("ernie", moe_use_aux_free=False))


def test_ernie_pretrains_own_bias_callback_is_replaced(tmp_path):
    model = tiny_model("ernie-pretrain")
    from paddleformers.cli.train.ernie_pretrain.src.callbacks import MoECorrectionBiasAdjustCallback

    theirs = MoECorrectionBiasAdjustCallback(0.001, False)
    data = tiny_data("ernie-pretrain")
    trainer = make_trainer(model, tmp_path, callbacks=[theirs], data=data, max_steps=2)
    callback = qb.install(trainer)
    trainer.train()
    assert theirs not in trainer.callback_handler.callbacks
    # The optimizer holds this bias as a parameter, and must leave it as we set it.
    np.testing.assert_array_equal(biases(model)[:, 0], callback.stats.bias)


def test_a_cast_to_bfloat16_leaves_the_bias():
    model = tiny_model("ernie")
    qb.attach(model)
    model.to(dtype="bfloat16")
    block = model.model.layers[0].mlp
    assert block.gate.weight.dtype == paddle.bfloat16
    assert block.moe_statics.e_score_correction_bias.dtype == paddle.float32


@pytest.mark.parametrize("name", ["ernie", "ernie-vl"])
@pytest.mark.parametrize("cast_first", [False, True])
def test_a_bias_in_bfloat16_is_observed_as_it_is(name, cast_first):
    model = unbalance(tiny_model(name))
    if not cast_first:
        qb.attach(model, observe=True, shadow=True)
    for layer in model.model.layers:
        statics = layer.mlp.moe_statics
        bias = 0.2 * paddle.randn(statics.e_score_correction_bias.shape)
        del statics.e_score_correction_bias
        statics.register_buffer("e_score_correction_bias", bias.astype("bfloat16"))
    if cast_first:
        with pytest.raises(ValueError, match="keep it in float32"):
            qb.attach(model)
        qb.attach(model, observe=True, shadow=True)
    choices = choices_of(name, model, tiny_batch(name, 4))
    loads = np.reshape(step(model).load, [len(choices), -1])
    expected = [np.bincount(each.ravel(), minlength=loads.shape[1]) for each in choices]
    np.testing.assert_array_equal(loads, expected)
