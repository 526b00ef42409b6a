"""Replay through PaddleFormers' real expert-parallel layers. `train` is the fixture."""

import contextlib

import numpy as np
import paddle.distributed as dist

import paddle_qb as qb
from tests.single_card.packing.moe import loads, random_routes
from tests.support.real_ep import EXPERTS, MICRO_BATCHES, TOP_K, from_this_stage, moe_layers


def train_replaying(train, variant, routes, **options):
    """One observed step, in which each micro-batch takes its entry of `routes`."""
    with contextlib.ExitStack() as stack:

        def begin(trainer):
            stack.enter_context(qb.replay_routes(trainer.model, routes, allow_unrelated=True))

        return train(variant, {"observe": True}, before=begin, max_steps=1, **options)


def assert_the_experts_compute_the_replayed_routes(train, variant, **options):
    with contextlib.ExitStack() as stack:
        recordings = []

        def begin(trainer):
            recordings.append(stack.enter_context(qb.record_routes(trainer.model)))

        recorded = train(variant, {"observe": True}, before=begin, max_steps=1, **options)
    own = recordings[0].micro_batches
    assert train_replaying(train, variant, own, **options).losses == recorded.losses

    tokens, layers = len(own[0]), len(moe_layers(recorded.trainer.model))
    seeds = MICRO_BATCHES * dist.get_rank() + np.arange(MICRO_BATCHES)
    other = [random_routes(tokens, layers, EXPERTS, TOP_K, seed) for seed in seeds]
    replayed = train_replaying(train, variant, other, **options)
    assert replayed.losses != recorded.losses
    for run, routes in (recorded, own), (replayed, other):
        mine = loads(np.concatenate([each.numpy() for each in routes]), EXPERTS)
        expected = np.sum(from_this_stage(mine), 0)
        np.testing.assert_array_equal(run.rows[:, :, 0].sum((0, 1, 3)), expected)
        np.testing.assert_array_equal(run.stats[0].load, expected)
