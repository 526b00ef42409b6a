"""Without fleet.init, the world is the data-parallel group."""

import paddle.distributed as dist

import paddle_qb as qb
from tests.support.ranks import assert_as_one_process, assert_two_rounds_over, from_every_rank


def test_the_world_is_summed():
    assert_two_rounds_over([dist.get_group()], qb.Balancer(8, 2))
    biases = assert_as_one_process([(dist.get_rank(), 4, None)])
    assert from_every_rank(biases) == [biases] * 4
