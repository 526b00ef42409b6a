"""Launched by test_launches.py. Saves what each rank ends with."""

import json
import sys
from pathlib import Path

import paddle.distributed as dist

import paddle_qb as qb
from tests.support.families import tiny_model
from tests.support.formers import FAMILIES, RECOMPUTE, biases, make_trainer, unbalance

folder = Path(sys.argv[1])
results = {}
for family in FAMILIES:
    model = unbalance(tiny_model(family, **RECOMPUTE))
    trainer = make_trainer(model, folder / family, gradient_accumulation_steps=2, **RECOMPUTE)
    callback = qb.install(trainer)
    trainer.train()
    results[family] = {
        "tokens": callback.stats.tokens.tolist(),
        "local_tokens": callback.stats.local_tokens.tolist(),
        "bias": biases(model).tolist(),
        "max_vio": trainer.history["moe_max_vio"],
    }
(folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
