"""The busiest EP rank of each micro-batch, in one process that assumes the ranks."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from paddle_qb.balance import counter


def choosing(*experts):
    return paddle.eye(4).index_select(paddle.to_tensor(experts))


def test_a_step_that_is_even_in_total_still_waits_for_each_micro_batch():
    balancer = qb.Balancer(4, 1)
    balancer(choosing(0, 0, 1, 2))
    balancer(choosing(1, 2, 3, 3))
    stats = qb.QuantileBalancingCallback(expert_parallel=2, log_every=1).step(balancer)
    assert (stats.max_vio[0], stats.rank_peak[0], stats.rank_peak_note) == (0, 1.5, None)
    assert stats.micro_batches[0].tolist() == [[2, 1, 1, 0], [0, 1, 1, 2]]


@pytest.mark.parametrize("has_views", [True, False])
def test_layers_may_differ_in_experts_and_calls_and_keep_their_loads_until_read(has_views):
    sizes_and_calls = [(4, 2), (6, 0), (8, 1), (4, 0), (4, 3)]
    balancers = [qb.Balancer(experts, 1) for experts, _ in sizes_and_calls]
    callback = qb.QuantileBalancingCallback(log_every=1)
    wanted = [
        np.eye(experts, dtype=int)[:calls] * (n + 1)
        for n, (experts, calls) in enumerate(sizes_and_calls)
    ]
    for balancer, loads in zip(balancers, wanted, strict=True):
        for load in loads:
            balancer(paddle.to_tensor(np.tile(load, (load.sum(), 1)), "float32"))
    flags = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags(dict.fromkeys(flags, has_views))
    try:
        stats = callback.step(balancers)
    finally:
        paddle.set_flags(flags)
    balancers[2](paddle.ones([5, 8]))
    for loads, right in zip(stats.micro_batches, wanted, strict=True):
        np.testing.assert_array_equal(loads, right, strict=True)


def test_it_is_measured_at_log_steps_only_and_of_that_step_alone():
    balancer, callback = (
        qb.Balancer(4, 1),
        qb.QuantileBalancingCallback(expert_parallel=2, log_every=3),
    )
    balancer.frozen, history = True, []
    for number in range(1, 7):
        balancer(choosing(0, 1, 2, 3) if number == 6 else choosing(0, 1))
        history.append(callback.step(balancer))
    peaks = [stats.rank_peak[0] for stats in history]
    np.testing.assert_array_equal(peaks, [np.nan, np.nan, 2, np.nan, np.nan, 1])
    assert history[0].micro_batches is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_is_no_micro_batch(reentrant):
    router, chosen = qb.QuantileRouter(16, 8, 2), []

    def block(hidden):
        weights, indices = router(hidden)
        chosen.append(np.bincount(indices.numpy().ravel(), minlength=8))
        return weights.square()

    for _ in range(3):
        hidden = paddle.randn([20, 16])
        hidden.stop_gradient = False
        recompute(block, hidden, use_reentrant=reentrant).sum().backward()
    stats = qb.QuantileBalancingCallback(log_every=1).step(router)
    np.testing.assert_array_equal(stats.micro_batches[0], chosen[::2])
    assert np.isnan(stats.rank_peak[0])  # without EP


@pytest.mark.parametrize("calls", [200, counter.MAX_MICRO_BATCHES + 3])
def test_a_step_may_have_many_micro_batches(calls):
    many, few, callback = (
        qb.Balancer(4, 1),
        qb.Balancer(4, 1),
        qb.QuantileBalancingCallback(log_every=1),
    )
    many.frozen, scores = True, [choosing(expert) for expert in range(4)]
    for _ in range(2):
        for call in range(calls):
            many(scores[call % 3])
        few(scores[3])
        stats = callback.step([many, few])
        kept = np.arange(min(calls, counter.MAX_MICRO_BATCHES))
        np.testing.assert_array_equal(stats.micro_batches[0], np.eye(4)[kept % 3])
        assert stats.tokens.tolist() == [calls, 1]


def test_ranks_that_do_not_divide_the_experts_get_a_reason_and_no_figure():
    balancer = qb.Balancer(4, 1)
    balancer(choosing(0))
    stats = qb.QuantileBalancingCallback(expert_parallel=3, log_every=1).step(balancer)
    assert np.isnan(stats.rank_peak[0]) and "do not divide" in stats.rank_peak_note


@pytest.mark.parametrize(
    ("name", "value"),
    [("expert_parallel", 0), ("expert_parallel", "8"), ("max_rerouted", 0), ("max_rerouted", 5)],
)
def test_impossible_options_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        qb.QuantileBalancingCallback(**{name: value})
