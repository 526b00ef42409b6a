"""What live jobs on four real ranks leave in their run log, and what the report makes of it."""

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_qb as qb
from paddle_qb.telemetry.load_sample import read_segments
from tests.support.ranks import from_every_rank, watched_all_reduces


def test_early_micro_batches_are_summed_over_the_ep_group_at_log_steps_only(shared_folder):
    balancer, counted, sums = qb.Balancer(8, 2), [], []
    balancer.routed_layer.expert_group = dist.get_group()
    # The other ranks have no log, and must join the same collectives all the same.
    callback = qb.QuantileBalancingCallback(log_dir=None if dist.get_rank() else shared_folder)
    paddle.seed(dist.get_rank())
    for _ in range(23):
        counted.append(np.bincount(balancer(paddle.rand([32, 8])).numpy().ravel(), minlength=8))
        with watched_all_reduces() as calls:
            callback.step(balancer)
        sums.append(len(calls))
    callback.close()
    assert sums[1:] == [2 if step % 10 else 4 for step in range(2, 24)]
    expected = np.sum(from_every_rank(counted), axis=0)
    (segment,) = read_segments(shared_folder)
    np.testing.assert_array_equal(segment.loads[0], expected[:20])
