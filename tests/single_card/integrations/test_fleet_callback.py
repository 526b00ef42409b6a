"""Our callback on PaddleFleet routers that are left as they are."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from tests.support.fleet_router import (
    EXPERTS,
    RANGE_FORMS,
    StandInRouter,
    bias_of,
    framework_callback,
    hidden_states,
    make_router,
    max_vio,
    set_bias,
)


def range_of(router):
    return np.asarray(router.qb_bin_min).item(), np.asarray(router.qb_bin_max).item()


@pytest.mark.parametrize("range_form", RANGE_FORMS)
@pytest.mark.parametrize(("bins", "two_d"), [(1000, False), (97, True), (1, False)])
def test_it_leaves_a_router_as_the_frameworks_callback_would(range_form, bins, two_d):
    settings = {"qb_n_bins": bins, "gpt_model_use_experimental_version": two_d}
    ours, theirs = (
        make_router(stand_in=StandInRouter, range_form=range_form, **settings) for _ in range(2)
    )
    address = ours.e_score_correction_bias.data_ptr()
    for step in range(3):
        for router in ours, theirs:
            router(hidden_states(100, seed=step))
            router(hidden_states(31, seed=10 + step))
        qb.MoEQuantileBalancingCallback().on_optimizer_end(None, None, None, model=ours)
        framework_callback(theirs).on_optimizer_end(None, None, None, model=theirs)

        np.testing.assert_allclose(bias_of(ours), bias_of(theirs), atol=1e-6)
        np.testing.assert_allclose(range_of(ours), range_of(theirs), atol=1e-6)
        assert not ours.qb_histogram.numpy().any() and not ours.expert_usage.numpy().any()
    assert type(ours.qb_bin_min) is type(theirs.qb_bin_min)
    assert np.shape(ours.qb_bin_max) == np.shape(theirs.qb_bin_max)
    assert ours.e_score_correction_bias.shape == theirs.e_score_correction_bias.shape
    assert ours.e_score_correction_bias.data_ptr() == address
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize("ends", [(-1.0, 1.0), (-0.25, 3.0), (0.0, 0.0)])
def test_it_reads_the_histogram_in_the_routers_own_range(ends):
    ours, theirs = make_router(), make_router()
    for router in ours, theirs:
        router.qb_bin_min.fill_(ends[0])
        router.qb_bin_max.fill_(ends[1])
        router(hidden_states())
    stats = qb.MoEQuantileBalancingCallback().step(ours)
    framework_callback(theirs).on_optimizer_end(model=theirs)
    np.testing.assert_allclose(bias_of(ours), bias_of(theirs), atol=1e-6)
    assert stats.tokens.tolist() == [256] and stats.updated.all()


def test_hash_layers_are_skipped_and_an_idle_layer_keeps_its_bias():
    model = paddle.nn.LayerList([make_router(moe_n_hash_layers=1), make_router(), make_router()])
    model[1](hidden_states())
    stats = qb.MoEQuantileBalancingCallback().step(model)
    assert stats.names == ["1", "2"]
    assert bias_of(model[1]).any() and not bias_of(model[2]).any()


def test_a_call_without_a_model_does_nothing():
    callback = qb.MoEQuantileBalancingCallback()
    callback.on_optimizer_end(args=None, state=None, control=None)
    assert callback.stats is None


def imported_router(range_form):
    """A balanced bias near 7, as DeepSeek-V3's, with the bin range that a new router has."""
    trained, hidden = make_router(), hidden_states(2048)
    for _ in range(10):
        trained(hidden)
        qb.MoEQuantileBalancingCallback().step(trained)
    router = make_router(stand_in=StandInRouter, range_form=range_form)
    set_bias(router, bias_of(trained) + 7)
    assert max_vio(router, hidden) < 0.05
    return router, hidden


@pytest.mark.parametrize("range_form", RANGE_FORMS)
def test_the_range_is_fixed_when_training_begins(range_form):
    router, hidden = imported_router(range_form)
    callback = qb.MoEQuantileBalancingCallback()
    callback.on_train_begin(model=router)
    assert range_of(router) == pytest.approx((bias_of(router).min() - 1, bias_of(router).max() + 1))
    router(hidden)
    assert callback.step(router).updated.all()
    assert max_vio(router, hidden) < 0.05


