"""Each stage's busiest EP rank under fleet's 1F1B schedule, at dp2 x pp2 x sep2."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from paddle_qb.placement.run_loads import read_loads
from tests.support import staged_model as staged
from tests.support.expert_loads import peak_of
from tests.support.ranks import from_every_rank

MICRO_BATCHES = 4


def counted_alone():
    """[layers, micro-batches, experts], of both replicas together."""
    loads = np.zeros((staged.LAYERS, MICRO_BATCHES, staged.EXPERTS), int)
    blocks = staged.blocks()
    with qb.paused(blocks):
        for index in range(MICRO_BATCHES):
            hidden, _ = staged.batch(0, [index, MICRO_BATCHES + index])
            for layer, block in enumerate(blocks):
                chosen = block.router(hidden)[1].numpy().ravel()
                loads[layer, index] = np.bincount(chosen, minlength=staged.EXPERTS)
                hidden = block(hidden)
    return loads


@pytest.mark.parametrize("recompute_interval", [0, 1])
def test_micro_batches_in_flight_are_kept_apart_and_every_stage_is_sampled(
    strategy, monkeypatch, shared_folder, recompute_interval
):
    if paddle.get_device() == "cpu":  # the pipeline's recompute refuses it, by its name alone
        monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    hybrid = fleet.get_hybrid_communicate_group()
    model = staged.pipeline_of(
        staged.blocks(),
        strategy,
        MICRO_BATCHES,
        recompute_interval=recompute_interval,
        recompute_ctx={"mp_group": hybrid.get_model_parallel_group()},
    )
    replicas = hybrid.get_data_parallel_group()
    for layer in routed_layers(model).values():
        layer.expert_group = replicas  # as in ERNIE, whose experts lie on another of fleet's axes
    first = replicas.rank * MICRO_BATCHES
    model.forward_backward_pipeline(staged.batch(0, range(first, first + MICRO_BATCHES)))
    callback = qb.QuantileBalancingCallback(log_dir=shared_folder, log_every=1)
    stats = callback.step(model)
    callback.close()

    expected = counted_alone()
    own = np.split(expected, 2)[hybrid.get_stage_id()]
    np.testing.assert_array_equal(stats.micro_batches, own)
    assert stats.rank_peak == pytest.approx([peak_of(x[None], [range(4)], 2) for x in own])
    from_every_rank("written")
    run = read_loads(shared_folder)
    np.testing.assert_array_equal([layer.loads for layer in run.layers], expected)
    assert (run.expert_parallel, run.missing_stages) == (2, [])
