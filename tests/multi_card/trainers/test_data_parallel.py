"""PaddleFormers' Trainer on two data-parallel ranks."""

import numpy as np
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from tests.support.families import tiny_model
from tests.support.formers import FAMILIES, RECOMPUTE, biases, make_trainer, unbalance


@pytest.mark.parametrize("family", FAMILIES)
def test_both_ranks_count_all_tokens_and_end_with_one_bias(family, shared_folder):
    model = unbalance(tiny_model(family, **RECOMPUTE))
    trainer = make_trainer(model, shared_folder, gradient_accumulation_steps=2, **RECOMPUTE)
    callback = qb.install(trainer)
    trainer.train()
    max_vio, ranks = trainer.history["moe_max_vio"], []
    dist.all_gather_object(ranks, (biases(model).tolist(), max_vio))
    assert ranks[0] == ranks[1]
    assert callback.stats.local_tokens.tolist() == [512, 512]
    assert callback.stats.tokens.tolist() == [1024, 1024]
    assert max_vio[0] > 1 and np.mean(max_vio[-4:]) < 0.4
