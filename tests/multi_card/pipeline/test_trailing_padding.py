"""PaddleFormers' own pipeline classes on two stages, of which only the first sees the ids.

Importing PaddleFormers changes Paddle, so this file's name puts it last in its launch.
"""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_qb as qb
from examples.tiny_paddleformers import PAD
from tests.single_card.packing.moe import loads, random_routes
from tests.support.balancing import step
from tests.support.families import EXPERTS, TOP_K, in_sub_batches, tiny_batch, tiny_pipeline
from tests.support.formers import token_ids, unbalance

REAL = np.arange(32) < np.array([[20], [9], [2], [1]])


def padded_ids():
    return token_ids(4).masked_fill(paddle.to_tensor(~REAL), PAD)


def runner(stage, strategy):
    """A function that trains on two micro-batches, and returns the loss and the gradients."""
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    model = fleet.distributed_model(stage)

    def run(*others, batch=None):
        labels = token_ids(4), paddle.to_tensor(REAL * 1)
        loss = model.forward_backward_pipeline(batch or [(padded_ids(), *others), labels])
        gradients = [x.grad.numpy().tobytes() for x in stage.parameters() if x.grad is not None]
        stage.clear_gradients()
        return loss.item(), gradients

    return run


@pytest.mark.parametrize(
    ("family", "changes", "cut"),
    [
        ("deepseek", {}, False),
        ("deepseek", {}, True),
        ("deepseek", {"first_k_dense_replace": 1}, False),  # The first stage has no router.
        ("glm", {}, False),
        ("qwen3", {}, False),
    ],
)
def test_no_stage_counts_trailing_pad_ids_and_nothing_else_changes(family, changes, cut, strategy):
    stage = unbalance(tiny_pipeline(family, **changes))
    run = runner(in_sub_batches(stage) if cut else stage, strategy)
    stock = run()  # after which fleet has fixed the shapes that it sends
    names = qb.attach(stage, observe=True)
    assert len(names) == (dist.get_rank() if changes else 1)
    assert run() == stock
    assert step(stage).tokens.tolist() == [32] * len(names)
    qb.detach(stage)
    assert run() == stock


def test_a_mask_over_the_keys_alone_goes_before_the_ids(strategy):
    stage = tiny_pipeline("qwen3")
    qb.attach(stage, observe=True)
    runner(stage, strategy)((paddle.arange(32) < 25).astype("int64").tile([4, 1]))
    assert step(stage).tokens.tolist() == [100]


def test_observed_stages_replay_their_layers(strategy):
    stage = tiny_pipeline("qwen3")
    qb.attach(stage, observe=True)
    routes, layers = random_routes(128, 2, EXPERTS, TOP_K).numpy(), [dist.get_rank()]
    with qb.replay_routes(stage, np.split(routes, 2), layers=layers, allow_unrelated=True):
        runner(stage, strategy)()
    np.testing.assert_array_equal(step(stage).load, loads(routes[REAL.ravel()][:, layers], EXPERTS))


def assert_a_tensor_of_ours_carries_the_padding(build, strategy, batch, tokens):
    """Fleet fixes the shapes that it sends, so the stock job gets a pipeline of its own."""
    results = []
    for is_observed in False, True:
        stage = unbalance(build())
        if is_observed:
            qb.attach(stage, observe=True)
        results.append(runner(stage, strategy)(batch=batch))
    assert results[0] == results[1] and results[0][1]
    assert step(stage).tokens.tolist() == tokens


def test_ernie_pretrain_counts_no_pad_ids_though_it_sends_only_hidden_states(strategy):
    def build():
        return tiny_pipeline("ernie-pretrain")

    batch = [padded_ids(), token_ids(4)]
    assert_a_tensor_of_ours_carries_the_padding(build, strategy, batch, [32])


def test_ernie_vl_counts_no_pad_ids_though_its_mask_takes_them_for_a_sequence(strategy):
    def build():
        stage = tiny_pipeline("ernie-vl", pp_seg_method="layer:ErnieDecoderLayer")
        for layer in stage.sublayers():
            if hasattr(layer, "attn_func"):  # Attention by row indices needs a GPU.
                layer.attn_func = lambda _q, _k, values, *_: (values.flatten(2), None)
        return stage

    rows = tiny_batch("ernie-vl", 4, images=False)
    types, positions = rows["token_type_ids"], rows["position_ids"]
    offsets = paddle.to_tensor([[0, length, 32] for length in REAL.sum(1).tolist()])
    inputs = types, padded_ids(), offsets, None, None, None, positions
    batch = [inputs, (types[:, 1:], token_ids(4))]
    assert_a_tensor_of_ours_carries_the_padding(build, strategy, batch, [32, 0])
