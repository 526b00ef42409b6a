"""Forward passes that must not count."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_qb.balance.discovery import Model, named_layers, routed_layers
from paddle_qb.integrations.fleet_histogram import reader_of


@contextmanager
def paused(model: Model) -> Iterator[None]:
    """Route as usual but count nothing: for log-probabilities in RL, or a teacher's pass."""
    readers = filter(None, (reader_of(path, layer) for path, layer in named_layers(model)))
    layers = [*routed_layers(model).values(), *(reader.layer for reader in readers)]
    for layer in layers:
        layer.counter.pauses += 1
    try:
        yield
    finally:
        for layer in layers:
            layer.counter.pauses -= 1
