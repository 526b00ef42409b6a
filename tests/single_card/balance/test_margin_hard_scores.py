"""`margin` ends no worse than no balancing, and it suits a trained router."""

import os
from pathlib import Path

import numpy as np
import pytest

import paddle_qb as qb
from tests.support.balancing import train_on
from tests.support.random_routers import (
    SCORES,
    any_router,
    final_max_vio,
    is_worse,
    logit_batches,
    unbalanced,
)
from tests.support.scores import sigmoid
from tools.trained_router import compare_rules


@pytest.mark.parametrize("scale", [8, 10])
def test_a_peaked_softmax_ends_better_than_without_balancing(scale):
    batches = list(map(SCORES["softmax"], logit_batches(4096, 256, scale)))
    assert final_max_vio(qb.Balancer(256, 8), batches) < unbalanced(batches, 8, steps=5) / 2


@pytest.mark.parametrize(("experts", "top_k", "scale"), [(128, 4, 4), (64, 6, 8), (16, 2, 8)])
def test_a_peaked_softmax_with_little_skew_ends_no_worse_than_without_balancing(
    experts, top_k, scale
):
    batches = list(map(SCORES["softmax"], logit_batches(2048, experts, scale, skew=0.05)))
    assert final_max_vio(qb.Balancer(experts, top_k), batches) <= unbalanced(batches, top_k)


def test_a_saturated_sigmoid_in_one_group_ends_no_worse_than_without_balancing():
    batches = list(map(SCORES["sigmoid"], logit_batches(2048, 32, 6, skew=0.05)))
    groups = {"num_groups": 4, "top_groups": 1}
    ours = final_max_vio(qb.Balancer(32, 4, **groups), batches, steps=120)
    assert ours <= unbalanced(batches, 4, **groups)


@pytest.mark.parametrize("skew", [0, 0.2])
@pytest.mark.parametrize(
    ("score", "scale", "top_k", "groups"),
    [("softmax", 40, 2, {}), ("sigmoid", 12, 4, {"num_groups": 4, "top_groups": 1})],
    ids=["a softmax that is nearly one-hot", "a sigmoid that is nearly 0 or 1, in one group"],
)
def test_scores_that_any_bias_would_overload_end_no_worse_than_without_one(
    score, scale, top_k, groups, skew
):
    batches = list(map(SCORES[score], logit_batches(1024, 32, scale, skew)))
    ours = final_max_vio(qb.Balancer(32, top_k, **groups), batches)
    assert ours <= unbalanced(batches, top_k, **groups)


@pytest.mark.parametrize("seed", range(8))
def test_a_bias_that_the_core_would_set_swinging_changes_only_where_it_wins(seed):
    """In one group, the histograms overstate the needed change a hundredfold."""
    batches = list(map(SCORES["sigmoid"], logit_batches(1024, 32, 7 + 2 * seed, 0, seed)))
    groups = {"num_groups": 4, "top_groups": 1}
    ours = final_max_vio(qb.Balancer(32, 7, **groups), batches)
    assert not is_worse(ours, unbalanced(batches, 7, **groups))


def test_a_router_that_needed_no_bias_follows_a_mild_skew_within_a_few_steps():
    rng = np.random.default_rng(0)
    offset = 0.1 * rng.standard_normal(32)
    logits = (rng.standard_normal([1024, 32]) + offset * (step >= 200) for step in range(216))
    batches = (sigmoid(each).astype("float32") for each in logits)
    history = [stats.max_vio[0] for stats in train_on(qb.Balancer(32, 4), batches)]
    assert np.mean(history[208:]) < 1.25 * np.mean(history[150:200])


def test_selecting_on_logits_balances_a_softmax_that_ties(our_warnings):
    def run(select_on):
        router = qb.QuantileRouter(64, 64, 4, score="softmax", select_on=select_on)
        router.gate.weight.set_value(np.eye(64, dtype="float32"))
        return final_max_vio(router, logit_batches(2048, 64, scale=14, skew=1))

    assert run("logits") < 0.3 and not our_warnings()
    assert run("scores") > 1 and 'select_on="logits"' in our_warnings()[0]


