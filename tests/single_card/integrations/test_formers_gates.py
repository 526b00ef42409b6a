"""Our kernel behind the gates of real PaddleFormers models."""

import copy
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import PAD
from paddle_qb.checkpoints.biases import inspect_checkpoint
from tests.support.balancing import state_bytes, step
from tests.support.families import expert_parallel_gate, model_class, tiny_model
from tests.support.fleet_router import StandInRouter, make_router, set_bias
from tests.support.formers import (
    FAMILIES,
    RECOMPUTE,
    biases,
    chosen_experts,
    gates,
    token_ids,
    unbalance,
)

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("family", FAMILIES)
LENGTHS = np.array([32, 20, 5, 1])
REAL = np.arange(32) < LENGTHS[:, None]


@each_family
def test_attach_starts_from_the_checkpoints_bias_and_routes(family):
    model = unbalance(tiny_model(family))
    for gate in gates(model):
        gate.e_score_correction_bias.set_value(paddle.linspace(6.8, 7.1, 8))
    state, routes = state_bytes(model), chosen_experts(model)
    attributes = [set(vars(layer)) for layer in model.sublayers()]

    assert qb.attach(model) == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    assert state_bytes(model) == state
    np.testing.assert_array_equal(chosen_experts(model), routes)
    qb.detach(model)
    export_rules = {"_gen_inv_aoa_config"}  # which go on keeping the bias in float32
    assert [set(vars(layer)) - export_rules for layer in model.sublayers()] == attributes


@each_family
def test_a_saved_model_picks_the_same_experts_in_plain_paddleformers(family, tmp_path):
    model = unbalance(tiny_model(family, num_experts_per_tok=3))
    for gate in gates(model):
        # Many scores near zero, from weights that survive being saved in bfloat16.
        gate.weight.set_value((gate.weight * 5).astype("bfloat16").astype("float32"))
    qb.attach(model)
    for _ in range(6):
        model(token_ids())
        step(model)
    routes = chosen_experts(model)
    model.save_pretrained(str(tmp_path))

    plain = model_class(family).from_pretrained(str(tmp_path), fuse_rms_norm=False)
    np.testing.assert_array_equal(chosen_experts(plain), routes)
    assert inspect_checkpoint(tmp_path) == (["2 of 2 routing biases are fit to serve"], True)
    assert biases(plain).mean(1).max() > 0.01  # The bias did get a lift.


def padded_inputs(form):
    return {name: paddle.to_tensor(value) for name, value in padded_arrays(form).items()}


def padded_arrays(form):
    ids = token_ids(4).numpy()
    if form == "pad tokens":
        return {"input_ids": np.where(REAL, ids, PAD)}
    if form == "2-D mask":
        return {"input_ids": ids, "attention_mask": REAL.astype(np.int64)}
    if form == "4-D mask":
        mask = np.tril(np.ones((32, 32))) * REAL[:, None, :, None] * REAL[:, None, None, :]
        return {"input_ids": ids, "attention_mask": mask.astype(np.float32)}
    hidden_from = np.where(REAL, LENGTHS[:, None], np.arange(32)).astype(np.int32)
    return {"input_ids": ids, "attn_mask_startend_row_indices": hidden_from[:, None, :, None]}


@each_family
@pytest.mark.parametrize("form", ["pad tokens", "2-D mask", "4-D mask", "row indices"])
def test_padding_is_not_counted_and_changes_no_route(family, form):
    model = unbalance(tiny_model(family))
    inputs = padded_inputs(form)
    routes = chosen_experts(model, **inputs)
    qb.attach(model)
    np.testing.assert_array_equal(chosen_experts(model, **inputs), routes)
    loads = [np.bincount(layer[REAL.ravel()].ravel(), minlength=8) for layer in routes]
    np.testing.assert_array_equal(step(model).load, loads)


def test_a_pad_id_is_a_real_token_inside_a_row_or_under_a_mask():
    model = tiny_model()
    qb.attach(model)
    ids = paddle.to_tensor([[3, PAD, 4, PAD]])
    model(ids)
    assert step(model).tokens.tolist() == [3, 3]
    model(ids, attention_mask=paddle.ones_like(ids))
    assert step(model).tokens.tolist() == [4, 4]


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_counts_padded_batches_once_and_keeps_the_gradient(family, reentrant):
    inputs = padded_inputs("2-D mask")
    plain = unbalance(tiny_model(family))
    ours = unbalance(tiny_model(family, **RECOMPUTE, recompute_use_reentrant=reentrant))
    qb.attach(ours)
    calls = []
    gates(ours)[0].register_forward_pre_hook(lambda *_: calls.append(None))
    for model in plain, ours:
        # Both forward passes come first, as in a pipeline.
        sum(
            model(**each)[0].square().mean() for each in (inputs, {"input_ids": token_ids(4)})
        ).backward()
    assert len(calls) == 4
    assert step(ours).tokens.tolist() == [LENGTHS.sum() + 4 * 32] * 2
    for our_gate, plain_gate in zip(gates(ours), gates(plain), strict=True):
        np.testing.assert_allclose(our_gate.weight.grad, plain_gate.weight.grad, atol=1e-7)


@each_family
def test_padding_is_found_when_only_the_attention_is_recomputed(family):
    model = tiny_model(family, recompute_granularity="selective", recompute_modules=["full_attn"])
    qb.attach(model)
    model(**padded_inputs("2-D mask"))
    assert step(model).tokens.tolist() == [LENGTHS.sum()] * 2


