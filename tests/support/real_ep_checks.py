"""What must hold in every layout with real expert parallelism. `train` is the fixture."""

import numpy as np
import paddle

import paddle_qb as qb
from tests.support.ranks import alone
from tests.support.real_ep import (
    EXPERTS,
    MICRO_BATCHES,
    SEQUENCE,
    STEPS,
    TOP_K,
    VARIANTS,
    from_this_stage,
    moe_layers,
)

_EVERY_STEP = {"log_every": 1}


def assert_observes_and_balances(train, variant):
    """Train the stock job, an observed one and, if the model has a bias, a balanced one."""
    stock = train(variant)
    observed = train(variant, _EVERY_STEP | {"observe": True})
    assert len(stock.losses) == STEPS and observed.losses == stock.losses
    np.testing.assert_array_equal(observed.rows, stock.rows)
    assert_counts_what_the_experts_computed(observed)
    if not VARIANTS[variant].has_bias:
        return
    np.testing.assert_array_equal(observed.biases, stock.biases)

    scores = []
    balanced = train(variant, _EVERY_STEP, before=lambda trainer: _keep_scores(trainer, scores))
    assert_counts_what_the_experts_computed(balanced)
    assert_every_rank_has_one_bias(balanced)
    _assert_first_update_is_that_of_one_process(balanced, scores)
    # The bias starts at zero, so in the first step our kernel must route as the framework does.
    np.testing.assert_array_equal(balanced.rows[:, :, 0], stock.rows[:, :, 0])
    np.testing.assert_allclose(balanced.losses[0], stock.losses[0], rtol=1e-6)


def assert_counts_what_the_experts_computed(run, passes=1):
    """`passes` is how often the experts compute each token."""
    arguments = run.trainer.args
    sequences = arguments.dataset_world_size * MICRO_BATCHES * arguments.per_device_train_batch_size
    assert len(run.stats) == STEPS
    for step, stats in enumerate(run.stats):
        by_expert = run.rows[:, :, step].sum((0, 1, 3))  # [layers, experts]
        assert stats.tokens.tolist() == [sequences * SEQUENCE] * len(by_expert)
        assert by_expert.sum(1).tolist() == (passes * TOP_K * stats.tokens).tolist()
        np.testing.assert_array_equal(passes * np.array(stats.load), by_expert)
        np.testing.assert_allclose(stats.rank_peak, run.rank_peak[step], rtol=1e-12)
        assert stats.expert_parallel == arguments.expert_model_parallel_size
        assert not stats.expert_parallel_assumed
    assert run.rank_peak.max() > 1


def assert_every_rank_has_one_bias(run):
    first, *others = from_this_stage(run.biases)
    assert np.ptp(first, axis=1).all()
    assert others and all(each.tobytes() == first.tobytes() for each in others)


def _keep_scores(trainer, scores):
    """`scores` gains a list for each layer, which gains each micro-batch's scores."""
    for layer in moe_layers(trainer.model):
        scores.append([])

        def score(logits, real=layer.gate.gate_score_func, kept=scores[-1]):
            result = real(logits=logits)
            kept.append(result.numpy().reshape(-1, EXPERTS))
            return result

        layer.gate.gate_score_func = score


def _assert_first_update_is_that_of_one_process(run, scores):
    """A framework's bias is also shifted as a whole, which changes no route."""
    stats, by_rank = run.stats[0], from_this_stage(scores)
    for layer, bias in enumerate(stats.bias):
        groups = {"num_groups": stats.num_groups[layer], "top_groups": stats.top_groups[layer]}
        whole = qb.Balancer(EXPERTS, TOP_K, sequence_parallel=False, **groups)
        for of_rank in by_rank:
            for micro_batch in of_rank[layer][:MICRO_BATCHES]:
                whole(paddle.to_tensor(micro_batch))
        (expected,) = qb.QuantileBalancingCallback(group=alone()).step(whole).bias
        np.testing.assert_allclose(bias - bias.mean(), expected - expected.mean(), atol=1e-6)
