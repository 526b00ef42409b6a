"""mp=2, sharding=4, cp=2, ep=8: context parallelism is a slice of sharding."""

from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_qb as qb
from paddle_qb.balance.update import step as update
from paddle_qb.parallel.groups import TokenGroup, token_groups
from tests.support.balancing import bias_bytes, step
from tests.support.ranks import assert_as_one_process, assert_two_rounds_over, from_every_rank


@pytest.fixture
def hybrid():
    return fleet.get_hybrid_communicate_group()


def test_the_layout(hybrid):
    names = ("model", "sharding", "context", "cp_sharding", "cp_mp", "expert")
    mine = {name: list(getattr(hybrid, f"get_{name}_parallel_group")().ranks) for name in names}
    layouts = from_every_rank(mine)
    assert layouts[0] == {
        "model": [0, 1],
        "sharding": [0, 2, 4, 6],
        "context": [0, 2],
        "cp_sharding": [0, 4],
        "cp_mp": [0, 1, 2, 3],
        "expert": list(range(8)),
    }
    assert all(set(layout["context"]) < set(layout["sharding"]) for layout in layouts)


def test_all_layers_travel_in_two_rounds_over_sharding_alone(hybrid):
    kinds = [(8, "margin"), (8, "margin"), (16, "k3")]
    model = [qb.Balancer(e, 2, method=method, sequence_parallel=False) for e, method in kinds]
    assert_two_rounds_over([hybrid.get_sharding_parallel_group()], model)


def test_each_token_counts_once_and_all_ranks_hold_one_bias(hybrid):
    shard = hybrid.get_sharding_parallel_group().rank
    biases = assert_as_one_process([(shard, 4, False), (dist.get_rank(), 8, True)])
    assert from_every_rank(biases) == [biases] * 8


def test_one_more_sum_over_cp_would_double_the_counts(hybrid, monkeypatch):
    def tokens():
        balancer = qb.Balancer(8, 2, sequence_parallel=False)
        balancer(paddle.rand([25, 8]))
        return step(balancer).tokens[0]

    assert tokens() == 100
    cp = TokenGroup("cp", hybrid.get_context_parallel_group(), "the mistake")
    monkeypatch.setattr(update, "token_groups", lambda **options: [*token_groups(**options), cp])
    assert tokens() == 200


@pytest.mark.parametrize("total", [2**24 + 1, 2**32 + 3])
def test_sums_past_float32_and_int32_are_exact(hybrid, total):
    shard = hybrid.get_sharding_parallel_group().rank
    half = total // 2

    def share(count):
        return count // 4 + (shard < count % 4)

    # The quantile is token number `half`. One count more or less before it would take the first
    # expert's across an empty bin, or the second's back across two.
    histogram = [[half + 1, 0, total - half - 1, 0], [half, 0, 0, total - half]]
    balancer = qb.Balancer(2, 1, method="k3", num_bins=4, sequence_parallel=False)
    balancer.counts.histogram.set_value(np.vectorize(share)(histogram).astype("i4"))
    balancer.counts.load.set_value(np.array([share(total), 0], "i4"))
    stats = step(balancer)
    assert stats.load[0].tolist() == [total, 0]
    assert balancer.bias.tolist() == pytest.approx([-0.5, 0.5], abs=1e-6)


def test_ranks_that_saw_different_things_agree(hybrid):
    is_first = hybrid.get_sharding_parallel_group().rank == 0
    empty, sparse, half_frozen = model = [
        qb.Balancer(8, 2, sequence_parallel=False) for _ in range(3)
    ]
    scores = paddle.arange(40, dtype="float32").reshape([5, 8]) / 40
    half_frozen.frozen = is_first
    half_frozen(scores)
    if is_first:
        sparse(scores)
    stats = step(model)
    assert (stats.tokens.tolist(), stats.updated.tolist()) == ([0, 5, 20], [False, True, False])
    assert not empty.bias.numpy().any()

    before = bias_bytes(sparse)
    sparse(scores)
    assert step(model, SimpleNamespace(_cache_found_inf=is_first)).skipped.all()
    assert from_every_rank(bias_bytes(sparse)) == [before] * 8


def test_sequence_parallelism_is_never_guessed():
    with pytest.raises(ValueError, match="sequence_parallel"):
        step(qb.Balancer(8, 2))
