"""Recording and replay on routers that are only observed."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from examples.tiny_paddleformers import PAD
from tests.single_card.integrations.test_ernie import ALL_TO_ALL
from tests.single_card.packing.moe import loads, random_routes
from tests.support.balancing import step
from tests.support.families import (
    EXPERTS,
    LAYERS,
    TINY,
    TOP_K,
    expert_parallel_block,
    expert_parallel_gate,
    in_sub_batches,
    tiny_batch,
    tiny_model,
    watching_choices,
)
from tests.support.fleet_router import (
    RouterBeforeMasks,
    hidden_states,
    make_router,
    set_bias,
)
from tests.support.formers import RECOMPUTE, token_ids, unbalance

slow = pytest.mark.slow
REPLAYED = sorted(set(TINY) - {"ernie-pretrain"})
# ERNIE's router losses have a top-k of their own, which `choosing` would replace too.
PLAIN = {"router_aux_loss_coef": 0.0, "router_z_loss_coef": 0.0}
RECOMPUTES = {
    "plain": {},
    "reentrant": RECOMPUTE | {"recompute_use_reentrant": True},
    "non-reentrant": RECOMPUTE | {"recompute_use_reentrant": False},
}


def routes_for(tokens, layers=LAYERS):
    return random_routes(tokens, layers, EXPERTS, TOP_K).numpy()


def replaying(model, routes, **options):
    return qb.replay_routes(model, routes, allow_unrelated=True, **options)


@contextlib.contextmanager
def choosing(routes, blocks):
    """Makes a stock model take `routes`, by replacing the op below all of the framework's code."""
    top_k, current = paddle._C_ops.topk, []

    def forced(scores, *args, **kwargs):
        if scores.shape[1:] != [EXPERTS]:
            return top_k(scores, *args, **kwargs)
        indices = paddle.to_tensor(routes[:, current[-1]].astype(np.int64))
        return scores.take_along_axis(indices, 1), indices

    for number, block in enumerate(blocks):
        block.register_forward_pre_hook(lambda *_, number=number: current.append(number))
    with mock.patch.object(paddle._C_ops, "topk", forced):
        yield


def blocks_of(model):
    return [each for each in model.sublayers() if hasattr(each, "experts")]


def logits_of(model, batch):
    """Some families give only a loss, so this takes what their head returns."""
    seen = []
    hook = model.lm_head.register_forward_post_hook(lambda _, __, output: seen.append(output))
    model(**batch)
    hook.remove()
    return seen[0][0] if isinstance(seen[0], tuple) else seen[0]


def gradients_of(model, output):
    weights = np.random.default_rng(0).normal(size=output.shape).astype("f")
    (output * paddle.to_tensor(weights)).sum().backward()
    return {key: x.grad.numpy() for key, x in model.named_parameters() if x.grad is not None}


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        np.testing.assert_allclose(
            ours[key], expected, atol=1e-4 * abs(expected).max(), err_msg=key
        )


def padded_batch(name):
    batch = tiny_batch(name, 2)
    batch["input_ids"][1, 20:] = PAD
    return batch


