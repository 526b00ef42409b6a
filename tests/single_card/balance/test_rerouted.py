"""How many choices an update changes, its cap, and the warning for a trained model."""

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from tests.support.scores import Gate, sigmoid

both_methods = pytest.mark.parametrize("method", ["margin", "k3"])
GATE, TOP_K = Gate(64), 6
BROAD = GATE.scores(2048)
NARROW = sigmoid(np.tile(GATE.logits(8), (256, 1)) + GATE.logits(2048) / 10)


def changed_by(bias, scores):
    before, after = (np.argsort(-each, 1)[:, :TOP_K] for each in (scores, scores + bias))
    return 1 - (before[:, :, None] == after[:, None, :]).any(2).mean()


def first_update(balancer, scores, **options):
    balancer(paddle.to_tensor(scores))
    return qb.QuantileBalancingCallback(**options).step(balancer)


@both_methods
@pytest.mark.parametrize("scores", [BROAD, NARROW], ids=["broad", "narrow"])
def test_the_estimate_is_near_the_share_that_does_change(method, scores):
    stats = first_update(qb.Balancer(64, TOP_K, method=method), scores)
    assert stats.rerouted[0] == pytest.approx(changed_by(stats.bias[0], scores), rel=0.2)
    assert stats.rerouted[0] > 0.3


@both_methods
def test_a_narrow_batch_under_a_cap_leaves_other_data_nearly_alone(method):
    stats = first_update(qb.Balancer(64, TOP_K, method=method), NARROW, max_rerouted=0.02)
    assert stats.rerouted[0] == 0.02
    assert 0.005 < changed_by(stats.bias[0], BROAD) < 0.03


@both_methods
def test_capped_updates_still_reach_balance_and_do_not_overshoot(method):
    balancer, history = qb.Balancer(64, TOP_K, method=method), []
    callback = qb.QuantileBalancingCallback(max_rerouted=0.05)
    for _ in range(30):
        balancer(paddle.to_tensor(BROAD))
        history.append(callback.step(balancer))
    assert max(stats.rerouted[0] for stats in history) == 0.05
    assert max(stats.max_vio[0] for stats in history[20:]) < 0.1


@both_methods
def test_no_expert_moves_further_than_its_limit_and_balance_still_comes(method):
    balancer, callback = qb.Balancer(64, TOP_K, method=method), qb.QuantileBalancingCallback()
    balancer.routed_layer.estimator.max_change = 0.01
    biases = [np.zeros(64)]
    for _ in range(50):
        balancer(paddle.to_tensor(BROAD))
        biases.append(callback.step(balancer).bias[0])
    assert np.abs(np.diff(biases, axis=0)).max() == pytest.approx(0.01, rel=1e-4)
    assert np.median(np.abs(biases[1])) == pytest.approx(0.01)
    assert callback.stats.max_vio[0] < 0.1


def test_under_its_limit_margin_keeps_up_with_the_sign_rule_of_that_rate():
    rng, sign_bias = np.random.default_rng(3), np.zeros(32)
    scores = sigmoid(rng.standard_normal(32) + rng.standard_normal([1024, 32])).astype("float32")
    balancer, callback = qb.Balancer(32, 4), qb.QuantileBalancingCallback()
    balancer.routed_layer.estimator.max_change = 0.004
    for _ in range(45):
        balancer(paddle.to_tensor(scores))
        ours = callback.step(balancer).load[0]
        theirs = np.bincount(np.argsort(-(scores + sign_bias))[:, :4].ravel(), minlength=32)
        sign_bias += 0.004 * np.sign(theirs.mean() - theirs)
    assert 2 * theirs.mean() < theirs.max() and ours.max() <= theirs.max()


def test_a_frozen_bias_reroutes_nothing():
    assert first_update(qb.Balancer(64, TOP_K), BROAD, freeze_at_step=0).rerouted[0] == 0


@pytest.mark.parametrize(
    ("history", "cap", "warnings"),
    [("new", None, 0), ("loaded", None, 1), ("loaded", 0.01, 0), ("resumed", None, 0)],
)
def test_only_a_model_that_came_trained_gets_a_warning(history, cap, warnings, our_warnings):
    balancer = qb.Balancer(64, TOP_K)
    if history != "new":
        steps = paddle.full([1], 50 if history == "resumed" else 0, "int64")
        balancer.set_state_dict(qb.Balancer(64, TOP_K).state_dict() | {"steps": steps})
    for scores in (BROAD, NARROW):
        balancer(paddle.to_tensor(scores))
        qb.QuantileBalancingCallback(max_rerouted=cap).step(balancer)
    assert ["trained weights" in warning for warning in our_warnings()] == [True] * warnings
