"""Noting which experts each token chose, to replay them later."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import paddle

from paddle_qb.balance.discovery import Model
from paddle_qb.balance.replay_hook import ReplayHook
from paddle_qb.balance.replay_routes import NO_ROUTE, routers_of, smallest_dtype
from paddle_qb.balance.routed_layer import RoutedLayer


@contextmanager
def record_routes(model: Model) -> Iterator[Recording]:
    """Record each router's choices. Routing and counting go on as usual."""
    routers = routers_of(model)
    recording = Recording(routers)
    with ExitStack() as stack:
        for name, layer in routers.items():
            listeners, listener = ReplayHook.of(layer).listeners, partial(recording._add, name)
            listeners.append(listener)
            stack.callback(listeners.remove, listener)
        yield recording


class Recording:
    """Routes are uint8 up to 256 experts, else int16. Masked rows hold -1, in uint8 as 255."""

    def __init__(self, routers: Mapping[str, RoutedLayer]) -> None:
        self.names = list(routers)
        self._dtype = smallest_dtype([each.routing for each in routers.values()])
        self._calls: dict[str, list[paddle.Tensor]] = {name: [] for name in routers}

    @property
    def routes(self) -> paddle.Tensor:
        """`[tokens, layers, k]`, with the passes end to end, as the steps of decoding need."""
        return _side_by_side({name: _join(calls, 0) for name, calls in self._all_calls().items()})

    @property
    def micro_batches(self) -> list[paddle.Tensor]:
        """`[tokens, layers, k]` for each pass."""
        calls = self._all_calls()
        _require_equal({name: len(each) for name, each in calls.items()}, "passes")
        passes = zip(*calls.values(), strict=True)
        return [_side_by_side(dict(zip(self.names, each, strict=True))) for each in passes]

    def _all_calls(self) -> dict[str, list[paddle.Tensor]]:
        for name, calls in self._calls.items():
            if not calls:
                raise ValueError(
                    f"{name} did not run. To leave a router out, "
                    "pass a list of the other layers as the model"
                )
        return self._calls

    def _add(self, name: str, indices: paddle.Tensor, mask: paddle.Tensor | None) -> None:
        if mask is not None and len(indices):
            real = mask.unsqueeze(1).expand(indices.shape)
            indices = paddle.where(real, indices, paddle.full_like(indices, NO_ROUTE))
        self._calls[name].append(
            indices.astype(self._dtype).reshape([len(indices), 1, indices.shape[1]])
        )


def _side_by_side(by_router: dict[str, paddle.Tensor]) -> paddle.Tensor:
    _require_equal({name: len(each) for name, each in by_router.items()}, "tokens")
    return _join(list(by_router.values()), 1)


def _join(tensors: list[paddle.Tensor], axis: int) -> paddle.Tensor:
    """`concat`, which in Paddle 3.0 fails on empty tensors."""
    if filled := [each for each in tensors if len(each)]:
        return paddle.concat(filled, axis)
    shape = list(tensors[0].shape)
    shape[axis] *= len(tensors)
    return paddle.empty(shape, tensors[0].dtype)


def _require_equal(counts: dict[str, int], unit: str) -> None:
    (first, expected), *others = counts.items()
    for name, count in others:
        if count != expected:
            raise ValueError(f"{first} saw {expected} {unit}, but {name} saw {count}")
