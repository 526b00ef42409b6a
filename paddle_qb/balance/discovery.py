"""Finding a model's balancers, and pausing them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import paddle

from paddle_qb.balance.balancer import Balancer

# A host's router keeps its balancer under this key of its `__dict__`. As a sublayer it would add
# keys to the host's checkpoints.
ATTACHED = "_qb_balancer"

Model: TypeAlias = paddle.nn.Layer | Sequence[paddle.nn.Layer]


def named_layers(model: Model) -> Iterator[tuple[str, paddle.nn.Layer]]:
    """Each layer once, however often it is used. A list, as of pipeline chunks, is one model."""
    if isinstance(model, list | tuple):
        model = paddle.nn.LayerList(model)
    if not isinstance(model, paddle.nn.Layer):
        raise ValueError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
    return model.named_sublayers(include_self=True)


def named_balancers(model: Model) -> dict[str, Balancer]:
    found = {}
    for name, layer in named_layers(model):
        balancer = layer if isinstance(layer, Balancer) else vars(layer).get(ATTACHED)
        if balancer is not None:
            found[name or type(layer).__name__] = balancer
    return found


@contextmanager
def paused(model: Model) -> Iterator[None]:
    """Route as usual but count nothing: for log-probabilities in RL, or a teacher's pass."""
    balancers = named_balancers(model).values()
    for balancer in balancers:
        balancer._pauses += 1
    try:
        yield
    finally:
        for balancer in balancers:
            balancer._pauses -= 1
