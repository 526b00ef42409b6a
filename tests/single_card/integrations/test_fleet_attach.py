"""Our kernel behind PaddleFleet's routers."""

import copy
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from tests.support.balancing import counted, state_bytes, step
from tests.support.fleet_router import (
    EXPERTS,
    RANGE_FORMS,
    FusedTopK,
    RouterBeforeMasks,
    StandInRouter,
    bias_of,
    framework_callback,
    hidden_states,
    make_router,
    max_vio,
    set_bias,
)

GROUPED = {"topk_method": "noaux_tc", "n_group": 4, "topk_group": 2}
fused_or_not = pytest.mark.parametrize("fused", [False, True])
either_topk_method = pytest.mark.parametrize("topk_method", ["quantile_balancing", "noaux_tc"])


def balancer_of(router):
    (balancer,) = routed_layers(router).values()
    return balancer


class SavesOnlyWhatTrains(paddle.nn.Sequential):
    """As PaddleFormers' `LoRAModel` does."""

    def get_trainable_state_dict(self):
        return {name: each for name, each in self.state_dict().items() if not each.stop_gradient}


def test_only_a_bias_inside_lora_is_refused_and_only_if_its_gate_trains():
    before, inside, after = routers = [make_router() for _ in range(3)]
    model = paddle.nn.LayerList([before, SavesOnlyWhatTrains(inside), after])
    qb.attach(model)
    with pytest.raises(ValueError, match=r"cannot balance 1\.0, since the LoRA adapter"):
        step(model)
    inside.weight.stop_gradient = True
    for router in routers:
        router(hidden_states(64))
    assert step(model).updated.tolist() == [True, False, True]


def ids_with_padding(real, padding):
    return paddle.to_tensor([[5] * real + [0] * padding])


@fused_or_not
@pytest.mark.parametrize("two_d", [False, True])
def test_k3_gives_the_frameworks_own_routes_counts_and_bias(fused, two_d):
    settings = {"moe_topk_fusion": fused, "gpt_model_use_experimental_version": two_d}
    ours, theirs = (make_router(qb_n_bins=300, **settings) for _ in range(2))
    qb.attach(ours, method="k3")
    for router in ours, theirs:
        qb.QuantileBalancingCallback().on_train_begin(model=router)
    for seed in range(4):
        inputs = hidden_states(128, seed), ids_with_padding(100, 28)
        (_, weights, indices, *_), (_, their_weights, their_indices, *_) = (
            router(*inputs) for router in (ours, theirs)
        )
        np.testing.assert_array_equal(indices, their_indices)
        assert (indices.numpy()[100:] == -1).all()
        np.testing.assert_allclose(weights, their_weights, atol=1e-7)
        np.testing.assert_array_equal(ours.qb_histogram, theirs.qb_histogram)
        np.testing.assert_array_equal(balancer_of(ours).counts.load, theirs.expert_usage)
        step(ours)
        framework_callback(theirs).on_optimizer_end(model=theirs)
        np.testing.assert_allclose(bias_of(ours), bias_of(theirs), atol=1e-6)


@fused_or_not
@either_topk_method
def test_it_balances_and_the_gate_gets_the_frameworks_gradient(fused, topk_method):
    ours, theirs = (make_router(topk_method=topk_method, moe_topk_fusion=fused) for _ in range(2))
    qb.attach(ours)
    hidden = hidden_states(1024)
    for router in ours, theirs:
        router(hidden)[1][:, 0].sum().backward()
    np.testing.assert_allclose(ours.weight.grad, theirs.weight.grad, rtol=1e-4, atol=1e-5)
    assert max_vio(ours, hidden) > 0.5
    for _ in range(6):
        step(ours)
        ours(hidden)
    assert max_vio(ours, hidden) < 0.05


@fused_or_not
@either_topk_method
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_counts_once(fused, topk_method, reentrant):
    router = make_router(topk_method=topk_method, moe_topk_fusion=fused)
    qb.attach(router)
    weights = recompute(lambda x: router(x)[1], hidden_states(64), use_reentrant=reentrant)
    weights.sum().backward()
    assert counted(balancer_of(router)) == 64


def test_evaluation_and_paused_passes_are_not_counted():
    router = make_router()
    qb.attach(router)
    router(hidden_states(64))
    router.eval()
    router(hidden_states(32))
    router.train()
    with qb.paused(router):
        router(hidden_states(16))
    router(hidden_states(64))
    assert step(router).tokens.tolist() == [128]
    assert not router.expert_usage.numpy().any()


