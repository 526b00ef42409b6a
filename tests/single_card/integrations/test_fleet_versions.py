"""PaddleFleet routers of other versions, which lack methods and attributes that today's has."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from tests.single_card.integrations.bare_routers import (
    QUANTILE_ROUTERS,
    BareRouter,
    RouterWithTopK,
    SignRuleRouter,
    first_rows,
    uneven_scores,
)
from tests.support.balancing import counted, step
from tests.support.fleet_router import (
    EXPERTS,
    MoEQuantileBalancingCallback,
    StandInRouter,
    bias_of,
    hidden_states,
    make_router,
    max_vio,
)

each_version = pytest.mark.parametrize("version", QUANTILE_ROUTERS)
fused_or_not = pytest.mark.parametrize("fused", [False, True])
FORMS = [
    {"range_form": "floats", "bins": 97},
    {"range_form": "0-D buffers", "shape": (1, EXPERTS)},
    {"range_form": "[1] buffers", "bins": 2},
]


def assert_follows_the_framework(ours, theirs):
    for seed in range(3):
        inputs = uneven_scores(96, seed), first_rows(80, 96)
        np.testing.assert_array_equal(ours(*inputs)[2], theirs(*inputs)[2])
        np.testing.assert_array_equal(ours.qb_histogram, theirs.qb_histogram)
        np.testing.assert_array_equal(step(ours).load[0], theirs.expert_usage)
        MoEQuantileBalancingCallback().on_optimizer_end(model=theirs)
        for name in "e_score_correction_bias", "qb_bin_min", "qb_bin_max", "qb_histogram":
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6)
        theirs.e_score_correction_bias.set_value(ours.e_score_correction_bias)
        theirs.qb_bin_min, theirs.qb_bin_max = ours.qb_bin_min + 0, ours.qb_bin_max + 0
    assert bias_of(ours).any() and not ours.expert_usage.numpy().any()


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_bare_router_ends_each_step_as_under_the_framework(form, attached):
    ours = BareRouter(**form)
    if attached:
        qb.attach(ours, method="k3")
    assert_follows_the_framework(ours, BareRouter(**form))


@fused_or_not
@pytest.mark.parametrize("version", QUANTILE_ROUTERS[1:])
def test_k3_gives_each_versions_own_counts_and_bias(version, fused):
    ours = version(fused=fused)
    qb.attach(ours, method="k3")
    assert_follows_the_framework(ours, version(fused=fused))


@fused_or_not
@each_version
@pytest.mark.parametrize("reentrant", [False, True])
def test_every_training_token_counts_once(version, fused, reentrant):
    model = paddle.nn.LayerList([version(fused=fused) for _ in range(3)])
    qb.attach(model)
    scores = uneven_scores(64)
    for router in model:
        weights = recompute(lambda x, r=router: r(x)[1].square(), scores, use_reentrant=reentrant)
        scores = scores + weights.sum() * 1e-6
    scores.sum().backward()
    model[0](uneven_scores(5))
    with qb.paused(model):
        model[1](uneven_scores(7))
    model.eval()
    model[2](uneven_scores(9))
    assert [counted(each) for each in routed_layers(model).values()] == [69, 64, 64]


@pytest.mark.parametrize("version", [BareRouter, SignRuleRouter])
def test_margin_balances_and_leaves_padding_out(version, our_warnings):
    router, scores = version(), uneven_scores(1024)
    qb.attach(router)
    assert max_vio(router, scores) > 0.5
    for _ in range(6):
        assert (router(scores, first_rows(1000, 1024))[2].numpy()[1000:] == -1).all()
        assert step(router).tokens.tolist() == [1000]
    assert max_vio(router, scores[:1000]) < 0.05 and not our_warnings()


def test_a_router_may_change_between_eager_and_fused_routing():
    router = RouterWithTopK()
    qb.attach(router)
    for router.fused in False, True, False:
        router(uneven_scores(10))
    assert step(router).tokens.tolist() == [30]


def test_a_path_that_bypasses_the_counting_is_refused_in_its_first_training_pass():
    router = SignRuleRouter(fused=True)
    qb.attach(router)
    with paddle.no_grad():
        router(uneven_scores())
    with pytest.raises(ValueError, match=r"path that paddle_qb does not know.*only observed"):
        router(uneven_scores())
    qb.attach(router, observe=True)
    router(uneven_scores(10))
    assert step(router).tokens.tolist() == [10]


@pytest.mark.parametrize("observe", [False, True])
def test_a_path_that_bypasses_a_replay_is_refused_before_the_experts_run(observe):
    router = RouterWithTopK(fused=True)
    qb.attach(router, observe=observe)
    refusal = pytest.raises(ValueError, match=r"path that paddle_qb does not know.*replayed")
    with refusal, qb.replay_routes(router, np.array([[[0, 1]]] * 4)):
        router(uneven_scores(4))


@pytest.mark.parametrize("paused_pass", ["forward", "backward"])
def test_a_router_that_counts_in_backward_is_paused_as_its_forward_pass_was(paused_pass):
    router = BareRouter()
    qb.attach(router)

    def pause_in(name):
        return qb.paused(router) if name == paused_pass else contextlib.nullcontext()

    with pause_in("forward"):
        weights = recompute(lambda x: router(x)[1], uneven_scores(64), use_reentrant=True)
    with pause_in("backward"):
        weights.sum().backward()
    assert step(router).tokens.tolist() == [0 if paused_pass == "forward" else 64]


def test_an_observed_router_without_a_top_k_method_is_recorded_but_not_replayed():
    router = BareRouter()
    qb.attach(router, observe=True)
    with qb.record_routes(router) as recording:
        indices = router(uneven_scores(6))[2]
    assert recording.routes[:, 0].tolist() == indices.tolist()
    with pytest.raises(ValueError, match=r"recorded, but not replayed.*no _call_topk_method"):
        qb.replay_routes(router, recording.routes).__enter__()


def test_a_fusion_flag_on_the_router_itself_is_turned_off_until_detach():
    router = SignRuleRouter()
    router.moe_topk_fusion = True
    qb.attach(router)
    assert not router.moe_topk_fusion
    qb.detach(router)
    assert router.moe_topk_fusion


def test_a_router_with_nothing_to_replace_is_refused_by_name():
    class Closed(SignRuleRouter):
        _topk_noaux_tc = None

    with pytest.raises(ValueError, match=r"attach to 0: .*no _call_topk_method or _topk_noaux_tc"):
        qb.attach([Closed()])


def test_replay_is_refused_where_the_router_chooses_for_itself():
    router = BareRouter()
    qb.attach(router)
    with pytest.raises(ValueError, match="chooses its experts itself"), qb.record_routes(router):
        router(uneven_scores())
    router(uneven_scores(10))
    assert step(router).tokens.tolist() == [10]


@pytest.mark.parametrize("attached", [False, True])
def test_a_router_needs_no_config_and_no_expert_usage(attached):
    router = BareRouter()
    del router.config, router.expert_usage
    if attached:
        qb.attach(router)
    router(uneven_scores())
    assert step(router).updated.all()


@pytest.mark.parametrize("attached", [False, True])
def test_topk_group_means_nothing_without_groups(attached):
    router = make_router(stand_in=StandInRouter, topk_group=4)
    if attached:
        qb.attach(router)
    router(hidden_states())
    assert step(router).updated.all()


def test_the_callback_follows_a_histogram_that_was_resized():
    ours = BareRouter(bins=1000)
    step(ours)
    ours.qb_n_bins, ours.qb_histogram = 50, paddle.zeros([EXPERTS, 50], "int32")
    assert_follows_the_framework(ours, BareRouter(bins=50))


def test_the_callback_names_a_router_that_it_cannot_read():
    router = BareRouter()
    router.num_experts_per_tok = EXPERTS
    with pytest.raises(ValueError, match="cannot balance gate: top_k=8"):
        step(paddle.nn.LayerDict({"gate": router}))


@pytest.mark.slow
def test_to_static_counts_every_call():
    class Traceable(SignRuleRouter):
        def forward(self, scores):
            return self._topk_noaux_tc(scores * 2, self.num_experts_per_tok, 1, 1)[0] * 2

    router = Traceable()
    qb.attach(router)
    paddle.jit.to_static(router)
    for _ in range(3):
        router(uneven_scores(10))
    assert step(router).tokens.tolist() == [30]


@pytest.mark.slow
def test_to_static_takes_the_layer_around_an_observed_router_but_not_the_router():
    class Block(paddle.nn.Layer):
        def forward(self, hidden):
            return self.gate(hidden * 2)

    block = Block()
    block.gate = make_router()
    qb.attach(block, observe=True)
    with pytest.raises(AttributeError, match="cannot watch a method that to_static converts"):
        paddle.jit.to_static(block.gate)
    paddle.jit.to_static(block)
    for _ in range(3):
        block(hidden_states())
    assert step(block).tokens.tolist() == [768]


def test_a_converted_router_is_refused_before_any_is_observed():
    routers = paddle.nn.LayerList([make_router(), paddle.jit.to_static(make_router())])
    with pytest.raises(ValueError, match=r"cannot attach to 1: .* that to_static converts"):
        qb.attach(routers, observe=True)
    assert qb.detach(routers) == []
