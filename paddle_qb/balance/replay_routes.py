"""The format of recorded routes, and the checks on one micro-batch of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import paddle

from paddle_qb._compat import to_device
from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.token_layout import SubBatch
from paddle_qb.kernels.routing import Routing
from paddle_qb.kernels.tensor_checks import as_mask
from paddle_qb.parallel.row_moves import from_numpy

NO_ROUTE = -1  # in every place of a row; uint8 holds it as 255

_MOST_EXPERTS = {
    paddle.int8: 2**7,
    paddle.uint8: 2**8,
    paddle.int16: 2**15,
    paddle.int32: 2**31,
    paddle.int64: 2**63,
}


def routers_of(model: Model, *, to_replay: bool) -> dict[str, RoutedLayer]:
    """The model's routed layers, which must fit in one `[tokens, layers, k]` tensor."""
    routers = routed_layers(model)
    if not routers:
        raise ValueError(
            "model has no Balancer: for a framework's routers, call "
            "qb.attach(model, observe=True) first"
        )
    for name, layer in routers.items():
        if reason := layer.why_no_recording:
            raise ValueError(f"the routes of {name} cannot be recorded or replayed: {reason}")
        if to_replay and (reason := layer.why_no_replay):
            raise ValueError(f"the routes of {name} can be recorded, but not replayed: {reason}")
    if len(top_ks := {each.routing.top_k for each in routers.values()}) > 1:
        raise ValueError(
            f"the model's routers have top_k {sorted(top_ks)}: pass a list of those that share one"
        )
    return routers


def smallest_dtype(routings: Sequence[Routing]) -> paddle.dtype:
    fits = all(each.num_experts <= 256 and not _takes_255_alone(each) for each in routings)
    return paddle.uint8 if fits else paddle.int16


def _takes_255_alone(routing: Routing) -> bool:
    """Whether a row that holds only 255 is a valid route. If not, uint8 uses it for NO_ROUTE."""
    return routing.top_k == 1 and routing.num_experts > 255


