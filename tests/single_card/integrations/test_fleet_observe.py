"""Observing PaddleFleet's routers, which go on choosing and balancing by themselves."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from tests.support.balancing import state_bytes, step
from tests.support.fleet_router import EXPERTS, framework_callback, hidden_states, make_router

fused_or_not = pytest.mark.parametrize("fused", [False, True])
IDS = paddle.to_tensor([[5] * 100 + [0] * 28])


def as_trainer(model, *callbacks):
    return SimpleNamespace(model=model, callback_handler=SimpleNamespace(callbacks=list(callbacks)))


@fused_or_not
def test_the_framework_keeps_its_path_its_counts_and_its_callback(fused):
    ours, theirs = (make_router(moe_topk_fusion=fused) for _ in range(2))
    ours(hidden_states()), theirs(hidden_states())  # What it has counted so far is its own too.
    trainer = as_trainer(ours, framework_callback(ours))
    callback = qb.install(trainer, observe=True)
    assert ours.config.moe_topk_fusion == fused
    for seed in range(3):
        _, weights, indices, *_ = theirs(hidden_states(128, seed), IDS)
        assert ours(hidden_states(128, seed), IDS)[1].numpy().tobytes() == weights.numpy().tobytes()
        for each in trainer.callback_handler.callbacks:
            each.on_optimizer_end(model=ours)
        framework_callback(theirs).on_optimizer_end(model=theirs)
        load = np.bincount(indices.numpy()[:100].ravel(), minlength=EXPERTS)
        np.testing.assert_array_equal(callback.stats.load, [load])
        assert state_bytes(ours) == state_bytes(theirs) and not callback.stats.updated.any()


@fused_or_not
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_counts_once(fused, reentrant):
    router = make_router(topk_method="noaux_tc", moe_topk_fusion=fused)
    qb.attach(router, observe=True)
    recompute(lambda x: router(x)[1], hidden_states(64), use_reentrant=reentrant).sum().backward()
    assert step(router).tokens.tolist() == [64]


def test_hash_layers_are_observed_too():
    model = paddle.nn.LayerList([make_router(moe_n_hash_layers=1), make_router()])
    assert qb.attach(model, observe=True, shadow=True) == ["0", "1"]
    for router in model:
        router(hidden_states(128), IDS)
    stats = step(model)
    assert stats.tokens.tolist() == [100, 100] and stats.has_bias.tolist() == [False, True]
    assert np.isnan(stats.shadow_max_vio).tolist() == [True, False]


@fused_or_not
def test_the_shadow_has_the_max_vio_that_balancing_gives(fused):
    observed, balanced = (make_router(moe_topk_fusion=fused) for _ in range(2))
    qb.attach(observed, observe=True, shadow=True)
    qb.attach(balanced)
    for seed in range(6):
        observed(hidden_states(128, seed), IDS), balanced(hidden_states(128, seed), IDS)
        stats = step(observed)
        assert stats.shadow_max_vio[0] == step(balanced).max_vio[0]
    assert stats.shadow_max_vio[0] < stats.max_vio[0] / 2


def test_a_shadow_needs_observe_and_a_bias(our_warnings):
    with pytest.raises(ValueError, match="shadow=True needs observe=True"):
        qb.install(as_trainer(make_router()), shadow=True)
    with pytest.raises(ValueError, match="observe must be True or False"):
        qb.attach(make_router(), observe="false")
    qb.attach(make_router(topk_method="greedy"), observe=True, shadow=True)
    assert "shadow=True does nothing" in our_warnings()[0]


def test_install_balances_a_model_that_was_observed_and_the_other_way_round():
    trainer = as_trainer(make_router(moe_topk_fusion=True))
    for observe in True, False, True:
        callback = qb.install(trainer, observe=observe)
        (layer,) = routed_layers(trainer.model).values()
        assert (layer.estimator is None) == trainer.model.config.moe_topk_fusion == observe
        assert trainer.callback_handler.callbacks == [callback]


def test_a_wrapper_added_after_attach_outlasts_it():
    router = make_router()
    qb.attach(router, observe=True)
    router.forward = wrapper = mock.Mock(wraps=router.forward)
    qb.attach(router, observe=True)
    router(hidden_states(10))
    assert step(router).tokens.tolist() == [10] and wrapper.call_count == 1
    qb.detach(router)
    assert router.forward is wrapper


def test_an_observed_bias_of_16_bits_is_reported_as_it_was_in_that_step():
    router = make_router()
    qb.attach(router, observe=True)
    router.e_score_correction_bias = paddle.full([EXPERTS], 0.5).astype("float16")
    stats = step(router)
    router.e_score_correction_bias.zero_()
    assert stats.bias[0].tolist() == [0.5] * EXPERTS
