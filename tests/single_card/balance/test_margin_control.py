"""The control: when it counts, and how a bias is dropped and comes back."""

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from tests.support.balancing import state_bytes, step, train_on
from tests.support.scores import SCORE_FUNCTIONS, Gate

EXPERTS, TOP_K = 32, 2


def one_hot_batches(count, seed=0):
    """Most second choices score almost 0, and would all go to the highest bias."""
    logits = 40 * np.random.default_rng(seed).standard_normal((count, 1024, EXPERTS))
    return [SCORE_FUNCTIONS["softmax"](each).astype("float32") for each in logits]


def test_one_step_in_eight_counts_the_real_tokens_with_no_bias():
    balancer, gate, counted = qb.Balancer(EXPERTS, TOP_K), Gate(EXPERTS), []
    real = np.arange(512) % 4 > 0
    for number in range(17):
        scores = gate.scores(512)
        balancer(paddle.to_tensor(scores), paddle.to_tensor(real))
        if (control := balancer.counts.control.numpy()).any():
            unbiased = np.argsort(-scores[real], axis=1)[:, :TOP_K]
            assert control.tolist() == np.bincount(unbiased.ravel(), minlength=EXPERTS).tolist()
            counted.append(number)
        step(balancer)
    assert counted == [7, 15]


def test_a_harmful_bias_is_dropped_and_returns_once_the_scores_part():
    balancer, gate = qb.Balancer(EXPERTS, TOP_K), Gate(EXPERTS)
    dropped = train_on(balancer, one_hot_batches(120))[30:]
    assert not any(stats.bias[0].any() or stats.gain[0] for stats in dropped)
    smooth = [stats.max_vio[0] for stats in train_on(balancer, map(gate.scores, [2048] * 20))]
    assert smooth[0] > 3 and smooth[-1] < 0.4


def test_a_needed_bias_that_was_dropped_by_chance_is_back_after_one_step():
    balancer, gate = qb.Balancer(EXPERTS, TOP_K), Gate(EXPERTS)
    needed = train_on(balancer, map(gate.scores, [2048] * 24))[-1].bias[0]
    dropped = {"bias": 0 * needed, "drift": needed, "gain": -np.ones(1, "float32")}
    balancer.set_state_dict(balancer.state_dict() | dropped)
    (after,) = train_on(balancer, [gate.scores(2048)])
    np.testing.assert_allclose(after.bias[0], needed, atol=1e-7)
    assert after.gain[0] > 0


def test_the_bias_does_not_depend_on_how_a_step_is_split_into_micro_batches():
    whole, split = (qb.Balancer(EXPERTS, TOP_K) for _ in range(2))
    for scores in one_hot_batches(26):
        train_on(whole, [scores])
        for part in np.split(scores[::-1].copy(), [1, 300]):
            split(paddle.to_tensor(part))
        step(split)
    assert whole.gain.item() < 0 and state_bytes(whole) == state_bytes(split)


@pytest.mark.parametrize("kernel", ["native", "plain"])
def test_a_run_that_is_resumed_on_probation_goes_on_bit_for_bit(kernel, monkeypatch):
    batches = one_hot_batches(24) + [Gate(EXPERTS).scores(1024)] * 12
    straight, resumed = (qb.Balancer(EXPERTS, TOP_K) for _ in range(2))
    train_on(straight, batches[:24])
    assert straight.gain.item() < 0
    resumed.set_state_dict(straight.state_dict())
    train_on(straight, batches[24:])
    monkeypatch.setenv("PADDLE_QB_KERNEL", kernel)
    train_on(resumed, batches[24:])
    assert straight.gain.item() > 0 and state_bytes(straight) == state_bytes(resumed)


@pytest.mark.parametrize("kernel", ["native", "plain"])
def test_a_harmful_bias_is_dropped_even_if_a_limit_makes_that_take_many_steps(kernel, monkeypatch):
    monkeypatch.setenv("PADDLE_QB_KERNEL", kernel)
    balancer = qb.Balancer(EXPERTS, TOP_K)
    balancer.bias.set_value(paddle.linspace(-0.01, 0.01, EXPERTS))
    balancer.routed_layer.estimator.max_change = 0.001
    history = train_on(balancer, one_hot_batches(40))
    assert max(stats.bias_change[0] for stats in history) < 0.002
    assert history[0].max_vio[0] > 3 and max(stats.max_vio[0] for stats in history[30:]) < 0.6


def test_a_layer_that_only_a_limit_keeps_unbalanced_is_not_said_to_have_ties(our_warnings):
    balancer, rng = qb.Balancer(EXPERTS, 4), np.random.default_rng(3)
    balancer.routed_layer.estimator.max_change = 0.001
    logits = rng.standard_normal(EXPERTS) + rng.standard_normal([120, 2048, EXPERTS])
    history = train_on(balancer, SCORE_FUNCTIONS["sigmoid"](logits).astype("float32"))
    assert history[100].max_vio[0] > 1 and not our_warnings()


@pytest.mark.parametrize("cause", ["a limit", "a framework's zero mask"])
def test_a_dropped_bias_leaves_no_constant_that_rounds_tiny_scores_into_ties(cause):
    ours, unbiased = (qb.Balancer(EXPERTS, TOP_K, num_groups=4, top_groups=2) for _ in range(2))
    unbiased.frozen = True
    if cause == "a limit":
        ours.bias.fill_(0.5)
        ours.routed_layer.estimator.max_change = 0.001
    else:
        ours.routed_layer.bias.masks_with_zero = True
    batches = one_hot_batches(60)
    last = [[x.max_vio[0] for x in train_on(each, batches)[50:]] for each in (ours, unbiased)]
    assert last[0] == pytest.approx(last[1], abs=0.05)
