"""The callback under fleet's own 1F1B schedule."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import paddle_qb as qb
from paddle_qb.stragglers import Cause, diagnose
from tests.support.controlled_clock import controlled_clock


class Block(paddle.nn.Linear):
    seconds = 0.025

    def forward(self, hidden):
        self.sleep(self.seconds)
        return super().forward(hidden)


def test_the_slow_stage_is_named_and_not_the_one_that_waits_on_the_link(strategy, shared_folder):
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    blocks = [LayerDesc(Block, 8, 8) for _ in range(2)]
    stage = PipelineLayer(blocks, num_stages=2, loss_fn=paddle.nn.MSELoss())
    model = fleet.distributed_model(stage)
    callback = qb.StragglerCallback(log_dir=shared_folder, every=8, check_every=8)
    with controlled_clock() as clock:
        stage.run_function[0].sleep = clock.sleep
        for step in range(1, 25):
            if step == 14 and dist.get_rank() == 1:
                stage.run_function[0].seconds *= 4
            model.forward_backward_pipeline([paddle.ones([4, 8]), paddle.zeros([4, 8])])
            callback.step(model)
        callback.close()
    timings = diagnose(shared_folder).timings
    assert callback.diagnosis.slow_ranks == [1], (callback.diagnosis, timings.seconds)
    finding = callback.diagnosis.findings[0]
    assert (finding.ranks, finding.cause) == ((1,), Cause.SLOW_COMPUTE)
    assert "holds up rank 0" in finding.evidence
    waits = np.median(timings.waits["pp"][-8:], axis=0)
    assert waits[0] > 0.15 > waits[1]
