"""Micro-batches re-dealt between two replicas of a pipeline (dp2 pp2 sep2)."""

import paddle
import pytest
from paddle.distributed import fleet

from paddle_qb.stragglers.remedies import replan, reshape_schedule
from tests.support import staged_model as staged
from tests.support.ranks import from_every_rank

TOTAL = 8


def seconds(slow_replica):
    """One rank of the replica's last stage is three times slower."""
    hybrid = fleet.get_hybrid_communicate_group()
    place = hybrid.get_data_parallel_rank(), hybrid.get_stage_id(), hybrid.get_sep_parallel_rank()
    return 0.3 if place == (slow_replica, 1, 1) else 0.1


@pytest.mark.parametrize("reshaped", [False, True])
def test_the_gradient_is_the_whole_batch_gradient(strategy, monkeypatch, reshaped):
    monkeypatch.setattr("paddle_qb.stragglers.plan.reshape._BUDGET", 2000)
    model = staged.pipeline_of(staged.blocks(), strategy, TOTAL // 2)
    replan(seconds(1), micro_batches=TOTAL, pipeline=model)  # the next deal must undo this one
    share = replan(seconds(0), micro_batches=TOTAL, pipeline=model)
    assert share.now.micro_batches == [2, 6]
    if reshaped:
        reshape_schedule(model, forward=[1, 1], backward=[2, 2], link_delays=[2], max_in_flight=4)

    # Paddle sums gradients over sep, whose two ranks get the same rows here.
    optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
    batch = staged.batch(0, share.micro_batches)
    loss = float(model.train_batch(batch, fleet.distributed_optimizer(optimizer)))
    expected_loss, weights = staged.after_one_plain_step(TOTAL)
    staged.assert_same_weights(model._layers, weights)
    assert sum(from_every_rank(loss)) / 8 == pytest.approx(expected_loss)


def test_options_that_need_even_shares_are_refused(strategy):
    model = staged.pipeline_of(staged.blocks(), strategy, TOTAL // 2)
    model._dp_comm_overlap = True
    with pytest.raises(ValueError, match="dp_comm_overlap"):
        replan(seconds(0), micro_batches=TOTAL, pipeline=model)
