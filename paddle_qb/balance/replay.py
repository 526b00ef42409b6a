"""Training on the experts that were chosen at rollout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import paddle

from paddle_qb.balance.backward import in_backward
from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.balance.replay_hook import cued
from paddle_qb.balance.replay_routes import NO_ROUTE, Routes, routers_of
from paddle_qb.balance.routed_layer import Call, RoutedLayer

MicroBatches: TypeAlias = paddle.Tensor | Sequence[paddle.Tensor]


@contextmanager
def replay_routes(
    model: Model,
    routes: MicroBatches,
    *,
    mask: MicroBatches | None = None,
    layers: Sequence[int] | None = None,
) -> Iterator[Replay]:
    """Make the model's routers choose as `routes [tokens, layers, k]` says.

    Weights come from today's scores. Tokens count in the loads, but do not move the bias. Those
    whose row is all -1, and a last one that has no row, are routed afresh. Backward may run inside
    the block or after it.

    Args:
        routes: one tensor, or a list with one for each micro-batch, in the order of their forward
            passes. Each may have a batch axis in front.
        mask: `[tokens]`, true for a real token; needed where the routers are given none.
        layers: for each of the model's routers, its layer in `routes`: for a pipeline stage. It
            is empty on a stage without a router, where nothing is replayed.
    """
    if layers is not None and not len(layers) and not routed_layers(model):
        yield Replay({}, [])
        return
    balancers = routers_of(model)
    routes = _as_list(routes)
    masks = [None] * len(routes) if mask is None else _as_list(mask)
    if len(masks) != len(routes):
        raise ValueError(f"there are {len(routes)} micro-batches of routes, but {len(masks)} masks")
    micro_batches = [Routes(*pair, balancers, layers) for pair in zip(routes, masks, strict=True)]
    replay = Replay(balancers, micro_batches)
    with cued(balancers.values(), replay._play) as calls:
        yield replay
    for name, balancer in balancers.items():
        if calls[balancer] < len(routes):
            raise ValueError(
                f"{name} ran {calls[balancer]} times, but there are {len(routes)} micro-batches of "
                "routes. To leave a router out, pass a list of the other layers as the model"
            )


class Replay:
    """How far the routers have drifted from the routes. One entry a router, for this rank."""

    def __init__(self, balancers: Mapping[str, RoutedLayer], micro_batches: list[Routes]) -> None:
        self.names = list(balancers)
        self._numbers = {balancer: n for n, balancer in enumerate(balancers.values())}
        self._micro_batches = micro_batches
        self._tallies = [paddle.zeros([2], "int64") for _ in balancers]  # replayed, changed

    @property
    def tokens(self) -> np.ndarray:
        """The real tokens that had a route."""
        return self._read_tallies()[0]

    @property
    def changed(self) -> np.ndarray:
        """The share of `tokens` that would now choose another set of experts; 0 without tokens."""
        tokens, changed = self._read_tallies()
        return changed / tokens.clip(min=1)

    def _read_tallies(self) -> np.ndarray:
        """`[2, routers]`"""
        return paddle.stack(self._tallies, 1).numpy() if self.names else np.zeros([2, 0], np.int64)

    def _play(self, balancer: RoutedLayer, number: int, call: Call) -> paddle.Tensor:
        router, tokens = self._numbers[balancer], call.tokens
        if number >= len(self._micro_batches):
            raise ValueError(
                f"{self.names[router]} has used all {number} micro-batches of routes, and runs "
                "again: pass a list with routes for each of its calls"
            )
        ids, real = self._micro_batches[number].for_call(router, tokens, call.mask)
        fresh = call.choose(real, False)
        if not tokens:
            return fresh
        replayed = real & (ids[:, 0] != NO_ROUTE)
        indices = paddle.where(replayed.unsqueeze(1).expand(ids.shape), ids, fresh)
        # The few tokens without a route stay out of the histogram too: alone, they would set the
        # bias from the ends of sequences.
        if balancer.counter.is_counting(call.training):
            balancer.count_choices(indices, real)
        if not in_backward():
            changed = ~(indices.unsqueeze(2) == fresh.unsqueeze(1)).any(2).all(1)
            self._tallies[router] += paddle.stack([_count(replayed), _count(changed)])
        return indices


def _count(flags: paddle.Tensor) -> paddle.Tensor:
    return flags.astype("int64").sum()


def _as_list(tensors: MicroBatches) -> list[paddle.Tensor]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
