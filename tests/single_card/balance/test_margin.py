"""What `margin` achieves, and each of its guards."""

import numpy as np
import pytest

import paddle_qb as qb
from tests.support.balancing import max_vios, train_on
from tests.support.scores import SCORE_FUNCTIONS, Gate, sigmoid

FROZEN = Gate().logits(16384)


@pytest.mark.parametrize(
    ("scores", "top_k", "options"),
    [
        *((score(FROZEN), 6, {}) for score in SCORE_FUNCTIONS.values()),
        (sigmoid(FROZEN), 6, {"num_groups": 8, "top_groups": 4}),
        (sigmoid(FROZEN[:, :2]), 1, {}),
    ],
    ids=[*SCORE_FUNCTIONS, "4 of 8 groups", "2 experts"],
)
def test_a_frozen_batch_is_balanced_in_a_few_updates(scores, top_k, options):
    history = max_vios(qb.Balancer(scores.shape[1], top_k, **options), [scores] * 21)
    assert history[3] <= 0.05
    assert history[20] <= 0.005


def settled(gate, method="margin"):
    balancer = qb.Balancer(64, 6, method=method)
    return balancer, train_on(balancer, [gate.scores(4096) for _ in range(20)])


def test_the_gain_falls_in_noise_and_is_whole_for_two_steps_after_a_jump():
    gate = Gate()
    balancer, calm = settled(gate)
    shifted = train_on(balancer, [gate.scores(4096, turned=np.pi / 2) for _ in range(2)])
    assert calm[0].gain[0] == 1
    assert 1 / 32 <= calm[-1].gain[0] < 0.5
    assert [stats.gain[0] for stats in shifted] == pytest.approx([1, 1], abs=0.01)


def test_the_gain_rises_again_under_drift():
    gate = Gate()
    balancer, calm = settled(gate)
    drifting = train_on(balancer, [gate.scores(4096, turned=turn / 30) for turn in range(10)])
    assert drifting[-1].gain[0] > 2 * calm[-1].gain[0]


def test_a_router_that_keeps_turning_is_anticipated_and_forgotten_once_it_stops():
    turning = [Gate().scores(4096, turned=turn / 20) for turn in range(25)]
    balancer = qb.Balancer(64, 6)
    history = max_vios(balancer, turning + turning[-1:] * 25)
    one_step_late = max_vios(qb.Balancer(64, 6), turning[-2:-1] * 5 + turning[-1:])[-1]
    assert history[24] < one_step_late / 2
    assert history[-1] < one_step_late / 10


def test_an_outlier_batch_stays_out_of_the_drift():
    gate = Gate()
    balancer, _ = settled(gate)
    outlier = sigmoid(np.tile(gate.logits(8), (512, 1)))
    history = train_on(balancer, [outlier, gate.scores(4096), gate.scores(4096)])
    assert np.abs(balancer.drift.numpy()).max() < history[0].bias_change[0] / 50


def test_one_step_is_limited_and_the_limit_grows_with_the_bias():
    history = train_on(qb.Balancer(64, 6), [FROZEN[:4096] * 100] * 12)
    assert np.ptp(history[0].bias[0]) <= 2.001
    assert history[-1].max_vio[0] < 0.05


@pytest.mark.parametrize("outlier", ["8 tokens repeated", "logits x 30"])
def test_one_outlier_batch_is_undone_in_two_steps(outlier):
    def two_steps_later(method):
        gate = Gate()
        balancer, _ = settled(gate, method)
        logits = gate.logits(4096)
        wild = logits * 30 if outlier == "logits x 30" else np.tile(logits[:8], (512, 1))
        return max_vios(balancer, [sigmoid(wild), *(gate.scores(4096) for _ in range(3))])[-1]

    with np.errstate(over="ignore"):
        assert two_steps_later("margin") <= two_steps_later("k3")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["margin", "k3"])
def test_an_expert_that_scores_minus_infinity_leaves_every_bias_bounded(method):
    gate = Gate(8)
    batches = [gate.scores(256) for _ in range(50)]
    for scores in batches:
        scores[:, 0] = -np.inf
    history = train_on(qb.Balancer(8, 2, method=method), batches * 40)
    assert max(np.abs(stats.bias[0]).max() for stats in history) < 5
    load = sum(stats.load[0] for stats in history[-50:])
    assert load[0] == 0
    assert load[1:].max() / load[1:].mean() < 1.15
