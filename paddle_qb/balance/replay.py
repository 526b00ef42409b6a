"""Training on the experts that were chosen at rollout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import paddle

from paddle_qb.balance.backward import in_backward
from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.balance.replay_hook import ReplayHook, replaying
from paddle_qb.balance.replay_routes import NO_ROUTE, Routes, routers_of
from paddle_qb.balance.routed_layer import Call, RoutedLayer
from paddle_qb.log import warn_once

Array: TypeAlias = paddle.Tensor | np.ndarray
MicroBatches: TypeAlias = Array | Sequence[Array]

_ENOUGH_TOKENS = 64  # to tell routes that were chosen from routes that match by chance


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
        routes: one tensor or NumPy array, or a list with one for each micro-batch, in the order
            of their forward passes. Each may have a batch axis in front, and zeros for dense
            layers.
        mask: `[tokens]`, true for a real token; needed where the routers are given none.
        layers: for each of the model's routers, its layer in `routes`: for a pipeline stage. It
            is empty on a stage without a router, where nothing is replayed.
    """
    if layers is not None and not len(layers) and not routed_layers(model):
        yield Replay({}, [])
        return
    routers = routers_of(model)
    routes = _as_list(routes)
    masks = [None] * len(routes) if mask is None else _as_list(mask)
    if len(masks) != len(routes):
        raise ValueError(f"there are {len(routes)} micro-batches of routes, but {len(masks)} masks")
    micro_batches = [Routes(*pair, routers, layers) for pair in zip(routes, masks, strict=True)]
    replay = Replay(routers, micro_batches)
    is_first = not any(ReplayHook.of(layer).has_replayed for layer in routers.values())
    with replaying(routers.values(), replay._choose) as calls:
        yield replay
    for name, layer in routers.items():
        if calls[layer] < len(routes):
            raise ValueError(
                f"{name} ran {calls[layer]} times, but there are {len(routes)} micro-batches of "
                "routes. To leave a router out, pass a list of the other layers as the model"
            )
    if is_first:  # only then, since it waits for the device
        replay._warn_if_unrelated()


class Replay:
    """How far the routers have drifted from the routes. One entry a router, for this rank."""

    def __init__(self, routers: Mapping[str, RoutedLayer], micro_batches: list[Routes]) -> None:
        self.names = list(routers)
        self._numbers = {layer: n for n, layer in enumerate(routers.values())}
        self._micro_batches = micro_batches
        # Tokens that were replayed, tokens that would now choose otherwise, choices that would.
        self._tallies = [paddle.zeros([3], "int64") for _ in routers]

    @property
    def tokens(self) -> np.ndarray:
        """The real tokens that had a route."""
        return self._read_tallies()[0]

    @property
    def changed(self) -> np.ndarray:
        """The share of `tokens` that would now choose another set of experts; 0 without tokens."""
        tokens, changed, _ = self._read_tallies()
        return changed / tokens.clip(min=1)

    def _read_tallies(self) -> np.ndarray:
        """`[3, routers]`"""
        return paddle.stack(self._tallies, 1).numpy() if self.names else np.zeros([3, 0], np.int64)

    def _warn_if_unrelated(self) -> None:
        """Routes from before a renumbering are valid ids, so only a poor match shows them."""
        tokens, _, missed = self._read_tallies()
        top_k, experts = np.array(
            [(each.routing.top_k, each.routing.num_experts) for each in self._numbers]
        ).T
        matched, chance = 1 - missed / (tokens * top_k).clip(min=1), top_k / experts
        if ((tokens >= _ENOUGH_TOKENS) & (chance < 0.3) & (matched < 2 * chance + 0.1)).any():
            warn_once(
                "unrelated routes",
                "The routes hardly match this model's own choices. Check that their tokens and "
                "layers are in the model's order. If its checkpoint was renumbered after they "
                "were recorded, translate them with "
                "paddle_qb.placement.Numbering.load(checkpoint).translate(routes).",
            )

    def _choose(self, layer: RoutedLayer, number: int, call: Call) -> paddle.Tensor:
        router, tokens = self._numbers[layer], call.tokens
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
        if layer.counter.is_counting(call.training):
            layer.count_choices(indices, real)
        if not in_backward():
            missed = ~(indices.unsqueeze(2) == fresh.unsqueeze(1)).any(2)
            flags = (replayed, missed.any(1), missed)
            self._tallies[router] += paddle.stack([each.astype("int64").sum() for each in flags])
        return indices


def _as_list(tensors: MicroBatches) -> list[Array]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
