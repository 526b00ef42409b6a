"""dp=2, sharding=2, mp=2, with and without sequence parallelism."""

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_qb as qb
from tests.support.ranks import assert_as_one_process, assert_two_rounds_over, from_every_rank


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_mp_is_summed_only_under_sequence_parallelism(sequence_parallel):
    hybrid = fleet.get_hybrid_communicate_group()
    groups = [hybrid.get_data_parallel_group(), hybrid.get_sharding_parallel_group()]
    shard = (2 * groups[0].rank + groups[1].rank, 4)
    if sequence_parallel:
        groups.append(hybrid.get_model_parallel_group())
        shard = (dist.get_rank(), 8)
    assert_two_rounds_over(groups, qb.Balancer(8, 2, sequence_parallel=sequence_parallel))
    biases = assert_as_one_process([(*shard, sequence_parallel)])
    assert from_every_rank(biases) == [biases] * 8


def test_a_given_group_overrides_the_layout():
    balancer = qb.Balancer(8, 2)
    balancer(paddle.rand([7, 8]))
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    stats = qb.QuantileBalancingCallback(group=group).step(balancer)
    assert (stats.tokens[0], stats.local_tokens[0]) == (14, 7)
