import itertools

import numpy as np
import pytest

import paddle_qb as qb
from paddle_qb.balance.update.zero_mask import lift
from paddle_qb.kernels.routing import Routing
from tests.support.balancing import step
from tests.support.fleet_router import bias_of, hidden_states, make_router, set_bias


def worst_kth_bias(bias, routing):
    choices = itertools.combinations(bias.reshape(routing.num_groups, -1), routing.top_groups)
    return min(np.sort(np.concatenate(groups))[-routing.top_k] for groups in choices)


@pytest.mark.parametrize("sizes", [(8, 2, 4, 2), (12, 5, 4, 2), (16, 1, 2, 1), (6, 2, 6, 3)])
def test_the_lift_is_just_enough_for_every_choice_of_groups(sizes):
    experts, top_k, groups, top_groups = sizes
    routing = Routing(experts, top_k, num_groups=groups, top_groups=top_groups)
    biases = np.random.default_rng(0).standard_normal((50, experts)).round(1).astype(np.float32)
    for bias in biases:
        lifted = lift(bias, routing)
        if worst_kth_bias(bias, routing) > 0:
            np.testing.assert_array_equal(lifted, bias)
        else:
            assert 0 < worst_kth_bias(lifted, routing) < 1e-4
            assert np.ptp(lifted - bias) < 1e-6


@pytest.mark.parametrize("method", ["margin", "k3"])
def test_the_plain_framework_picks_our_experts_even_from_scores_near_zero(method):
    router = make_router(topk_method="noaux_tc", n_group=4, topk_group=2, num_experts_per_tok=3)
    router.weight.set_value(router.weight * 30)
    qb.attach(router, method=method)
    hidden = hidden_states(1024)
    for _ in range(5):
        router(hidden)
        stats = step(router)
    np.testing.assert_array_equal(stats.bias[0], bias_of(router))
    ours = router(hidden)[2]
    qb.detach(router)
    np.testing.assert_array_equal(router(hidden)[2], ours)
    set_bias(router, bias_of(router) - bias_of(router).mean())
    assert (router(hidden)[2] != ours).any()  # The lift was needed.
