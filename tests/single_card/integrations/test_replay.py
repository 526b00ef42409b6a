"""Router replay on the frameworks' own routers."""

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from tests.single_card.packing.moe import loads, random_routes
from tests.support.balancing import step
from tests.support.families import tiny_model
from tests.support.fleet_router import EXPERTS, hidden_states, make_router
from tests.support.formers import FAMILIES, RECOMPUTE, chosen_experts, gates, token_ids, unbalance


def test_paddlefleets_router_replays_and_keeps_its_padding():
    router = make_router()
    qb.attach(router)
    routes = random_routes(12, 1, EXPERTS, router.num_experts_per_tok)
    with qb.replay_routes(router, routes):
        indices = router(hidden_states(12), paddle.to_tensor([[5] * 9 + [0] * 3]))[2].numpy()
    np.testing.assert_array_equal(indices[:9], routes.numpy()[:9, 0])
    assert (indices[9:] == -1).all()
    np.testing.assert_array_equal(step(router).load, loads(routes.numpy()[:9], EXPERTS))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_paddleformers_model_replays_another_ones_routes(family):
    ids = token_ids(2)
    rollout, *policies = (
        unbalance(tiny_model(family)),
        tiny_model(family),
        tiny_model(family, **RECOMPUTE),
    )
    qb.attach(rollout)
    with qb.record_routes(rollout) as recording:
        expected = chosen_experts(rollout, input_ids=ids)

    for policy in policies:
        qb.attach(policy)
        with qb.paused(policy), qb.replay_routes(policy, recording.routes, allow_unrelated=True):
            np.testing.assert_array_equal(chosen_experts(policy, input_ids=ids), expected)
        with qb.replay_routes(policy, recording.routes, allow_unrelated=True) as replay:
            output = policy(input_ids=ids, return_dict=False)
        (output[0] if isinstance(output, tuple) else output).square().sum().backward()
        assert (replay.changed > 0.3).all()
        np.testing.assert_array_equal(step(policy).load, loads(recording.routes.numpy(), 8))

    plain, recomputed = ([gate.weight.grad.numpy() for gate in gates(each)] for each in policies)
    assert np.any(plain)
    np.testing.assert_allclose(recomputed, plain, rtol=1e-4, atol=1e-7)
