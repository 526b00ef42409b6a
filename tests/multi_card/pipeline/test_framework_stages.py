"""A framework's model whose first stage has no router."""

from types import SimpleNamespace

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from tests.support.fleet_router import hidden_states, make_router, set_bias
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


@pytest.mark.parametrize("routers", ["attached", "left as they are", "ours", "observed"])
def test_every_stage_refuses_to_balance_a_router_that_two_stages_share(routers):
    class Block(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([2])
            self.gate = qb.QuantileRouter(4, 4, 2) if routers == "ours" else make_router()

    topology = fleet.get_hybrid_communicate_group().topology()
    model = PipelineLayer([SharedLayerDesc("moe", Block) for _ in range(2)], topology=topology)
    if routers in ("attached", "observed"):
        qb.attach(model, observe=routers == "observed")
    if routers == "observed":
        assert qb.QuantileBalancingCallback().step(model).names == ["shared_layers.moe.gate"]
        return
    with pytest.raises(ValueError, match=r"shared_layers\.moe\.gate.*stages 0 and 1 share it"):
        qb.QuantileBalancingCallback().step(model)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_fault_in_one_stage_stops_every_stage_in_the_same_step(steps_before):
    model, callback, steps = my_stage(), qb.QuantileBalancingCallback(), 0
    qb.attach(model)
    with pytest.raises(ValueError, match=r"bias of 0 .*NaN"):
        while steps < 100:
            if steps == steps_before and dist.get_rank():
                set_bias(model[0], [float("nan")] * 8)
            callback.step(model)
            steps += 1
    assert steps == (99 if steps_before else 0)


def test_every_stage_refuses_if_none_has_a_router():
    with pytest.raises(ValueError, match="nothing to balance"):
        qb.QuantileBalancingCallback().step(paddle.nn.Linear(2, 2))


def test_every_stage_leaves_a_model_alone_if_one_can_tell_that_it_is_trained():
    model = paddle.nn.LayerList([make_router(topk_method="noaux_tc")])
    model[0].e_score_correction_bias.fill_(dist.get_rank())
    trainer = SimpleNamespace(model=model, callback_handler=SimpleNamespace(callbacks=[]))
    assert qb.install(trainer).step(model).observed.all()