class Routes:
    """`routes [..., tokens, layers, k]`, of which `routers` read the given `layers`.

    Valid routes cost one device read here (two with dense layers), and none in the routers.
    """

    def __init__(
        self,
        routes: paddle.Tensor | np.ndarray,
        mask: paddle.Tensor | np.ndarray | None,
        routers: Mapping[str, RoutedLayer],
        layers: Sequence[int] | None,
    ) -> None:
        self._names = list(routers)
        self._routings = [each.routing for each in routers.values()]
        place = next(iter(routers.values())).counts.load.place
        if isinstance(routes, np.ndarray) and routes.dtype.kind in "iuf":
            routes = from_numpy(routes, place)
        if isinstance(mask, np.ndarray):
            mask = from_numpy(mask, place)
        _check_form(routes, self._routings, layers)
        *batch, self._length, _, self._top_k = self._shape = list(routes.shape)
        self._sequences = math.prod(batch)

        self._ids = to_device(routes, place).reshape([self._sequences, *self._shape[-3:]])
        self._mask = None if mask is None else to_device(self._checked_mask(mask), place)
        self._layers = self._moe_layers() if layers is None else list(map(int, layers))
        # Rows of zeros may be `pack`'s padding. If no mask is given here, each router checks them
        # against its own mask.
        self._has_zeros = self._refuse_wrong(range(len(routers)), self._mask, mask is None)

    def fits(self, tokens: int) -> bool:
        lengths = [self._length, self._length + 1] if self._mask is None else self._mask.shape[1:]
        return tokens in [self._sequences * length for length in lengths]

    def require_fit(self, router: int, tokens: int, sequences: int | None) -> None:
        """`sequences` is the size of the first axis of the router's tokens, if they have two."""
        if not self.fits(tokens):
            raise ValueError(
                f"routes have shape {self._shape}, but {self._names[router]} was given "
                f"{tokens} tokens: cut the routes exactly as the tokens are"
            )
        ours = self._sequences
        if sequences and 1 < ours != sequences > 1 and ours * sequences == tokens:
            raise ValueError(
                f"routes have shape {self._shape}, but {self._names[router]} was given tokens of "
                f"shape {[sequences, ours]}: swap the first two axes of the routes and the mask"
            )

    def for_call(
        self, router: int, tokens: int, sub_batch: SubBatch | None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """int64 ids `[tokens, k]`, with NO_ROUTE where there are none, and the routes' mask."""
        if sub_batch:
            whole = self.for_call(router, sub_batch.rows * sub_batch.length, None)
            return sub_batch.cut(whole[0]), sub_batch.cut(whole[1])
        if not self._sequences * self._length:
            ids = paddle.full([tokens, self._top_k], NO_ROUTE, "int64")
        else:
            ids = self._signed(self._ids[:, :, self._layers[router]]).astype("int64")
            if self._has_zeros:
                is_padding = (ids == 0).all(-1, keepdim=True).expand(ids.shape)
                ids = paddle.where(is_padding, paddle.full_like(ids, NO_ROUTE), ids)
            if tokens > self._sequences * self._length:
                last = paddle.full([self._sequences, 1, self._top_k], NO_ROUTE, "int64")
                ids = paddle.concat([ids, last], axis=1)
        real = paddle.ones([tokens], "bool")
        if self._mask is not None and tokens:
            real = self._mask.flatten()
        return ids.reshape([tokens, self._top_k]), real

    def require_zeros_masked(
        self, router: int, real: paddle.Tensor, sub_batch: SubBatch | None
    ) -> None:
        """Refuses rows of zeros, unless `real`, the router's own mask, marks them as padding."""
        if self._has_zeros:
            real = sub_batch.widen(real) if sub_batch else real
            self._refuse_wrong([router], real.reshape([self._sequences, -1]), spare_zeros=False)

    def _moe_layers(self) -> list[int]:
        """Rollout engines give rows for dense layers too, and leave them zero."""
        held, routers = self._shape[-2], len(self._names)
        if held == routers:
            return list(range(held))
        found: list[int] = []
        if self._sequences * self._length * held:
            has_route = (self._signed(self._ids) > 0).any(-1)
            if self._mask is not None:
                has_route &= self._mask[:, : self._length].unsqueeze(-1).expand(has_route.shape)
            found = np.flatnonzero(has_route.any([0, 1]).numpy()).tolist()
        if not found and held > routers:
            return list(range(routers))  # all is padding, or will be refused: any layers will do
        if len(found) != routers:
            raise ValueError(
                f"routes hold {held} layers, but the model has {routers} routers, and "
                f"{len(found)} layers are not all zeros. Say with layers= which are the model's, "
                "as on a pipeline stage"
            )
        return found

    def _checked_mask(self, mask: paddle.Tensor) -> paddle.Tensor:
        """`[sequences, length]`. It may cover a last token that the routes lack."""
        length = self._length
        length += isinstance(mask, paddle.Tensor) and mask.shape[-1:] == [length + 1]
        return as_mask(mask, [*self._shape[:-3], length]).reshape([self._sequences, length])

    def _signed(self, ids: paddle.Tensor) -> paddle.Tensor:
        if ids.dtype == paddle.int64:
            return ids
        has_marks = ids.dtype == paddle.uint8 and not any(map(_takes_255_alone, self._routings))
        ids = ids.astype("int32")
        if not has_marks:
            return ids
        is_marked = (ids == 255).all(-1, keepdim=True).expand(ids.shape)
        return paddle.where(is_marked, paddle.full_like(ids, NO_ROUTE), ids)

    def _refuse_wrong(
        self, routers: Sequence[int], real: paddle.Tensor | None, spare_zeros: bool
    ) -> bool:
        """Raises on invalid rows. `spare_zeros` allows rows of zeros; returns whether any exist."""
        if not self._sequences * self._length:
            return False
        layers = paddle.to_tensor([self._layers[n] for n in routers])
        ids = self._signed(paddle.gather(self._ids, layers, axis=2))
        wrong = _is_wrong(ids, [self._routings[n].num_experts for n in routers])
        if real is not None:
            wrong &= real[:, : self._length].unsqueeze(-1).expand(wrong.shape)
        if not wrong.any():
            return False
        if spare_zeros and not (wrong := wrong & (ids != 0).any(-1)).any():
            return True
        sequence, token, n = wrong.nonzero()[0].tolist()
        router, of_sequence = routers[n], f" of sequence {sequence}" * (self._sequences > 1)
        row = ids[sequence, token, n].tolist()
        raise ValueError(
            f"routes give token {token}{of_sequence} the experts {row} in layer "
            f"{self._layers[router]} ({self._names[router]}). They must be distinct ids "
            f"from 0 to {self._routings[router].num_experts - 1}, or all -1; padding needs a mask"
        )


def _is_wrong(ids: paddle.Tensor, num_experts: list[int]) -> paddle.Tensor:
    """`ids [..., routers, k]` -> `[..., routers]`: neither distinct experts nor all NO_ROUTE."""
    limits = paddle.to_tensor(num_experts, ids.dtype).unsqueeze(1)
    wrong = ((ids < 0) | (ids >= limits)).any(-1)
    for gap in range(1, ids.shape[-1]):
        wrong |= (ids[..., gap:] == ids[..., :-gap]).any(-1)
    return wrong & (ids != NO_ROUTE).any(-1)


def _check_form(
    routes: paddle.Tensor | np.ndarray, routings: Sequence[Routing], layers: Sequence[int] | None
) -> None:
    if not isinstance(routes, paddle.Tensor):
        kind = routes.dtype if isinstance(routes, np.ndarray) else type(routes).__name__
        raise ValueError(f"routes must be a tensor or a NumPy array of integers, not {kind}")
    if routes.dtype not in _MOST_EXPERTS:
        hint = "; Paddle reads NumPy's uint16 as bfloat16: pass the array itself" * (
            routes.dtype == paddle.bfloat16
        )
        raise ValueError(f"routes must be integers, not {routes.dtype}{hint}")
    experts, top_k = max(each.num_experts for each in routings), routings[0].top_k
    if experts > _MOST_EXPERTS[routes.dtype]:
        raise ValueError(f"routes are {routes.dtype}, in which ids of {experts} experts wrap")
    if routes.ndim < 3 or routes.shape[-1] != top_k:
        shape = list(routes.shape)
        raise ValueError(f"routes have shape {shape}, not [tokens, layers, top_k={top_k}]")
    held = routes.shape[-2]
    if layers is not None and (len(layers) != len(routings) or set(layers) - set(range(held))):
        raise ValueError(
            f"layers={list(layers)} must name one of the routes' {held} layers "
            f"for each of {len(routings)} routers"
        )
