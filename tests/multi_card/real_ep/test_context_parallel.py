"""One EP group of four ranks, in which pairs of ranks read the same samples under CP.

PaddleFormers splits the sequences only for PaddleFleet's models, so here the test splits them.
"""

from examples.tiny_paddleformers import counting_data
from paddle_qb.parallel import pack
from tests.support.real_ep import SEQUENCE
from tests.support.real_ep_checks import (
    assert_counts_what_the_experts_computed,
    assert_every_rank_has_one_bias,
)


def test_each_rank_counts_its_slice_of_the_sequences(train):
    slices = [
        {name: pack([values]).values.numpy() for name, values in row.items()}
        for row in counting_data(8, SEQUENCE)
    ]
    assert len(slices[0]["input_ids"]) == SEQUENCE // 2
    run = train("deepseek-deepep", {"log_every": 1}, data=slices)
    assert_counts_what_the_experts_computed(run)
    assert_every_rank_has_one_bias(run)
