"""Replay under fleet's own 1F1B schedule and recompute, on two stages of two routers each."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import paddle_qb as qb
from tests.single_card.packing.moe import Block, Moe, loads, random_routes, tokens
from tests.support.balancing import step

MICRO_BATCHES, TOKENS = 4, 6


@pytest.mark.parametrize("recompute_interval", [0, 1])
def test_each_micro_batch_in_flight_keeps_its_routes(strategy, monkeypatch, recompute_interval):
    if paddle.get_device() == "cpu":  # the pipeline's recompute refuses it, by its name alone
        monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    hybrid = fleet.get_hybrid_communicate_group()
    strategy.pipeline_configs = {"accumulate_steps": MICRO_BATCHES, "micro_batch_size": TOKENS}
    stage = PipelineLayer(
        [LayerDesc(Block, seed=n) for n in range(4)],
        num_stages=2,
        loss_fn=paddle.nn.MSELoss(),
        recompute_interval=recompute_interval,
        recompute_ctx={"mp_group": hybrid.get_model_parallel_group()},
    )
    model = fleet.distributed_model(stage)
    layers = [2 * hybrid.get_stage_id(), 2 * hybrid.get_stage_id() + 1]
    routes = [random_routes(TOKENS, layers=4, seed=n) for n in range(MICRO_BATCHES)]
    hidden, target = tokens(MICRO_BATCHES * TOKENS), tokens(MICRO_BATCHES * TOKENS, 1).detach()

    with qb.replay_routes(model, routes, layers=layers):
        model.forward_backward_pipeline([hidden, target])
    whole = Moe(layers=4)
    with qb.replay_routes(whole, paddle.concat(routes)):
        paddle.nn.functional.mse_loss(whole(hidden), target).backward()

    gradients = [weight.grad.numpy() for weight in stage.parameters()]
    np.testing.assert_allclose(gradients, whole.gradients()[layers], rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(step(model).load, loads(paddle.concat(routes).numpy()[:, layers]))
