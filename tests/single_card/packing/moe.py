"""A small stack of MoE layers, whose output and gradients depend on every route."""

import numpy as np
import paddle

import paddle_qb as qb

HIDDEN = 8


class Block(paddle.nn.Layer):
    def __init__(self, experts=16, top_k=3, seed=0, **options):
        super().__init__()
        self.router = qb.QuantileRouter(HIDDEN, experts, top_k, **options)
        rng = np.random.default_rng(seed)
        self.router.gate.weight.set_value(rng.normal(size=[HIDDEN, experts]).astype("float32"))
        self.experts = paddle.to_tensor(rng.normal(size=[experts, HIDDEN]), "float32")

    def forward(self, hidden, mask=None):
        weights, indices = self.router(hidden, mask)
        chosen = self.experts.gather(indices.flatten()).reshape([*indices.shape, HIDDEN])
        return hidden + (weights.unsqueeze(-1) * chosen).sum(-2)


class Moe(paddle.nn.Layer):
    def __init__(self, layers=2, **options):
        super().__init__()
        self.blocks = paddle.nn.LayerList([Block(seed=n, **options) for n in range(layers)])

    def forward(self, hidden, mask=None):
        for block in self.blocks:
            hidden = block(hidden, mask)
        return hidden

    def gradients(self):
        return np.stack([block.router.gate.weight.grad.numpy() for block in self.blocks])


def tokens(count, seed=0):
    hidden = np.random.default_rng(seed).normal(size=[count, HIDDEN])
    return paddle.to_tensor(hidden, "float32", stop_gradient=False)


def random_routes(count, layers=2, experts=16, top_k=3, seed=0):
    order = np.random.default_rng(seed).random([count, layers, experts]).argsort(-1)
    return paddle.to_tensor(order[..., :top_k], "int16")


def loads(routes, experts=16):
    """`[layers, experts]`, from NumPy routes."""
    return [np.bincount(layer.ravel(), minlength=experts) for layer in routes.swapaxes(0, 1)]