@slow
@pytest.mark.parametrize(
    ("name", "changes", "observe"),
    [(name, {}, True) for name in TINY]
    + [("ernie", {"moe_use_aux_free": False, "moe_group_experts": True}, True)]
    + [("ernie-vl", ALL_TO_ALL, True), ("ernie-vl", {}, False), ("ernie-pretrain", {}, False)],
)
def test_recording_changes_no_bit_and_holds_what_the_framework_chose(name, changes, observe):
    model, batch = unbalance(tiny_model(name, **changes)), padded_batch(name)
    with watching_choices(name) as choices:
        stock = logits_of(model, batch).numpy()
    qb.attach(model, observe=observe)
    twin = copy.deepcopy(model) if name != "ernie-vl" else None
    with qb.record_routes(model) as recording:
        assert logits_of(model, batch).numpy().tobytes() == stock.tobytes()
    routes, stats = recording.routes.numpy(), step(model)
    if name == "ernie-vl":  # The framework numbers its vision experts after its text experts.
        text, vision = routes[:, 0::2], routes[:, 1::2]
        assert ((text == 255) != (vision == 255)).all()
        routes = np.where(text == 255, vision + EXPERTS, text)
    np.testing.assert_array_equal(routes.swapaxes(0, 1), choices)
    assert stats.tokens.sum() == LAYERS * 52 and stats.updated.all() != observe
    if twin:
        logits_of(twin, batch)
        np.testing.assert_array_equal(stats.load, step(twin).load)


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [(name, {}) for name in REPLAYED] + [("qwen3", {"norm_topk_prob": True})],
)
def test_a_replay_computes_what_the_stock_model_does_on_those_routes(name, changes):
    routes, batch = routes_for(64), padded_batch(name)
    stock = unbalance(tiny_model(name, **PLAIN, **changes))
    unforced = logits_of(stock, batch).numpy()
    with choosing(routes, blocks_of(stock)):
        expected = logits_of(stock, batch)
    gradients = gradients_of(stock, expected)
    assert (expected.numpy() != unforced).any()
    assert any(each.any() for key, each in gradients.items() if ".gate." in key or "router" in key)

    for settings in RECOMPUTES.values():
        model = unbalance(tiny_model(name, **PLAIN, **changes, **settings))
        qb.attach(model, observe=True)
        given = routes.repeat(2, 1) if name == "ernie-vl" else routes
        with replaying(model, given) as replay:
            output = logits_of(model, batch)
        assert logits_of(model, batch).numpy().tobytes() == unforced.tobytes()
        assert output.numpy().tobytes() == expected.numpy().tobytes()
        assert_same_gradients(gradients_of(model, output), gradients)
        assert replay.tokens.sum() == LAYERS * 52 and step(model).tokens.sum() == 2 * LAYERS * 52


@slow
def test_a_model_that_install_observes_counts_the_replayed_experts():
    model, routes = tiny_model("qwen3"), routes_for(64)
    trainer = SimpleNamespace(model=model, callback_handler=SimpleNamespace(callbacks=[]))
    callback = qb.install(trainer, observe=True)
    with replaying(model, routes):
        logits_of(model, padded_batch("qwen3"))
    np.testing.assert_array_equal(callback.step(model).load, loads(routes[:52], EXPERTS))


@slow
@pytest.mark.parametrize("observe", [False, True])
@pytest.mark.parametrize("padding", ["recorded", "zeros"])
def test_recompute_routes_padding_as_the_first_pass_did(observe, padding):
    routes, gradients = routes_for(64), []
    if padding == "zeros":
        routes[52:] = 0
    for settings in RECOMPUTES.values():
        model = unbalance(tiny_model("deepseek", **settings))
        qb.attach(model, observe=observe)
        with replaying(model, routes):
            output = logits_of(model, padded_batch("deepseek"))
        gradients.append(gradients_of(model, output))
    for each in gradients[1:]:
        assert_same_gradients(each, gradients[0])


@slow
@pytest.mark.parametrize(("name", "observe"), [("deepseek", False), ("qwen3", True)])
def test_sub_batches_record_and_replay_the_routes_of_the_whole_batch(name, observe):
    whole, cut = unbalance(tiny_model(name)), in_sub_batches(unbalance(tiny_model(name)))
    batch, results = padded_batch(name), []
    given = [routes_for(64), routes_for(64)[::-1].copy()]
    given[0][52:] = 0
    for model in whole, cut:
        qb.attach(model, observe=observe)
        with qb.paused(model), qb.record_routes(model) as recording:
            logits_of(model, batch)
        with replaying(model, given):
            output = logits_of(model, batch) + 2 * logits_of(model, batch)
        results.append((recording.routes, gradients_of(model, output), step(model).load))
    np.testing.assert_array_equal(results[1][0], results[0][0])
    assert_same_gradients(results[1][1], results[0][1])
    np.testing.assert_array_equal(results[1][2], results[0][2])


