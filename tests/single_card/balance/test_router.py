import copy

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.utils.sequence_parallel_utils import is_sequence_parallel_parameter

import paddle_qb as qb
from tests.support.balancing import step
from tests.support.scores import SCORE_FUNCTIONS, sigmoid

FORMULAS = {
    "sigmoid": sigmoid,
    "softmax": SCORE_FUNCTIONS["softmax"],
    "sqrt-softplus": lambda logits: np.sqrt(np.logaddexp(0, logits)),
}


@pytest.mark.parametrize("score", FORMULAS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_bias_chooses_but_does_not_weigh(score, renormalize):
    paddle.seed(0)
    router = qb.QuantileRouter(16, 8, 2, score=score, renormalize=renormalize, scale=2.5)
    router.balancer.bias.set_value(np.eye(8, dtype="f4")[3] * 100)
    hidden = paddle.randn([4, 5, 16])
    weights, indices = router(hidden)

    scores = FORMULAS[score](hidden.numpy().reshape(20, 16) @ router.gate.weight.numpy())
    expected = np.take_along_axis(scores.reshape(4, 5, 8), indices.numpy(), -1)
    if renormalize:
        expected /= expected.sum(-1, keepdims=True)
    assert (indices.numpy()[..., 0] == 3).all()
    np.testing.assert_allclose(weights.numpy(), 2.5 * expected, rtol=1e-4)


def test_the_gate_gets_the_gradient_of_real_tokens_alone():
    router = qb.QuantileRouter(16, 8, 2)
    hidden, real = np.random.default_rng(0).standard_normal((6, 16), "f4"), np.arange(6) < 4
    hidden[~real] = np.nan
    weights, indices = router(paddle.to_tensor(hidden), paddle.to_tensor(real))
    weights.sum().backward()

    scores = sigmoid(hidden[real] @ router.gate.weight.numpy())
    chosen = np.eye(8)[indices.numpy()[real]].sum(1)
    expected = hidden[real].T @ (chosen * scores * (1 - scores))
    np.testing.assert_allclose(router.gate.weight.grad.numpy(), expected, atol=1e-5)
    assert not weights.numpy()[~real].any()


@pytest.mark.parametrize("score", FORMULAS)
def test_gradients_stay_finite_where_scores_underflow(score):
    router = qb.QuantileRouter(1, 4, 2, score=score, renormalize=True)
    router.gate.weight.set_value(np.array([[-200, -210, -220, -230]], "f4"))
    router(paddle.ones([3, 1]))[0][:, 0].sum().backward()
    assert np.isfinite(router.gate.weight.grad.numpy()).all()


def test_a_bfloat16_model_is_scored_in_float32(our_warnings):
    router = qb.QuantileRouter(16, 8, 2).to(dtype="bfloat16")
    weights, _ = router(paddle.randn([4, 16]).astype("bfloat16"))
    assert weights.dtype == paddle.float32
    assert our_warnings() == []


def test_no_tokens_give_no_weights():
    weights, indices = qb.QuantileRouter(16, 8, 2)(paddle.zeros([0, 16]))
    assert weights.shape == indices.shape == [0, 2]


def test_the_gate_may_lack_its_weight_between_its_hooks():
    """So it is under sharding stage 3."""
    router, hidden = qb.QuantileRouter(16, 8, 2), paddle.randn([4, 16])
    expected, gathered = router(hidden)[0].tolist(), router.gate.weight.detach().clone()
    router.gate.weight._clear_data()
    router.gate.register_forward_pre_hook(lambda gate, _: gathered._share_buffer_to(gate.weight))
    assert router(hidden)[0].tolist() == expected


@pytest.mark.parametrize("is_split", [False, True])
def test_a_sequence_parallel_gate_is_marked_for_fleet_and_so_is_its_copy(is_split):
    router = qb.QuantileRouter(16, 8, 2, sequence_parallel=is_split)
    for each in (router, copy.deepcopy(router)):
        assert is_sequence_parallel_parameter(each.gate.weight) == is_split


def test_freezing_a_router_freezes_its_bias():
    router = qb.QuantileRouter(16, 8, 2)
    for frozen in (True, False):
        router.frozen = frozen
        router(paddle.randn([64, 16]))
        assert (router.frozen, step(router).updated[0]) == (frozen, not frozen)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="hidden_size must be"):
        qb.QuantileRouter(16.0, 8, 2)
    with pytest.raises(ValueError, match="scale must be"):
        qb.QuantileRouter(16, 8, 2, scale=None)
    with pytest.raises(ValueError, match="not ndarray"):
        qb.QuantileRouter(16, 8, 2)(np.ones([4, 16], "f4"))
    with pytest.raises(ValueError, match="score must be"):
        qb.QuantileRouter(16, 8, 2, score="tanh")
    with pytest.raises(ValueError, match="needs method='margin'"):
        qb.QuantileRouter(16, 8, 2, select_on="logits", method="k3")
    with pytest.raises(ValueError, match="hidden_size=16"):
        qb.QuantileRouter(16, 8, 2)(paddle.ones([4, 15]))


