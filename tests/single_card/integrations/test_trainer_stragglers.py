"""StragglerCallback in the real PaddleFormers Trainer."""

import time

import numpy as np
import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import tiny_model
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.stragglers import diagnose
from tests.support.formers import make_trainer
from tests.support.sleeping_model import no_chance_collections


class SlowLogger(TrainerHooks):
    def on_log(self, *_, **__):
        time.sleep(0.3)


@pytest.mark.slow
def test_the_hooks_time_each_batch_but_not_the_logging(tmp_path):
    callback = qb.StragglerCallback(log_dir=tmp_path / "run", check_every=3, local_experts=range(8))
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    trainer = make_trainer(tiny_model(), tmp_path, callbacks=[SlowLogger(), callback], **settings)
    qb.install(trainer)
    collate = trainer.data_collator
    trainer.data_collator = lambda samples: time.sleep(0.02) or collate(samples)
    with no_chance_collections():
        trainer.train()
    diagnosis = diagnose(tmp_path / "run")
    timings = diagnosis.timings
    assert (timings.steps.tolist(), diagnosis.findings) == ([2, 3, 4, 5], ())
    assert timings.tokens.tolist() == [[2 * 2 * 32]] * 4
    assert timings.expert_load.tolist() == [[2 * 2 * 128]] * 4  # layers x top_k x tokens
    assert 0 < np.min(timings.data) < 0.3
    assert (timings.seconds > timings.data).all()
