"""Finding a model's routed layers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import paddle

from paddle_qb._compat import sublayers_of
from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.counter import TokenCounter
from paddle_qb.balance.routed_layer import RoutedLayer

# A framework's gate keeps its adapter under this key of its `__dict__`. A sublayer would add keys
# to the framework's checkpoints. An adapter's `layers` maps a name suffix to each routed layer.
ATTACHED = "_qb_adapter"

Model: TypeAlias = paddle.nn.Layer | Sequence[paddle.nn.Layer]


def roots_of(model: Model) -> list[paddle.nn.Layer]:
    """A list of layers, such as pipeline chunks, counts as one model."""
    roots = list(model) if isinstance(model, list | tuple) else [model]
    for root in roots:
        if not isinstance(root, paddle.nn.Layer):
            raise ValueError(f"model must be a paddle.nn.Layer, not {type(root).__name__}")
    return roots


def named_layers(model: Model) -> Iterator[tuple[str, paddle.nn.Layer]]:
    """Each layer once, however often it is used."""
    roots = roots_of(model)
    whole = paddle.nn.LayerList(roots) if isinstance(model, list | tuple) else roots[0]
    return whole.named_sublayers(include_self=True)


def paths_above(path: str) -> list[str]:
    """The paths of the layers that hold this one, innermost first. The model's own is `""`."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in reversed(range(len(parts)))]


def routed_layers_of(name: str, layer: paddle.nn.Layer) -> dict[str, RoutedLayer]:
    """The routed layers that this layer holds directly, by the names that users see."""
    name = name or type(layer).__name__
    if isinstance(layer, Balancer):
        return {name: layer.routed_layer}
    adapter = vars(layer).get(ATTACHED)
    return {name + suffix: each for suffix, each in adapter.layers.items()} if adapter else {}


def routed_layers(model: Model) -> dict[str, RoutedLayer]:
    found: dict[str, RoutedLayer] = {}
    for name, layer in named_layers(model):
        found |= routed_layers_of(name, layer)
    return found


class ModelWatch:
    """Detects that a router may have been added or removed, without walking the model's layers.

    It looks at `holders`, the layers above the known routers, and at `TokenCounter.changes`.
    """

    def __init__(self, holders: Iterable[paddle.nn.Layer]) -> None:
        self._sublayers = [sublayers_of(layer) for layer in holders]
        self._seen = TokenCounter.changes, [dict(each) for each in self._sublayers]

    def has_changed(self) -> bool:
        return (TokenCounter.changes, self._sublayers) != self._seen