def test_a_copy_of_the_model_leaves_out_its_own_padding():
    model = tiny_model()
    qb.attach(model)
    twin = copy.deepcopy(model)
    twin(paddle.to_tensor([[3, 4, PAD]]))
    assert (step(twin).tokens.tolist(), step(model).tokens.tolist()) == ([2, 2], [0, 0])
    assert biases(twin).any() and not biases(model).any()


@pytest.mark.parametrize("kind", [*FAMILIES, "glm-v", "MoEGate", "StandardMoEGate"])
def test_a_frozen_gate_keeps_the_stock_routes_after_a_load_and_reads_nothing(kind):
    is_expert_parallel = kind.endswith("Gate")
    build = expert_parallel_gate if is_expert_parallel else lambda x: gates(tiny_model(x))[0]
    ours, stock = build(kind), build(kind)
    scores = paddle.to_tensor(np.random.default_rng(0).random((256, 8), np.float32))

    def choose(gate):
        if is_expert_parallel:
            return gate._topk_noaux_tc(scores, 2, 4, 2)[1]
        return gate.get_topk_indices(scores)

    ours.weight.stop_gradient = True
    qb.attach(ours)
    choose(ours)  # The first call checks the kernels.
    step(ours)
    reads = dict.fromkeys(("numpy", "item", "tolist", "__bool__"), lambda *_: pytest.fail("a read"))
    for middle in 0.5, -0.7:
        set_bias(stock, np.linspace(middle - 0.2, middle + 0.2, 8))
        ours.set_state_dict(stock.state_dict())
        with mock.patch.multiple(paddle.Tensor, **reads):
            chosen = choose(ours)
        np.testing.assert_array_equal(chosen, choose(stock))


def test_a_cast_to_bfloat16_leaves_the_bias():
    model = tiny_model()
    for gate in gates(model):
        gate.e_score_correction_bias.set_value(paddle.linspace(6.817, 7.063, 8))
    before = biases(model)
    qb.attach(model)
    model.to(dtype="bfloat16")
    assert biases(model).tobytes() == before.tobytes()


def test_an_auto_parallel_gate_is_refused():
    class Gate(paddle.nn.Layer):
        topk_method, top_k = "noaux_tc", 2

        def _topk_noaux_tc(self, scores, e_score_correction_bias, k, n_group, topk_group):
            raise AssertionError("it takes the bias as an argument, unlike our replacement")

    gate = Gate()
    gate.e_score_correction_bias = paddle.zeros([8])
    with pytest.raises(ValueError, match="auto-parallel gate"):
        qb.attach(gate)


@pytest.mark.parametrize("kind", ["MoEGate", "Glm4MoeTopkFlexRouter", "StandardMoEGate"])
def test_the_gates_of_expert_parallel_layers_are_balanced_too(kind):
    gate, rng = expert_parallel_gate(kind), np.random.default_rng(0)
    gate.weight.set_value((rng.standard_normal(gate.weight.shape) / 6).astype(np.float32))
    hidden = paddle.to_tensor((rng.standard_normal((512, 32)) + 1).astype(np.float32))
    assert qb.attach(gate) == [kind]
    max_vios = []
    for _ in range(12):
        gate(hidden)
        usage, stats = gate.expert_usage.numpy(), step(gate)
        np.testing.assert_array_equal(stats.load[0], usage)
        max_vios.append(stats.max_vio[0])
    assert max_vios[0] > 1 and max_vios[-1] < 0.1


def test_the_paddlefleet_stand_in_masks_groups_as_paddleformers_real_gate_does():
    real = expert_parallel_gate("StandardMoEGate")
    stand_in = make_router(stand_in=StandInRouter, topk_method="noaux_tc")
    scores = np.random.default_rng(0).random((512, 8), np.float32)
    biased = scores + np.linspace(-0.9, -0.5, 8, dtype=np.float32)
    chosen = []
    for gate in real, stand_in:
        set_bias(gate, biased[0] - scores[0])
        indices = gate._topk_noaux_tc(paddle.to_tensor(scores), 2, 4, 2)[1].numpy()
        # An excluded expert wins with 0. They all tie there, so which one it is does not matter.
        strength = biased.reshape(-1, 4, 2).sum(-1)
        is_allowed = np.take_along_axis(strength, indices // 2, 1) >= np.sort(strength)[:, [2]]
        chosen.append(np.where(is_allowed, indices, -1))
    np.testing.assert_array_equal(*chosen)
    assert 0.1 < np.mean(chosen[0] == -1) < 0.9


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_a_model_came_trained_if_a_norms_weights_differ(dtype, spread):
    model = tiny_model()
    for layer in model.model.layers:
        layer.input_layernorm.weight._clear_data()  # as sharding stage 3 leaves it
        layer.post_attention_layernorm.weight.set_value(1 + np.linspace(0, spread, 32, dtype="f"))
        layer.post_attention_layernorm.to(dtype=dtype)
    qb.attach(model)
    assert step(model).trained.tolist() == [spread > 0] * 2


def test_what_this_job_has_trained_did_not_come_trained():
    model = unbalance(tiny_model())
    qb.attach(model)
    model(token_ids())
    step(model)
    for layer in model.model.layers:
        layer.input_layernorm.weight.set_value(np.linspace(1, 1.1, 32, dtype="f"))
    qb.attach(model)
    assert not step(model).trained.any()
