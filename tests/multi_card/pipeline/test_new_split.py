"""A run goes on under the split of layers that `replan` chose."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

import paddle_qb as qb
from paddle_qb.stragglers.remedies import replan
from tests.support import staged_model as staged
from tests.support.ranks import from_every_rank

COUNT = 4


def save(folder, layer, optimizer):
    """Optimizer state goes under the parameter's place in the model, which no split changes."""
    state, moments = layer.state_dict(), optimizer.state_dict()
    for place, parameter in layer.named_parameters():
        prefix = f"{parameter.name}_"
        for key in filter(lambda key: key.startswith(prefix), moments):
            state[f"{place}/{key.removeprefix(prefix)}"] = moments[key]
    paddle.save(state, str(folder / f"stage{layer._stage_id}.pdparams"))


def load(folder, layer, optimizer):
    state = {}
    for path in folder.glob("stage*.pdparams"):
        state |= paddle.load(str(path))
    layer.set_state_dict({place: state[place] for place in layer.state_dict()})
    moments = {}
    for place, parameter in layer.named_parameters():
        for key in filter(lambda key: key.startswith(f"{place}/"), state):
            moments[f"{parameter.name}_{key.removeprefix(f'{place}/')}"] = state[key]
    optimizer.set_state_dict(moments)


class Run:
    def __init__(self, strategy, seg_method):
        self.model = staged.pipeline_of(staged.blocks(), strategy, COUNT, seg_method=seg_method)
        self.layer = self.model._layers
        adam = paddle.optimizer.AdamW(0.05, parameters=self.model.parameters())
        self.optimizer = fleet.distributed_optimizer(adam)
        self.balancing = qb.QuantileBalancingCallback()

    def train(self, steps):
        losses = []
        for step in steps:
            batch = staged.batch(step, range(COUNT))
            losses.append(float(self.model.train_batch(batch, self.optimizer)))
            self.balancing.step(self.layer)
        return losses

    def whole_state(self, folder):
        save(folder, self.layer, self.optimizer)
        dist.barrier()
        files = [paddle.load(str(path), return_numpy=True) for path in folder.iterdir()]
        return {key: value for file in files for key, value in file.items()}


def test_loss_optimizer_state_and_bias_carry_over(strategy, shared_folder):
    unbroken = Run(strategy, "uniform")
    unbroken.train(range(3))
    unbroken.whole_state(shared_folder / "checkpoint")

    share = replan([0.1, 0.3][dist.get_rank()], micro_batches=COUNT, layers=[2, 2])
    assert share.after_restart.layers == [3, 1]
    resumed = Run(strategy, share.after_restart.seg_method())
    assert from_every_rank(len(resumed.layer.run_function)) == [3, 1]
    load(shared_folder / "checkpoint", resumed.layer, resumed.optimizer)

    assert resumed.train(range(3, 6)) == unbroken.train(range(3, 6))
    expected = unbroken.whole_state(shared_folder / "unbroken")
    np.testing.assert_equal(resumed.whole_state(shared_folder / "resumed"), expected)
    # Layer 2 is the one that changed ranks.
    assert expected["2.router.balancer.bias"].any()
    assert expected["2.experts/moment2_0"].any()