def test_counts_from_a_range_that_was_never_fixed_are_dropped():
    router, hidden = imported_router("0-D buffers")
    callback = qb.MoEQuantileBalancingCallback()
    for is_updated in False, True:
        router(hidden)
        assert callback.step(router).updated.tolist() == [is_updated]
        assert max_vio(router, hidden) < 0.05


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("cause", ["freeze_training", "stop_gradient", "lr_ratio", "overflow"])
def test_what_the_framework_would_freeze_stays_frozen(attached, cause):
    router = make_router()
    set_bias(router, np.arange(EXPERTS) / 100)
    before = bias_of(router)
    if attached:
        qb.attach(router)
    router.weight.stop_gradient = cause == "stop_gradient"
    inner = paddle.optimizer.AdamW(parameters=router.parameters())
    inner._lr_ratio = lambda _: float(cause != "lr_ratio")  # the argument is refused on a CPU
    router(hidden_states())
    callback = qb.MoEQuantileBalancingCallback()
    callback.on_optimizer_end(
        SimpleNamespace(freeze_training=cause == "freeze_training"),
        model=router,
        optimizer=SimpleNamespace(_inner_opt=inner),
        scaler=SimpleNamespace(_cache_found_inf=cause == "overflow"),
    )
    np.testing.assert_array_equal(bias_of(router), before)
    assert callback.stats.tokens.tolist() == [256]
    assert not router.qb_histogram.numpy().any() and not router.expert_usage.numpy().any()


@pytest.mark.parametrize("moves", [1, 4])
def test_a_bias_that_something_else_keeps_moving_is_refused(moves):
    model = paddle.nn.LayerDict({"calm": make_router(), "restless": make_router()})
    callback = qb.QuantileBalancingCallback()
    for step in range(6):
        for router in model.values():
            router(hidden_states(32))
        callback.step(model)
        if step < moves:
            set_bias(model["restless"], bias_of(model["restless"]) + np.eye(EXPERTS)[0] / 1000)
    with pytest.raises(ValueError, match="bias of restless") if moves > 2 else nullcontext():
        callback.close()


def recomputed(router, reentrant, tokens=256):
    return recompute(lambda x: router(x)[1], hidden_states(tokens), use_reentrant=reentrant).sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_counts_once(reentrant):
    router, plain, callback = make_router(), make_router(), qb.QuantileBalancingCallback()
    callback.on_train_begin(model=router)
    recomputed(router, reentrant).backward()
    plain(hidden_states())
    assert callback.step(router).tokens.tolist() == callback.step(plain).tokens.tolist() == [256]
    np.testing.assert_array_equal(bias_of(router), bias_of(plain))


def test_what_recompute_doubled_before_the_callback_saw_the_router_is_dropped():
    router, callback = make_router(), qb.QuantileBalancingCallback()
    for tokens in 0, 256:
        recomputed(router, reentrant=False).backward()
        assert callback.step(router).tokens.tolist() == [tokens]


def test_neither_a_paused_pass_nor_an_evaluation_counts():
    router = make_router()
    router(hidden_states())
    histogram = router.qb_histogram.numpy()
    with qb.paused(router):
        router(hidden_states(100))
    router.eval()
    router(hidden_states(10))
    np.testing.assert_array_equal(router.qb_histogram, histogram)
    assert qb.QuantileBalancingCallback().step(router).tokens.tolist() == [256]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_counts_if_its_first_pass_was_not_paused(reentrant):
    router = make_router()
    with qb.paused(router):
        paused_loss = recomputed(router, reentrant, tokens=100)
    counted_loss = recomputed(router, reentrant)
    paused_loss.backward()
    with qb.paused(router):
        counted_loss.backward()
    assert qb.QuantileBalancingCallback().step(router).tokens.tolist() == [256]


def test_a_teacher_that_was_cast_to_16_bits_can_be_paused():
    teacher = make_router()
    teacher.e_score_correction_bias = teacher.e_score_correction_bias.astype("bfloat16")
    student = make_router()
    with qb.paused([teacher, student]):
        student(hidden_states())
    assert not student.qb_histogram.numpy().any()
    with pytest.raises(ValueError, match="keep it in float32"):
        qb.QuantileBalancingCallback().step(teacher)
