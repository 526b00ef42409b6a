"""The form of recorded routes, and one micro-batch of them, checked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import paddle

from paddle_qb.balance.balancer import Balancer, as_mask
from paddle_qb.balance.discovery import Model, named_balancers
from paddle_qb.kernels.routing import Routing
from paddle_qb.parallel.row_moves import on

NO_ROUTE = -1  # in every place of a row; uint8 holds it as 255

_MOST_EXPERTS = {
    paddle.int8: 2**7,
    paddle.uint8: 2**8,
    paddle.int16: 2**15,
    paddle.int32: 2**31,
    paddle.int64: 2**63,
}


def routers_of(model: Model) -> dict[str, Balancer]:
    """The model's balancers, which must fit in one `[tokens, layers, k]` tensor."""
    balancers = named_balancers(model)
    if not balancers:
        raise ValueError("model has no Balancer: for a host's routers, call qb.attach(model) first")
    if len(top_ks := {each.routing.top_k for each in balancers.values()}) > 1:
        raise ValueError(
            f"the model's routers have top_k {sorted(top_ks)}: pass a list of those that share one"
        )
    return balancers


def smallest_dtype(routings: Sequence[Routing]) -> paddle.dtype:
    fits = all(each.num_experts <= 256 and not _takes_255_alone(each) for each in routings)
    return paddle.uint8 if fits else paddle.int16


def _takes_255_alone(routing: Routing) -> bool:
    """Otherwise a row of nothing but 255 is no route, since a route's experts are distinct."""
    return routing.top_k == 1 and routing.num_experts > 255


class Routes:
    """`routes [..., tokens, layers, k]`, of which `balancers` read the given `layers`."""

    def __init__(
        self,
        routes: paddle.Tensor,
        mask: paddle.Tensor | None,
        balancers: Mapping[str, Balancer],
        layers: Sequence[int] | None,
    ) -> None:
        routings = [each.routing for each in balancers.values()]
        _check_form(routes, routings, layers)
        place = next(iter(balancers.values())).counts.load.place
        *batch, self._length, _, _ = self._shape = list(routes.shape)
        self._names, self._routings = list(balancers), routings
        self._layers = list(range(len(routings)) if layers is None else layers)
        self._lanes = math.prod(batch)
        self._ids = on(place, routes.detach()).reshape([self._lanes, *routes.shape[-3:]])
        self._mask = None
        if mask is not None:
            has_last = isinstance(mask, paddle.Tensor) and mask.shape[-1:] == [self._length + 1]
            length = self._length + has_last
            self._mask = on(place, as_mask(mask, [*batch, length])).reshape([self._lanes, length])
        self._needs_routers_mask = self._check_ids()

    def for_call(
        self, router: int, tokens: int, mask: paddle.Tensor | None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """int64 ids `[tokens, k]`, with NO_ROUTE for tokens that have none, and the joint mask."""
        lengths = [self._length, self._length + 1] if self._mask is None else self._mask.shape[1:]
        if tokens not in [self._lanes * length for length in lengths]:
            raise ValueError(
                f"routes have shape {self._shape}, but {self._names[router]} was given "
                f"{tokens} tokens: cut the routes exactly as the tokens are"
            )
        real = paddle.ones([tokens], "bool") if mask is None else mask
        if self._mask is not None:
            real = real & self._mask.reshape([tokens])
        ids = paddle.full([self._lanes, 1, self._shape[-1]], NO_ROUTE, "int64")
        if self._length and tokens:
            given = self._widened([router])[:, :, 0].astype("int64")
            lacks_last = tokens > self._lanes * self._length
            ids = paddle.concat([given, ids], axis=1) if lacks_last else given
            if self._needs_routers_mask:
                self._refuse_wrong([router], real.reshape([self._lanes, -1]))
        return ids.reshape([-1, self._shape[-1]])[:tokens], real

    def _widened(self, routers: Sequence[int]) -> paddle.Tensor:
        """`[lanes, length, routers, k]`, signed."""
        layers = paddle.to_tensor([self._layers[n] for n in routers]) if len(routers) > 1 else None
        layer = self._layers[routers[0]]
        ids = self._ids[:, :, layer : layer + 1] if layers is None else self._ids.gather(layers, 2)
        if ids.dtype == paddle.int64:
            return ids
        ids = ids.astype("int32")
        if self._ids.dtype != paddle.uint8 or any(map(_takes_255_alone, self._routings)):
            return ids
        is_marked = (ids == 255).all(-1, keepdim=True).expand(ids.shape)
        return paddle.where(is_marked, paddle.full_like(ids, NO_ROUTE), ids)

    def _check_ids(self) -> bool:
        """Rows of zeros are `pack`'s padding, so they may wait for the mask that routers get."""
        if not self._lanes * self._length:
            return False
        routers = range(len(self._names))
        return self._refuse_wrong(routers, self._mask, spare_zeros=self._mask is None)

    def _refuse_wrong(
        self, routers: Sequence[int], real: paddle.Tensor | None, *, spare_zeros: bool = False
    ) -> bool:
        """Returns whether any row was spared. With sound routes this is one host sync."""
        ids = self._widened(routers)
        experts = paddle.to_tensor([[self._routings[n].num_experts] for n in routers], ids.dtype)
        wrong = ((ids < 0) | (ids >= experts)).any(-1)
        for gap in range(1, ids.shape[-1]):
            wrong |= (ids[..., gap:] == ids[..., :-gap]).any(-1)
        wrong &= (ids != NO_ROUTE).any(-1)
        if real is not None:
            wrong &= real[:, : self._length].unsqueeze(-1).expand(wrong.shape)
        if not wrong.any():
            return False
        if spare_zeros and not (wrong := wrong & (ids != 0).any(-1)).any():
            return True
        lane, token, n = wrong.nonzero()[0].tolist()
        router, where = routers[n], f"token {token}" + f" of sequence {lane}" * (self._lanes > 1)
        raise ValueError(
            f"routes give {where} the experts {ids[lane, token, n].tolist()} in layer "
            f"{self._layers[router]} ({self._names[router]}). They must be distinct ids from 0 to "
            f"{self._routings[router].num_experts - 1}, or all -1; padding needs a mask"
        )


def _check_form(
    routes: paddle.Tensor, routings: Sequence[Routing], layers: Sequence[int] | None
) -> None:
    if not isinstance(routes, paddle.Tensor):
        raise ValueError(f"routes must be a paddle.Tensor, not {type(routes).__name__}")
    if routes.dtype not in _MOST_EXPERTS:
        hint = "; Paddle reads NumPy's uint16 so: use int16" * (routes.dtype == paddle.bfloat16)
        raise ValueError(f"routes must be integers, not {routes.dtype}{hint}")
    experts, top_k = max(each.num_experts for each in routings), routings[0].top_k
    if experts > _MOST_EXPERTS[routes.dtype]:
        raise ValueError(f"routes are {routes.dtype}, in which ids of {experts} experts wrap")
    if routes.ndim < 3 or routes.shape[-1] != top_k:
        shape = list(routes.shape)
        raise ValueError(f"routes have shape {shape}, not [tokens, layers, top_k={top_k}]")
    held = routes.shape[-2]
    if layers is None and held != len(routings):
        raise ValueError(
            f"routes hold {held} layers, but the model has {len(routings)} routers: "
            "on a pipeline stage, say with layers= which are its own"
        )
    if layers is not None and (len(layers) != len(routings) or set(layers) - set(range(held))):
        raise ValueError(
            f"layers={list(layers)} must name one of the routes' {held} layers "
            f"for each of {len(routings)} routers"
        )
