"""Packed batches on mp=2, sharding=4, cp=2: two batches, each cut over a context-parallel pair."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_qb as qb
from paddle_qb.parallel import PackingPlan, pack, unpack
from paddle_qb.parallel.layouts import LAYOUTS
from tests.single_card.packing.moe import Block, loads, random_routes, tokens
from tests.support.balancing import state_bytes, step
from tests.support.ranks import alone

LENGTHS = [[37, 0, 1, 64, 13], [5, 129]]


@pytest.fixture
def hybrid():
    return fleet.get_hybrid_communicate_group()


@pytest.fixture
def batch(hybrid):
    """Which of the two batches this rank reads."""
    return hybrid.get_cp_sharding_parallel_group().rank


def hidden_states(batch, seed=0):
    # On a grid, so that the gate's sums are exact however the rows are cut.
    return (tokens(sum(LENGTHS[batch]), 2 * seed + batch).detach() * 8).round() / 8


def router(**options):
    layer = Block(**options).router
    layer.gate.weight.set_value((layer.gate.weight * 64).round() / 256)
    return layer


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("method", "is_split"), [("margin", True), ("k3", False)])
def test_counts_and_bias_are_those_of_the_unpadded_batch(hybrid, batch, layout, method, is_split):
    spread, whole = (router(method=method, sequence_parallel=is_split) for _ in range(2))
    for seed in range(2):
        hidden = hidden_states(batch, seed)
        packed = pack(hidden, lengths=LENGTHS[batch], layout=layout, multiple=32, pad_value=3)
        inputs = packed.values, packed.mask
        if is_split:
            inputs = [each.chunk(2)[hybrid.get_model_parallel_rank()] for each in inputs]
        spread(*inputs)
        whole(paddle.concat([hidden_states(0, seed), hidden_states(1, seed)]))
        stats, expected = step(spread), qb.QuantileBalancingCallback(group=alone()).step(whole)
        assert stats.tokens.tolist() == [sum(map(sum, LENGTHS))] and stats.updated.all()
        np.testing.assert_array_equal(stats.load, expected.load)
        assert state_bytes(spread) == state_bytes(whole)


def test_sizes_and_rank_are_fleets(hybrid):
    packed = pack([paddle.arange(1, 6)])
    expected = [[1, 2, 0, 0], [3, 4, 5, 0]][hybrid.get_context_parallel_group().rank]
    assert packed.values.tolist() == expected
    assert pack([paddle.arange(3)]).cu_seqlens_padded.tolist() == [0, 8]  # 2 x cp x tp


@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "int64"])
def test_unpack_gathers_over_the_context_parallel_group(batch, dtype):
    routes = (random_routes(sum(LENGTHS[batch]), seed=batch).astype("float32") - 3).astype(dtype)
    packed = pack(routes, lengths=LENGTHS[batch])
    restored = unpack(packed.values, packed.plan)
    assert [len(each) for each in restored] == LENGTHS[batch]
    np.testing.assert_array_equal(
        np.concatenate([each.numpy() for each in restored]), routes.numpy()
    )


@pytest.mark.parametrize("sum_gradients", [False, True])
def test_gradients_flow_back_over_the_group(batch, sum_gradients):
    packed = pack(hidden_states(batch), lengths=LENGTHS[batch])
    share, weight = packed.values, packed.plan.cp_rank + 1
    share.stop_gradient = False
    restored = unpack(share, packed.plan, sum_gradients=sum_gradients, flat=True)
    (restored.square().sum() * weight).backward()
    expected = 2 * share.numpy() * (1 + 2 if sum_gradients else weight)
    np.testing.assert_array_equal(share.grad.numpy(), expected)


def test_another_ranks_plan_is_refused(hybrid):
    plan = PackingPlan([8], cp_rank=1 - hybrid.get_context_parallel_group().rank)
    with pytest.raises(ValueError, match="the plan is for rank"):
        unpack(paddle.zeros([4]), plan)


def test_replayed_routes_are_cut_as_the_tokens_are(batch):
    all_routes = [random_routes(sum(LENGTHS[n]), layers=1, seed=n) for n in range(2)]
    layer, packed = (
        router(sequence_parallel=False),
        pack(hidden_states(batch), lengths=LENGTHS[batch]),
    )
    with qb.replay_routes(layer, packed.plan.pack(all_routes[batch]).values, allow_unrelated=True):
        _, indices = layer(packed.values, packed.mask)
    assert unpack(indices, packed.plan, flat=True).tolist() == all_routes[batch].squeeze(1).tolist()
    stats = step(layer)
    np.testing.assert_array_equal(stats.load, loads(paddle.concat(all_routes).numpy()))
    assert not stats.updated.any()