@slow
@pytest.mark.parametrize("name", ["qwen3", "glm"])
def test_the_routes_of_a_generated_batch_replay_on_its_whole_sequences(name):
    model, prompts = unbalance(tiny_model(name, use_cache=True)), token_ids(4)[:, :6]
    model.eval()
    qb.attach(model, observe=True)
    with qb.record_routes(model) as recording:
        answers = model.generate(prompts, max_new_tokens=5, decode_strategy="greedy_search")[0]
    assert recording.routes.shape == [4, 10, LAYERS, TOP_K]
    ids = paddle.concat([prompts, answers], 1)
    with qb.replay_routes(model, recording.routes) as replay:
        model(ids, attention_mask=paddle.ones_like(ids))
    assert replay.tokens.tolist() == [40, 40] and not replay.changed.any()


@slow
def test_the_rows_of_a_beam_search_are_not_taken_for_sequences():
    model = tiny_model("qwen3", use_cache=True)
    model.eval()
    qb.attach(model, observe=True)
    options = {"decode_strategy": "beam_search", "num_beams": 2, "max_new_tokens": 3}
    with qb.record_routes(model) as recording:
        model.generate(token_ids(2)[:, :6], **options)
    with pytest.raises(ValueError, match="beam search moves its hypotheses"):
        _ = recording.routes
    assert [len(each) for each in recording.micro_batches] == [24, 4, 4]


@slow
def test_ernies_all_to_all_block_refuses_a_replay_by_name():
    model = tiny_model("ernie-pretrain")
    qb.attach(model, observe=True)
    with pytest.raises(
        ValueError, match=r"recorded, but not replayed: ERNIE's all-to-all MOELayer"
    ):
        replaying(model, routes_for(64)).__enter__()


@slow
def test_ernie_vl_replays_a_batch_without_images():
    model, batch = unbalance(tiny_model("ernie-vl")), tiny_batch("ernie-vl", 2, images=False)
    qb.attach(model, observe=True)
    routes = routes_for(64)
    with replaying(model, routes.repeat(2, 1)), watching_choices("ernie-vl") as choices:
        logits_of(model, batch)
    np.testing.assert_array_equal(choices, routes.swapaxes(0, 1))
    assert step(model).tokens.tolist() == [64, 0] * LAYERS


@slow
def test_a_block_whose_top_k_is_out_of_reach_is_counted_but_not_recorded():
    model = tiny_model("qwen3")
    block = model.model.layers[1].mlp
    block.forward = lambda hidden: type(block).forward(block, hidden)
    qb.attach(model, observe=True)
    model(token_ids(1))
    assert step(model).tokens.tolist() == [32, 32]
    with pytest.raises(ValueError, match=r"layers.1.mlp.gate cannot be recorded.*paddle.topk"):
        qb.record_routes(model).__enter__()


@slow
def test_gpt_oss_is_refused_in_the_mode_that_the_framework_computes_wrongly():
    model, ids = unbalance(tiny_model("gpt-oss")), token_ids(1)
    trained = model(ids)[0].numpy()
    model.eval()
    qb.attach(model, observe=True)
    assert abs(model(ids)[0].numpy() - trained).max() > 1e-5
    with pytest.raises(ValueError, match=r"ran in eval\(\) mode.*model.train\(\)"):
        step(model)
    with pytest.raises(ValueError, match="cannot record"), qb.record_routes(model):
        model(ids)
    model(ids)  # as a Trainer's evaluation before it trains
    qb.QuantileBalancingCallback().on_train_begin(model=model)
    model.train()
    model(ids)
    assert step(model).tokens.tolist() == [32, 32]


def check_replay(build, run, routes, reentrant):
    """`run(layer, hidden)` returns a tensor that depends on every route and weight."""
    stock, ours = build(), build()
    hidden = paddle.to_tensor(hidden_states(len(routes), size=32).numpy()[0], stop_gradient=False)
    own = run(stock, hidden).numpy()
    qb.attach(ours, observe=True)
    with qb.paused(ours), qb.record_routes(ours) as recording:
        assert run(ours, hidden).numpy().tobytes() == own.tobytes()
    with qb.paused(ours), replaying(ours, recording.routes):
        np.testing.assert_array_equal(run(ours, hidden), own)
    with choosing(routes, [stock]):
        expected = run(stock, hidden)
    with replaying(ours, routes):
        output = recompute(lambda x: run(ours, x), hidden, use_reentrant=reentrant)
    np.testing.assert_array_equal(output, expected)
    assert_same_gradients(gradients_of(ours, output), gradients_of(stock, expected))
    np.testing.assert_array_equal(step(ours).load, loads(routes, EXPERTS))


@slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["MoEGate", "Glm4MoeTopkFlexRouter", "StandardMoEGate"])
def test_the_gates_of_expert_parallel_layers_replay(kind, reentrant):
    def build():
        gate = expert_parallel_gate(kind)
        gate.weight.set_value(
            np.random.default_rng(0).normal(0, 0.2, gate.weight.shape).astype("f")
        )
        return gate

    dense_weights = 3 if kind == "StandardMoEGate" else 0
    check_replay(build, lambda gate, x: gate(x)[dense_weights], routes_for(24, 1), reentrant)


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_qwens_expert_parallel_block_replays(reentrant):
    check_replay(expert_parallel_block, lambda block, x: block(x), routes_for(24, 1), reentrant)


FLEET = {
    "eager": {},
    "fused": {"moe_topk_fusion": True},
    "fused and normalized": {"moe_topk_fusion": True, "topk_method": "noaux_tc"},
    "greedy": {"topk_method": "greedy", "norm_topk_prob": False},
    "without masks": {"stand_in": RouterBeforeMasks, "topk_method": "noaux_tc"},
    "hashed": {"moe_n_hash_layers": 1},
}
IDS = paddle.to_tensor([[5, 9, 3] * 3 + [0] * 3])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("settings", FLEET.values(), ids=FLEET)
def test_paddlefleets_router_records_and_replays(settings, reentrant):
    ours, stock, hidden = make_router(**settings), make_router(**settings), hidden_states(12)
    _, own_weights, own, *_ = stock(hidden, IDS)
    qb.attach(ours, observe=True, shadow=True)
    config, routes = ours.config, routes_for(12, 1)
    with qb.paused(ours), qb.record_routes(ours) as recording:
        assert ours(hidden, IDS)[1].numpy().tobytes() == own_weights.numpy().tobytes()
    np.testing.assert_array_equal(recording.routes.numpy()[:, 0].astype(np.int8), own)

    with replaying(ours, [routes, routes]):
        indices = ours(hidden, IDS)[2].numpy()
        weights = recompute(lambda x: ours(x, IDS)[1], hidden, use_reentrant=reentrant)[:9]
    np.testing.assert_array_equal(indices, [*routes[:9, 0], *[[-1, -1]] * 3])
    scores = paddle.nn.functional.sigmoid(hidden[0, :9] @ stock.weight.T)
    expected = scores.take_along_axis(paddle.to_tensor(routes[:9, 0], "int64"), 1)
    if stock.norm_topk_prob:
        expected = expected / expected.sum(1, keepdim=True)
    np.testing.assert_allclose(weights, expected, rtol=1e-6)
    assert_same_gradients(gradients_of(ours, weights), gradients_of(stock, expected))
    np.testing.assert_array_equal(step(ours).load, 2 * np.array(loads(routes[:9], EXPERTS)))
    assert ours.config is config
    assert ours(hidden, IDS)[1].numpy().tobytes() == own_weights.numpy().tobytes()


def test_a_fused_routers_tokens_without_a_route_choose_as_its_kernel_does():
    settings = {"topk_method": "noaux_tc", "n_group": 4, "topk_group": 2, "moe_topk_fusion": True}
    router, hidden = make_router(**settings), hidden_states()
    set_bias(router, np.linspace(-0.9, -0.5, EXPERTS))  # at which the eager branch differs
    stock = router(hidden)[2]
    qb.attach(router, observe=True)
    with qb.replay_routes(router, np.full([256, 1, TOP_K], -1)):
        np.testing.assert_array_equal(router(hidden)[2], stock)