def test_padding_is_found_in_versions_that_pass_no_mask():
    router = make_router(stand_in=RouterBeforeMasks, topk_method="noaux_tc")
    qb.attach(router)
    indices = router(hidden_states(16), ids_with_padding(10, 6))[2]
    assert counted(balancer_of(router)) == 10
    assert (indices.numpy()[10:] == -1).all()


@pytest.mark.parametrize("range_form", RANGE_FORMS)
def test_the_range_follows_a_bias_near_seven(range_form):
    router, hidden = make_router(stand_in=StandInRouter, range_form=range_form), hidden_states()
    set_bias(router, np.full(EXPERTS, 7))
    qb.attach(router, method="k3")
    for _ in range(4):
        bias = bias_of(router)
        assert np.asarray(router.qb_bin_min) == pytest.approx(bias.min() - 1)
        assert np.asarray(router.qb_bin_max) == pytest.approx(bias.max() + 1)
        router(hidden)
        step(router)
    assert max_vio(router, hidden) < 0.2


def test_the_balance_passes_from_the_framework_to_us_and_back():
    hidden, saved = hidden_states(2048), None
    for is_ours in False, True, False:
        router = make_router()
        if is_ours:
            qb.attach(router)
        if saved:
            assert router.set_state_dict(saved) == ([], [])
        callback = qb.QuantileBalancingCallback() if is_ours else framework_callback(router)
        for _ in range(8):
            router(hidden)
            callback.on_optimizer_end(model=router)
            assert not saved or max_vio(router, hidden) < 0.05
        saved = {key: value.numpy() for key, value in router.state_dict().items()}


def test_attach_changes_only_instances_and_detach_undoes_it():
    model = paddle.nn.LayerList(
        [make_router(moe_n_hash_layers=1), make_router(moe_topk_fusion=True), make_router()]
    )
    config, state = model[1].config, state_bytes(model)
    attributes = [dict(vars(each)) for each in (*model, type(model[1]))]
    assert qb.attach(model) == qb.attach(model, method="k3") == ["1", "2"]
    assert state_bytes(model) == state and len(model.sublayers()) == 3
    assert config.moe_topk_fusion and model[1].config.hidden_size == config.hidden_size

    assert qb.detach(model) == ["1", "2"] and qb.detach(model) == []
    assert [dict(vars(each)) for each in (*model, type(model[1]))] == attributes
    assert not model[1]._forward_pre_hooks
    model[1](hidden_states(10))
    assert model[1].qb_histogram.numpy().sum() == 10 * EXPERTS


def test_attaching_again_keeps_what_was_counted():
    router = make_router()
    qb.attach(router)
    router(hidden_states(10))
    qb.attach(router)
    router(hidden_states(5))
    assert step(router).tokens.tolist() == [15]


def test_what_the_framework_counted_before_attach_is_dropped():
    router = make_router()
    router(hidden_states(10))
    qb.attach(router, method="k3")
    router(hidden_states(5))
    assert counted(balancer_of(router)) == 5


@pytest.mark.parametrize("cast", ["to", "O2"])
def test_a_cast_to_bfloat16_leaves_the_bias_and_the_counts(cast):
    router = make_router(stand_in=StandInRouter)  # which does not ask AMP to spare it
    set_bias(router, np.linspace(6.817, 7.063, EXPERTS))
    qb.attach(router, method="k3")
    router(hidden_states(300))
    before = [buffer.numpy().tobytes() for buffer in router.buffers()]
    if cast == "to":
        paddle.nn.LayerList([router]).to(device="cpu", dtype="bfloat16")
    else:
        amp_initialize([router], "bfloat16", None)
    assert router.weight.dtype == paddle.bfloat16
    assert [buffer.numpy().tobytes() for buffer in router.buffers()] == before
    stats = step(router)
    assert stats.tokens.tolist() == [300] and stats.updated.all()


def test_a_shared_router_updates_once_and_a_frozen_one_piles_nothing_up():
    frozen, shared, single = (make_router() for _ in range(3))
    frozen.weight.stop_gradient = True
    model = paddle.nn.LayerList([frozen, shared, paddle.nn.LayerList([shared]), single])
    assert qb.attach(model) == ["0", "1", "3"]
    for seed in range(2):
        hidden = hidden_states(64, seed)
        for half in hidden.split(2, axis=1):
            shared(half)
        frozen(hidden)
        single(hidden)
        assert step(model).tokens.tolist() == [64] * 3
    np.testing.assert_array_equal(bias_of(shared), bias_of(single))
    assert bias_of(shared).any() and not bias_of(frozen).any()