def test_relu_scores_are_warned_of_and_the_remedy_that_is_named_works(our_warnings):
    batches = list(map(SCORES["relu"], logit_batches(3072, 128, 1)))
    assert final_max_vio(qb.Balancer(128, 4, jitter=True), batches) < 0.6 and not our_warnings()
    assert final_max_vio(qb.Balancer(128, 4), batches) <= unbalanced(batches, 4)
    assert "jitter=True" in our_warnings()[0]


@pytest.mark.parametrize(
    ("experts", "top_k", "scale", "shift"),
    [(128, 4, 0.02, 0), (64, 6, 0.02, 0), (128, 4, 3, 1)],
    ids=["near 0.5", "near 0.5, fewer experts", "near 1"],
)
def test_tied_bfloat16_scores_are_balanced_without_jitter(experts, top_k, scale, shift):
    logits = logit_batches(3072, experts, scale)
    tied = [SCORES["sigmoid"](each + shift).astype("bfloat16") for each in logits]
    ours = final_max_vio(qb.Balancer(experts, top_k), tied, steps=120)
    assert ours < 0.4 * unbalanced(tied, top_k)


def test_bfloat16_scores_that_nearly_all_tie_are_balanced_in_part_and_fully_by_either_remedy(
    our_warnings,
):
    exact = list(map(SCORES["sigmoid"], logit_batches(2048, 128, 0.005)))
    tied = [each.astype("bfloat16") for each in exact]
    assert final_max_vio(qb.Balancer(128, 4), exact) < 0.5 and not our_warnings()
    assert final_max_vio(qb.Balancer(128, 4, jitter=True), tied) < 0.5 and not our_warnings()
    assert final_max_vio(qb.Balancer(128, 4), tied) < unbalanced(tied, 4) / 3


def test_scores_too_close_for_the_bins_leave_the_bias_still():
    balancer = qb.Balancer(64, 4)
    final_max_vio(balancer, logit_batches(1024, 64, 1e-15), steps=10)
    assert not balancer.bias.numpy().any()


def test_huge_logits_are_balanced_and_beyond_the_bins_the_range_is_named(our_warnings):
    assert final_max_vio(qb.Balancer(64, 4), logit_batches(2048, 64, 1e5)) < 0.3
    assert not our_warnings()
    final_max_vio(qb.Balancer(64, 4), logit_batches(2048, 64, 1e9), steps=2)
    assert "1e-12 to 1e7" in our_warnings()[0]


@pytest.mark.parametrize("seed", range(40))
def test_any_scores_end_no_worse_than_without_balancing(seed):
    assert not is_worse(*any_router(seed).with_and_without_bias())


def test_experts_that_follow_a_few_domains_stay_within_a_twentieth_of_the_best_fixed_bias():
    """As in a deep layer, most of a batch's error comes of which domains it drew."""
    rng = np.random.default_rng(0)
    domains = 0.3 * rng.standard_normal(32) + 0.6 * rng.standard_normal([3, 1, 32])
    logits = rng.standard_normal([24, 512, 32]) + domains.repeat(8, axis=0)
    found = compare_rules(logits, 8, seeds=range(6), rules=["best fixed bias", "margin"])
    assert found["margin"] <= 1.05 * found["best fixed bias"]


@pytest.mark.slow
@pytest.mark.skipif("PADDLE_QB_ROUTERS" not in os.environ, reason="needs the recorded logits")
@pytest.mark.parametrize("layer", range(3))
def test_a_trained_router_stays_within_a_tenth_of_the_best_fixed_bias(layer):
    with np.load(Path(os.environ["PADDLE_QB_ROUTERS"]) / "granite-logits.npz") as file:
        logits = file["logits"][layer]
    found = compare_rules(logits, 4, seeds=[10, 11], rules=["best fixed bias", "margin"])
    assert found["margin"] <= 1.1 * found["best fixed bias"]
