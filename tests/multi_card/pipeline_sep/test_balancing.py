"""dp=2, pp=2, sep=2: stages hold different layers, and are never summed."""

import paddle
from paddle.distributed import fleet

import paddle_qb as qb
from tests.support.balancing import step
from tests.support.ranks import assert_as_one_process, assert_two_rounds_over, from_every_rank


def test_each_stage_balances_its_own_layers():
    hybrid = fleet.get_hybrid_communicate_group()
    dp, sep = hybrid.get_data_parallel_group(), hybrid.get_sep_parallel_group()
    stage = hybrid.get_stage_id()
    biases = assert_as_one_process([(2 * dp.rank + sep.rank, 4, None)], seed=stage)
    for other_stage, other_biases in from_every_rank((stage, biases)):
        assert (other_biases == biases) == (other_stage == stage)


def test_a_stage_without_a_router_joins_nothing_and_blocks_nobody(our_warnings):
    hybrid = fleet.get_hybrid_communicate_group()
    if hybrid.get_stage_id() == 0:
        model, groups, tokens = paddle.nn.Linear(8, 8), [], []
    else:
        model, tokens = qb.QuantileRouter(8, 8, 2), [4 * 5]
        groups = [hybrid.get_data_parallel_group(), hybrid.get_sep_parallel_group()]
    assert_two_rounds_over(groups, model)
    model(paddle.randn([5, 8]))
    assert step(model).tokens.tolist() == tokens
    assert our_warnings() == []