def test_a_copy_of_the_model_has_its_own_bias_and_counts():
    router = make_router(moe_topk_fusion=True)
    qb.attach(router)
    twin = copy.deepcopy(router)
    twin(hidden_states(10))
    assert (counted(balancer_of(router)), counted(balancer_of(twin))) == (0, 10)
    step(twin)
    assert bias_of(twin).any() and not bias_of(router).any()


def test_finding_no_router_is_an_error_that_says_what_was_looked_for():
    with pytest.raises(ValueError, match=r"found no router.*PaddleFleet.*ERNIE 4.5.*Qwen3"):
        qb.attach(paddle.nn.Linear(2, 2))


def test_a_refusal_names_the_router_and_leaves_the_model_alone():
    model = paddle.nn.LayerList([make_router(), make_router()])
    model[1].e_score_correction_bias = model[1].e_score_correction_bias.astype("bfloat16")
    with pytest.raises(ValueError, match=r"cannot attach to 1: .*bfloat16"):
        qb.attach(model)
    assert not routed_layers(model)


def test_a_router_whose_k_changed_is_refused():
    router = make_router()
    qb.attach(router)
    router.num_experts_per_tok = 3
    with pytest.raises(ValueError, match="attach again"):
        router(hidden_states())


@pytest.mark.parametrize("cause", ["stop_gradient", "freeze_training", "freeze_at_step"])
def test_a_frozen_bias_that_the_framework_misroutes_with_is_served_as_trained(cause):
    ours, theirs = make_router(**GROUPED), make_router(**GROUPED)
    for router in ours, theirs:
        set_bias(router, np.linspace(-0.9, -0.5, EXPERTS))
    qb.attach(ours)
    hidden = hidden_states()
    assert (ours(hidden)[2] != theirs(hidden)[2]).any()
    ours.weight.stop_gradient = cause == "stop_gradient"
    args = SimpleNamespace(freeze_training=cause == "freeze_training")
    callback = qb.QuantileBalancingCallback(freeze_at_step=0 if cause == "freeze_at_step" else None)
    callback.on_train_begin(args, model=ours)
    for _ in range(2):
        np.testing.assert_array_equal(ours(hidden)[2], theirs(hidden)[2])
        callback.on_optimizer_end(args, model=ours)
    np.testing.assert_array_equal(bias_of(ours), bias_of(theirs))


def test_a_frozen_router_keeps_the_stock_routes_after_any_load():
    ours, theirs = make_router(**GROUPED), make_router(**GROUPED)
    ours.weight.stop_gradient = True
    qb.attach(ours)
    hidden, callback = hidden_states(), qb.QuantileBalancingCallback()
    for middle in 0.5, -0.7, 0.5:
        set_bias(theirs, np.linspace(middle - 0.2, middle + 0.2, EXPERTS))
        ours.set_state_dict(theirs.state_dict())
        np.testing.assert_array_equal(ours(hidden)[2], theirs(hidden)[2])
        assert callback.step(ours).tokens.tolist() == [256]


@pytest.mark.parametrize("attached", [False, True])
def test_a_step_reads_nothing_from_the_device(attached):
    model = paddle.nn.LayerList([make_router(), make_router(**GROUPED)])
    callback = qb.QuantileBalancingCallback()
    if attached:
        qb.attach(model)
    callback.step(model)  # The first checks the bias, and proves the kernel.
    reads = ("numpy", "item", "tolist", "__bool__", "__float__", "__int__")
    for _ in range(2):
        for router in model:
            router(hidden_states())
        with mock.patch.multiple(paddle.Tensor, **dict.fromkeys(reads, lambda *_: pytest.fail())):
            callback.step(model)
    assert callback.stats.updated.all()


def test_install_takes_the_place_of_paddlefleets_callback():
    router, reporter = make_router(), object()
    handler = SimpleNamespace(callbacks=[reporter, framework_callback(router)])
    callback = qb.install(SimpleNamespace(model=router, callback_handler=handler), method="k3")
    assert handler.callbacks == [callback, reporter]
    assert balancer_of(router).routing.num_bins == router.qb_n_bins


def test_install_leaves_out_no_router_of_a_partly_attached_model():
    model = paddle.nn.LayerList([make_router(topk_method="noaux_tc") for _ in range(2)])
    qb.attach(model[0])
    qb.install(SimpleNamespace(model=model, callback_handler=SimpleNamespace(callbacks=[])))
    assert list(routed_layers(model)) == ["0", "1"]


