"""MoE blocks as users write them, and a loop that trains one."""

import numpy as np
import paddle

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from paddle_qb.integrations.describing import record_of


def mixed(outputs, weights, indices):
    """From every expert's `outputs [tokens, experts, hidden]`."""
    return (outputs.take_along_axis(indices.unsqueeze(-1), 1) * weights.unsqueeze(-1)).sum(1)


class Listed(paddle.nn.Layer):
    """Its gate is square."""

    def __init__(self, **options):
        super().__init__()
        self.norm = paddle.nn.LayerNorm(8)
        self.router = qb.QuantileRouter(8, 8, 2, **options)
        self.experts = paddle.nn.LayerList([paddle.nn.Linear(8, 8) for _ in range(8)])

    def forward(self, hidden):
        hidden = self.norm(hidden)
        return mixed(paddle.stack([each(hidden) for each in self.experts], 1), *self.router(hidden))


def new_job(block=Listed, hidden=8):
    paddle.utils.unique_name.switch()  # as in a new process: an optimizer goes by tensor names
    paddle.seed(0)
    ends = paddle.nn.Linear(8, hidden), paddle.nn.Linear(hidden, 1)
    model = paddle.nn.Sequential(("first", ends[0]), ("moe", block()), ("head", ends[1]))
    return model, paddle.optimizer.AdamW(0.05, parameters=model.parameters())


def losses(model, optimizer, steps, callback=None):
    callback, found = callback or qb.QuantileBalancingCallback(), []
    for step in steps:
        hidden = np.random.default_rng(step).normal(1, size=(256, 8)).astype("f4")
        loss = (model(paddle.to_tensor(hidden)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        callback.step(model)
        found.append(loss.item())
    callback.close()
    return found


def record_of_job(model):
    return record_of(model, routed_layers(model), source="")
