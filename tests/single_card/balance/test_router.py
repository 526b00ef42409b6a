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
    with pytest.raises(ValueError, match="hidden_size=16"):
        qb.QuantileRouter(16, 8, 2)(paddle.ones([4, 15]))


def test_amp_keeps_its_dtype(monkeypatch):
    state = amp_global_state()
    monkeypatch.setattr(state, "amp_dtype", "bfloat16")
    router = qb.QuantileRouter(16, 8, 2)
    router(paddle.randn([4, 16]))
    qb.QuantileBalancingCallback().step(router)
    assert state.amp_dtype == "bfloat16"
