"""Micro-batches re-dealt live among four data-parallel replicas."""

import contextlib

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.stragglers.remedies import replan
from tests.support import staged_model as staged
from tests.support.ranks import from_every_rank


def run_share(model, share):
    for index in share.micro_batches:
        last = index == share.micro_batches[-1]
        with contextlib.nullcontext() if last else model.no_sync():
            inputs, targets = staged.batch(0, [index])
            (staged.loss_of(model(inputs), targets) * share.loss_weight).backward()


@pytest.mark.parametrize(("total", "counts"), [(14, [4, 4, 2, 4]), (5, [2, 1, 1, 1])])
def test_the_gradient_is_the_whole_batch_gradient(total, counts):
    layer = paddle.nn.Sequential(*staged.blocks())
    model = paddle.DataParallel(layer)
    share = replan(0.2 if dist.get_rank() == 2 else 0.1, micro_batches=total)
    shares = from_every_rank(share.micro_batches)
    assert [len(one) for one in shares] == counts
    assert [index for one in shares for index in one] == list(range(total))

    run_share(model, share)
    paddle.optimizer.SGD(1.0, parameters=model.parameters()).step()
    staged.assert_same_weights(layer, staged.after_one_plain_step(total)[1])
    stats = qb.QuantileBalancingCallback().step(layer)
    np.testing.assert_array_equal(stats.tokens, total * staged.TOKENS)


def test_noise_moves_nothing():
    share = replan(0.1 + 0.001 * dist.get_rank(), micro_batches=400)
    assert share.now.micro_batches == [100] * 4


@pytest.mark.parametrize(
    ("seconds", "total", "cause"),
    [
        (float("nan"), 8, "rank 1 gave nan"),
        (0, 8, "rank 1 gave 0"),
        (1, 9, "rank 1 gave 9"),
        (1, [2, 2, 2, 2], "one whole number"),
    ],
)
def test_one_rank_bad_figure_raises_on_all(seconds, total, cause):
    seconds, total = (seconds, total) if dist.get_rank() == 1 else (1, 8)
    with pytest.raises(ValueError, match=cause):
        replan(seconds, micro_batches=total)


def test_every_replica_needs_a_micro_batch():
    with pytest.raises(ValueError, match="3 micro-batches are too few for 4 replicas"):
        replan(1, micro_batches=3)
