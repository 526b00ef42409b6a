"""Launched on two ranks by test_eviction_launches.py: rank 1 loads its data slowly."""

import sys
import time
from functools import partial
from pathlib import Path

import paddle.distributed as dist

import paddle_qb as qb
from examples.eviction.hooks import save_trainer
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.stragglers.remedies import evict
from tests.support.families import tiny_model
from tests.support.formers import make_trainer


class SlowOnRank1(TrainerHooks):
    def on_step_begin(self, *_, **__):
        time.sleep(0.1 * dist.get_rank())


folder = Path(sys.argv[1])
model = tiny_model(num_hidden_layers=1)
settings = {"max_steps": 100, "per_device_train_batch_size": 1}
trainer = make_trainer(model, folder, callbacks=[SlowOnRank1()], **settings)

stragglers = qb.StragglerCallback(every=2)
trainer.add_callback(stragglers)
evict(stragglers, folder, save=partial(save_trainer, trainer), lasting=0)
trainer.train()
