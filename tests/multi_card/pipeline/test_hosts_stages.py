"""A host's model whose first stage has no router."""

import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from tests.support.fleet_router import hidden_states, make_router
from tests.support.ranks import from_every_rank


def my_stage():
    return paddle.nn.LayerList([make_router() if dist.get_rank() else paddle.nn.Linear(2, 2)])


def test_attach_fails_only_if_no_stage_has_a_router():
    assert qb.attach(my_stage()) == ["0"] * dist.get_rank()
    with pytest.raises(ValueError, match="found no router"):
        qb.attach(paddle.nn.Linear(2, 2))


def test_every_stage_refuses_to_balance_a_model_without_a_bias():
    stage = make_router(topk_method="greedy") if dist.get_rank() else paddle.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="has no routing bias"):
        qb.attach(stage)
    assert len(qb.attach(stage, observe=True)) == dist.get_rank()


def test_every_stage_refuses_if_one_cannot_attach():
    router = make_router()
    if dist.get_rank():
        router.e_score_correction_bias = router.e_score_correction_bias.astype("float16")
    with pytest.raises(ValueError, match="keep it in float32"):
        qb.attach(router)
    assert not routed_layers(router)
    assert len(qb.attach(router, observe=True)) == 1


def test_rank_0_reports_and_saves_for_the_other_stage(shared_folder):
    trained, resumed, callback = my_stage(), my_stage(), qb.QuantileBalancingCallback()
    for model in trained, resumed:
        qb.attach(model)
    if dist.get_rank():
        trained[0](hidden_states())
    stats, logs = callback.step(trained), {"loss": 1.0}
    callback.on_log(logs=logs)
    (load,) = from_every_rank(stats.load)[1]
    assert (logs["moe_max_load"], logs["moe_min_load"]) == (load.max(), load.min())
    assert logs["moe_max_vio"] == load.max() / load.mean() - 1

    callback.save_state(trained, shared_folder)
    callback.load_state(resumed, shared_folder)
    assert [each.estimator.state["steps"].item() for each in routed_layers(resumed).values()] == [
        1
    ] * dist.get_rank()
