"""A small routed model as a PipelineLayer, and the same steps on one process to compare with."""

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

import paddle_qb as qb

WIDTH, EXPERTS, TOKENS, LAYERS = 8, 4, 6, 4


class Block(paddle.nn.Layer):
    def __init__(self, seed):
        super().__init__()
        self.router = qb.QuantileRouter(WIDTH, EXPERTS, 2, sequence_parallel=False)
        self.experts = self.create_parameter([EXPERTS, WIDTH])
        rng = np.random.default_rng(seed)
        for parameter in self.parameters():
            parameter.set_value(rng.normal(size=parameter.shape).astype("float32"))

    def forward(self, hidden):
        weights, indices = self.router(hidden)
        chosen = paddle.nn.functional.embedding(indices, self.experts)
        return hidden + paddle.tanh((weights.unsqueeze(-1) * chosen).sum(-2) * hidden)


def blocks():
    return [Block(seed) for seed in range(LAYERS)]


def loss_of(hidden, target):
    return ((hidden - target) ** 2).mean()


def batch(step, micro_batches):
    """[inputs, targets] for the given micro-batches of a step's global batch."""
    rows = [np.random.default_rng([step, i]).normal(size=(2, TOKENS, WIDTH)) for i in micro_batches]
    return [paddle.to_tensor(part, "float32") for part in np.concatenate(rows, axis=1)]


def pipeline_of(layers, strategy, micro_batches, *, loss_fn=loss_of, **options):
    strategy.pipeline_configs = {"accumulate_steps": micro_batches, "micro_batch_size": TOKENS}
    # Given only num_stages, a PipelineLayer overlooks sep and builds the wrong stage's layers.
    topology = fleet.get_hybrid_communicate_group().topology()
    layer = PipelineLayer(layers, topology=topology, loss_fn=loss_fn, **options)
    return fleet.distributed_model(layer)


def after_one_plain_step(micro_batches):
    """The loss and the weights after SGD at rate 1 on step 0's whole batch, with no peers."""
    model = paddle.nn.Sequential(*blocks())
    inputs, targets = batch(0, range(micro_batches))
    loss = loss_of(model(inputs), targets)
    loss.backward()
    paddle.optimizer.SGD(1.0, parameters=model.parameters()).step()
    return float(loss), weights_of(model)


def weights_of(model):
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


def assert_same_weights(layer, expected):
    actual = weights_of(layer)
    assert actual
    for name, weight in actual.items():
        np.testing.assert_allclose(weight, expected[name], atol=2e-6, err_msg=name)
