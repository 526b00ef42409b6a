import paddle.distributed as dist

from paddle_qb.stragglers.remedies import replan


def test_ranks_that_exchange_tokens_keep_one_count():
    """With different counts, the expert-parallel group's all-to-all would hang."""
    share = replan(0.3 if dist.get_rank() == 5 else 0.1, micro_batches=4)
    assert share.now.ranks.shape == (1, 1, 8)
    assert (share.micro_batches, share.loss_weight) == (range(4), 1 / 4)
