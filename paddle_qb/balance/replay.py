"""Training on the experts that were chosen at rollout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
import paddle

from paddle_qb._arguments import as_switch
from paddle_qb.balance.backward import in_backward
from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.balance.replay_hook import replaying
from paddle_qb.balance.replay_routes import NO_ROUTE, Routes, routers_of
from paddle_qb.balance.routed_layer import Call, RoutedLayer
from paddle_qb.balance.token_layout import SubBatch

Array: TypeAlias = paddle.Tensor | np.ndarray
MicroBatches: TypeAlias = Array | Sequence[Array]

# Real matches can be distinguished from chance only if there are enough tokens, and each token uses
# a small enough share of the experts.
_ENOUGH_TOKENS = 64
_LARGEST_SHARE = 0.3


@contextmanager
def replay_routes(
    model: Model,
    routes: MicroBatches,
    *,
    mask: MicroBatches | None = None,
    layers: Sequence[int] | None = None,
    allow_unrelated: bool = False,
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
        allow_unrelated: also take routes that hardly match the model's own choices. By default
            they are refused before backward, as they most often belong to other tokens or experts.
    """
    allow_unrelated = as_switch("allow_unrelated", allow_unrelated)
    if layers is not None and not len(layers) and not routed_layers(model):
        yield Replay({}, [], allow_unrelated)
        return
    routers = routers_of(model, to_replay=True)
    routes = _as_list(routes)
    masks = [None] * len(routes) if mask is None else _as_list(mask)
    if len(masks) != len(routes):
        raise ValueError(f"there are {len(routes)} micro-batches of routes, but {len(masks)} masks")
    micro_batches = [Routes(*pair, routers, layers) for pair in zip(routes, masks, strict=True)]
    replay = Replay(routers, micro_batches, allow_unrelated)
    with replaying(routers.values(), replay._choose):
        yield replay
    for name, calls in zip(routers, replay._calls, strict=True):
        if (used := calls[-1].micro_batch + 1 if calls else 0) < len(routes):
            raise ValueError(
                f"{name} ran {used} times, but there are {len(routes)} micro-batches of "
                "routes. To leave a router out, pass a list of the other layers as the model"
            )
    replay._refuse_unrelated()


class _Place(NamedTuple):
    """Where one call of a router finds its routes."""

    micro_batch: int
    sub_batch: SubBatch | None

    @property
    def ends_micro_batch(self) -> bool:
        return self.sub_batch is None or self.sub_batch.stop == self.sub_batch.length


class Replay:
    """How far the routers have drifted from the routes. One entry a router, for this rank."""

    def __init__(
        self, routers: Mapping[str, RoutedLayer], micro_batches: list[Routes], allow_unrelated: bool
    ) -> None:
        self.names = list(routers)
        self._numbers = {layer: n for n, layer in enumerate(routers.values())}
        self._micro_batches = micro_batches
        self._calls: list[list[_Place]] = [[] for _ in routers]  # which recompute looks up
        self._top_k = np.array([each.routing.top_k for each in routers.values()])
        self._chance = self._top_k / [each.routing.num_experts for each in routers.values()]
        self._is_checked = (self._chance < _LARGEST_SHARE) & (not allow_unrelated)
        self._judged = np.zeros([3, len(routers)], np.int64)  # the tallies already checked
        self._has_new_tallies = False
        # Each holds three counts: replayed tokens, tokens that would now choose differently, and
        # choices that would differ.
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

    def _refuse_unrelated(self) -> None:
        """Routes from before a renumbering are valid ids, so only a poor match reveals them."""
        if not (self._has_new_tallies and self._is_checked.any()):
            return
        self._has_new_tallies = False
        tokens, _, missed = new = self._read_tallies() - self._judged
        is_judged = self._is_checked & (tokens >= _ENOUGH_TOKENS)
        self._judged += new * is_judged
        matched = 1 - missed / (tokens * self._top_k).clip(min=1)
        for router in np.flatnonzero(is_judged & (matched < 2 * self._chance + 0.1)):
            raise ValueError(
                f"the routes hardly match the model's own choices: {self.names[router]} shares "
                f"{matched[router]:.0%} of them, and chance gives {self._chance[router]:.0%}. "
                "Check that their tokens and layers are in the model's order. If its checkpoint "
                "was renumbered after they were recorded, translate them with "
                "paddle_qb.placement.Numbering.load(checkpoint).translate(routes). If they are "
                "meant to be unrelated, pass allow_unrelated=True"
            )

    def _choose(self, layer: RoutedLayer, number: int, call: Call) -> paddle.Tensor:
        router, is_forward = self._numbers[layer], not in_backward()
        calls = self._calls[router]
        if number >= len(calls):
            calls.append(self._next_place(router, call))
        place = calls[number]
        routes = self._micro_batches[place.micro_batch]
        ids, given_mask = routes.for_call(router, call.tokens, place.sub_batch)
        real = given_mask if call.mask is None else given_mask & call.mask
        if is_forward:
            routes.require_zeros_masked(router, real, place.sub_batch)
        fresh = call.choose(real, False)
        if not call.tokens:
            return fresh
        # Recompute must choose as the first pass did, but it does not see a mask that only keeps
        # tokens out of the counts. So such a mask must not affect the choice.
        has_route = ids[:, 0] != NO_ROUTE
        replayed = has_route & (real if layer.spread_masked else given_mask)
        indices = paddle.where(replayed.unsqueeze(1).expand(ids.shape), ids, fresh)
        # The few tokens without a route stay out of the histogram too. Otherwise the bias would be
        # set from the ends of sequences alone.
        if layer.counter.is_counting(call.training):
            layer.count_choices(indices, real)
        if is_forward:
            self._tally(router, indices, fresh, has_route & real)
            if router == len(self.names) - 1 and place.ends_micro_batch:
                self._refuse_unrelated()  # once a micro-batch, since it waits for the device
        return indices

    def _next_place(self, router: int, call: Call) -> _Place:
        calls, (sequences, sub_batch) = self._calls[router], call.layout
        number = calls[-1].micro_batch + calls[-1].ends_micro_batch if calls else 0
        if number >= len(self._micro_batches):
            raise ValueError(
                f"{self.names[router]} has used all {number} micro-batches of routes, and runs "
                "again: pass a list with routes for each of its calls"
            )
        routes = self._micro_batches[number]
        if sub_batch is None or routes.fits(call.tokens):  # The caller may have cut them.
            routes.require_fit(router, call.tokens, sequences)
            return _Place(number, None)
        routes.require_fit(router, sub_batch.rows * sub_batch.length, sequences)
        return _Place(number, sub_batch)

    def _tally(
        self, router: int, indices: paddle.Tensor, fresh: paddle.Tensor, replayed: paddle.Tensor
    ) -> None:
        is_fresh = (indices.unsqueeze(2) == fresh.unsqueeze(1)).any(2)
        missed = ~is_fresh & replayed.unsqueeze(1).expand(is_fresh.shape)
        flags = (replayed, missed.any(1), missed)
        self._tallies[router] += paddle.stack([each.astype("int64").sum() for each in flags])
        self._has_new_tallies = True


def _as_list(tensors: MicroBatches) -> list[Array]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