@pytest.mark.parametrize("options", [{"scale": float("nan")}, {"renormalize": "false"}], ids=str)
def test_a_bad_weighting_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        qb.QuantileRouter(16, 8, 2, **options)


def test_renormalize_may_be_none_as_in_a_config():
    assert qb.QuantileRouter(16, 8, 2, renormalize=None).weighting.renormalize is False


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, lambda: 4) for name in ("top_k", "num_experts", "num_groups", "hidden_size")),
        ("score", lambda: "softmax"),
        ("scale", lambda: 2.5),
        ("scale", lambda: paddle.create_parameter([1], "float32")),
    ],
)
def test_an_assignment_that_nothing_would_read_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} is fixed at"):
        setattr(qb.QuantileRouter(16, 8, 2), name, value())


@pytest.mark.parametrize(("select_on", "expert"), [("scores", 1), ("logits", 0)])
def test_the_bias_is_added_to_scores_or_to_logits(select_on, expert):
    router = qb.QuantileRouter(1, 2, 1, select_on=select_on)
    router.gate.weight.set_value(np.array([[6, 3]], "f4"))
    router.balancer.bias.set_value(np.array([0, 0.5], "f4"))
    weights, indices = router(paddle.ones([1, 1]))
    assert indices.item() == expert
    assert weights.item() == pytest.approx(sigmoid(6 - 3 * expert))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_patched_or_wrapped_balancer_chooses(is_wrapped):
    router, hidden = qb.QuantileRouter(16, 8, 2), paddle.randn([5, 16])
    wanted, choose = (router(hidden)[1].numpy() + 1) % 8, router.balancer.forward
    if is_wrapped:
        router.balancer = paddle.nn.Sequential(router.balancer)
    router.balancer.forward = lambda scores, mask: (choose(scores, mask) + 1) % 8
    router.eval()
    weights, indices = router(hidden)
    np.testing.assert_array_equal(indices, wanted)
    scores = sigmoid(router.gate(hidden).numpy())
    np.testing.assert_allclose(weights.numpy(), np.take_along_axis(scores, wanted, 1), rtol=1e-5)


@pytest.mark.parametrize("score", FORMULAS)
def test_a_hook_on_the_balancer_sees_the_scores_and_changes_nothing(score):
    plain, hidden, seen = qb.QuantileRouter(16, 8, 2, score=score), paddle.randn([9, 16]), []
    hooked, mask = copy.deepcopy(plain), paddle.arange(9) < 7
    hooked.balancer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for router in (plain, hooked):
        router(hidden, mask)[0].sum().backward()
    scores = FORMULAS[score](hidden.numpy() @ plain.gate.weight.numpy())
    np.testing.assert_allclose(seen[0].numpy()[:7], scores[:7], rtol=1e-4)
    assert not seen[0].stop_gradient
    np.testing.assert_array_equal(hooked.balancer.counts.load, plain.balancer.counts.load)
    np.testing.assert_array_equal(hooked.gate.weight.grad, plain.gate.weight.grad)


def test_a_hook_on_the_gate_sees_logits_that_can_carry_a_loss_of_their_own():
    router, hidden, seen = qb.QuantileRouter(16, 8, 2), paddle.randn([9, 16]), []
    router.gate.register_forward_post_hook(lambda _gate, _inputs, logits: seen.append(logits))
    weights, _ = router(hidden)
    (of_weights,) = paddle.grad(weights.sum(), router.gate.weight, retain_graph=True)
    (weights.sum() + seen[0].sum()).backward()
    np.testing.assert_allclose(
        seen[0].numpy(), hidden.numpy() @ router.gate.weight.numpy(), 0, 1e-5
    )
    wanted = of_weights.numpy() + hidden.numpy().sum(0)[:, None]
    np.testing.assert_allclose(router.gate.weight.grad.numpy(), wanted, atol=1e-5)


def test_amp_keeps_its_dtype(monkeypatch):
    state = amp_global_state()
    monkeypatch.setattr(state, "amp_dtype", "bfloat16")
    router = qb.QuantileRouter(16, 8, 2)
    router(paddle.randn([4, 16]))
    qb.QuantileBalancingCallback().step(router)
    assert state.amp_dtype == "bfloat16"
