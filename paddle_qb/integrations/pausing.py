"""Forward passes that must not count."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paddle_qb.balance.discovery import Model, named_layers, routed_layers
from paddle_qb.integrations.fleet_histogram import reader_of


@contextmanager
def paused(model: Model) -> Iterator[None]:
    """Route as usual but count nothing: for log-probabilities in RL, or a teacher's pass."""
    layers = list(routed_layers(model).values())
    for path, router in named_layers(model):
        # No callback will read a router that it would refuse, such as a teacher's 16-bit one.
        with suppress(ValueError):
            if reader := reader_of(path, router):
                layers.append(reader.layer)
    for layer in layers:
        layer.counter.pauses += 1
    try:
        yield
    finally:
        for layer in layers:
            layer.counter.pauses -= 1