def test_a_frozen_job_that_was_fused_keeps_the_fused_kernels_routes():
    ours, theirs, eager = (make_router(**GROUPED, moe_topk_fusion=x) for x in (True, True, False))
    for router in ours, theirs, eager:
        set_bias(router, np.linspace(-0.9, -0.5, EXPERTS))
        router.weight.stop_gradient = True
    qb.attach(ours), qb.attach(ours)
    hidden = hidden_states(512)
    np.testing.assert_array_equal(ours(hidden)[2], theirs(hidden)[2])
    assert (eager(hidden)[2] != theirs(hidden)[2]).any(1).sum() > 100


@pytest.mark.parametrize("normalizes", [False, True])
def test_the_weights_are_those_of_the_fused_kernel(normalizes):
    settings = GROUPED | {"moe_topk_fusion": True, "norm_topk_prob": normalizes}
    ours, theirs = make_router(**settings), make_router(**settings)
    inputs = hidden_states(16), ids_with_padding(10, 6)
    for change in qb.attach, qb.attach, qb.detach:
        change(ours)
        np.testing.assert_allclose(ours(*inputs)[1], theirs(*inputs)[1], rtol=1e-6)


def test_norm_topk_prob_stays_the_users_setting():
    ours, theirs = (make_router(**GROUPED, moe_topk_fusion=True) for _ in range(2))
    qb.attach(ours)
    assert ours.norm_topk_prob is True
    for normalizes in True, False, True:
        ours.norm_topk_prob = theirs.norm_topk_prob = normalizes
        np.testing.assert_allclose(ours(hidden_states())[1], theirs(hidden_states())[1], rtol=1e-6)
        assert ours.norm_topk_prob is normalizes


@pytest.mark.slow
def test_a_fused_router_keeps_its_weights_under_to_static():
    ours, theirs = (make_router(**GROUPED, moe_topk_fusion=True) for _ in range(2))
    qb.attach(ours)
    paddle.jit.to_static(ours)
    for _ in range(2):
        np.testing.assert_allclose(ours(hidden_states())[1], theirs(hidden_states())[1], rtol=1e-6)
    assert ours.norm_topk_prob is True and step(ours).tokens.tolist() == [512]


def test_a_fused_branch_that_stays_on_still_normalizes():
    class AlwaysFused(StandInRouter):
        def _choose_eagerly(self, gates, sizes, valid):
            return FusedTopK.apply(gates, gates + self.e_score_correction_bias, sizes, False)

    router = make_router(stand_in=AlwaysFused, topk_method="noaux_tc", moe_topk_fusion=True)
    qb.attach(router)
    router.eval()  # Training on that branch is refused.
    np.testing.assert_allclose(router(hidden_states())[1].sum(-1), 1, rtol=1e-6)


def test_fusion_reads_as_off_however_the_config_is_asked():
    router = make_router(moe_topk_fusion=True)
    qb.attach(router)
    config = router.config
    assert config.moe_topk_fusion is config.get("moe_topk_fusion", True) is False
    assert (config.get("n_group"), config.get("no such setting", 7)) == (1, 7)


def test_grouped_scores_that_can_be_negative_are_observed_but_not_balanced():
    router = make_router(scoring_func="tanh", **GROUPED)
    with pytest.raises(ValueError, match=r"tanh scores can be negative.*observe=True"):
        qb.attach(router)
    assert qb.attach(router, observe=True) == qb.attach(make_router(scoring_func="tanh"))


@pytest.mark.parametrize("observe", [False, True])
@pytest.mark.parametrize(
    "dispatcher", ["alltoall", "deepep", "hybridep", "allgather", "moonep", "ringmoe", "new", None]
)
def test_only_a_dispatcher_that_we_know_gives_a_rank_peak(dispatcher, observe):
    router = make_router(moe_token_dispatcher_type=dispatcher)
    qb.attach(router, observe=observe)
    router(hidden_states())
    stats = qb.QuantileBalancingCallback(expert_parallel=4, log_every=1).step(router)
    if dispatcher in ("alltoall", "deepep", "hybridep"):
        assert stats.rank_peak[0] > 1 and stats.rank_peak_note is None
    else:
        assert np.isnan(stats.rank_peak[0]) and (dispatcher or "names no") in stats.rank_peak_note


def test_the_warning_of_ties_names_only_options_that_attach_has(our_warnings):
    router, callback = make_router(), qb.QuantileBalancingCallback()
    qb.attach(router)
    one_token_repeated = hidden_states(1).tile([1, 256, 1])
    for _ in range(80):
        router(one_token_repeated)
        assert callback.step(router).max_vio[0] > 0
    (warning,) = our_warnings()
    assert "many tokens tie" in warning and "observe=True" in warning
    assert "jitter" not in warning and "select_on" not in warning
