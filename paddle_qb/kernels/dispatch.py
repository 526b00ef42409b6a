"""A routed layer's way into the kernels: checks the tensors, and takes the native or plain path."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from paddle_qb._compat import Place, empty, is_capturing_cuda_graph, same_place
from paddle_qb.kernels import fallback, proof
from paddle_qb.kernels.checks import as_mask, check, check_counts, contiguous, readable, shape_of
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.native import DTYPE_NAMES, NativeRouter, library_for, thread_count
from paddle_qb.kernels.plain import PlainRouter
from paddle_qb.kernels.routing import Routing, Weighting

_KERNEL_FLOATS = tuple(DTYPE_NAMES)
_KERNEL_INTEGERS = (paddle.int64, paddle.int32)
_SHORT_INTEGERS = (paddle.int16, paddle.int8, paddle.uint8)


class _Path(NamedTuple):
    conditions: tuple[object, ...]
    place: Place
    router: NativeRouter | PlainRouter


class _CheckedCounts(NamedTuple):
    counts: Counts
    addresses: list[int]
    rows: int
    place: Place


class RouterKernel:
    """One routed layer's calls to the kernels, as csrc/qb.h defines them.

    A call on a few tokens is all host time, so the path and the counts are checked again only when
    they change.
    """

    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._bias_shapes = [routing.num_experts], [1, routing.num_experts]
        self._paths: dict[Callable[..., None], _Path] = {}  # the last one taken, for each proof
        self._checked: _CheckedCounts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RouterKernel, (self._routing,)

    @property
    def routing(self) -> Routing:
        return self._routing

    def select(
        self,
        scores: paddle.Tensor,
        bias: paddle.Tensor,
        mask: paddle.Tensor | None = None,
        counts: Counts | None = None,
        row: int | None = None,
        jitter_step: paddle.Tensor | None = None,
        spread_masked: bool = True,
    ) -> paddle.Tensor:
        """`route` for scores that need no weights: the indices alone."""
        return self.route(scores, bias, None, mask, counts, row, jitter_step, spread_masked)[1]

    def route(
        self,
        logits: paddle.Tensor,  # [..., E], of any float dtype and strides
        bias: paddle.Tensor,  # float32 [E] or [1, E]
        weighting: Weighting | None,
        mask: paddle.Tensor | None = None,  # [...], true for a real token
        counts: Counts | None = None,  # added to in place
        row: int | None = None,  # of `counts.micro_batches`
        jitter_step: paddle.Tensor | None = None,  # int64 [1]
        spread_masked: bool = True,  # if false, masked tokens choose too, and are only not counted
        given: paddle.Tensor | None = None,  # [..., k], to weigh instead of choosing and counting
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Differentiable float32 weights and int64 indices, both `[..., k]`."""
        routing, shape = self._routing, shape_of("scores", logits)
        *leading, experts = shape or [None]
        if experts != routing.num_experts:
            raise ValueError(
                f"scores have shape {list(shape)}, but num_experts={routing.num_experts}"
            )
        dtype, place = logits.dtype, logits.place
        if dtype not in _KERNEL_FLOATS:
            if dtype != paddle.float64:
                raise ValueError(f"scores must be floating point, not {dtype}")
            logits, dtype = logits.astype("float32"), paddle.float32
        if mask is not None:
            mask = as_mask(mask, leading)
        if 0 in leading:
            return _no_tokens(logits, leading, routing.top_k)

        check("bias", bias, paddle.float32, *self._bias_shapes)
        if mask is not None:
            mask = readable(mask, place)
        if jitter_step is not None:
            check("jitter_step", jitter_step, paddle.int64, [1])
            jitter_step = readable(jitter_step, place)
        if given is not None:
            given, counts = _as_indices("given", given, (paddle.int64,)), None
            check("given", given, paddle.int64, [*leading, routing.top_k])
            given = readable(given, place)
        router = self._router(proof.prove_route, dtype, weighting, place)
        if counts is not None:
            self._check_counts(counts, row, place)
        logits, bias = contiguous(logits), readable(bias, place)
        return router.route(logits, bias, mask, counts, row, jitter_step, spread_masked, given)

    def count(
        self, indices: paddle.Tensor, mask: paddle.Tensor | None, counts: Counts, row: int | None
    ) -> None:
        """Adds `indices [..., any k]` to the load, but for masked rows and ids of no expert."""
        indices = _as_indices("indices", indices, _KERNEL_INTEGERS)
        shape, place = indices.shape, indices.place
        if not shape:
            raise ValueError("indices must have shape [..., top_k], not []")
        if mask is not None:
            mask = as_mask(mask, shape[:-1])
        if 0 in shape:
            return
        router = self._router(proof.prove_count, paddle.float32, None, place)
        self._check_counts(counts, row, place)
        router.count(
            contiguous(indices), mask if mask is None else readable(mask, place), counts, row
        )

    def _router(
        self,
        prove: Callable[..., None],
        dtype: paddle.dtype,
        weighting: Weighting | None,
        place: Place,
    ) -> NativeRouter | PlainRouter:
        conditions, path = (
            (dtype, weighting, os.environ.get(fallback.SWITCH)),
            self._paths.get(prove),
        )
        if path and path.conditions == conditions and same_place(path.place, place):
            return path.router
        routing = self._routing
        if _why_plain(prove, routing, weighting, dtype, place):
            path = _Path(conditions, place, PlainRouter(routing, weighting))
        else:
            path = _Path(conditions, place, NativeRouter(routing, weighting, dtype, place))
        if not is_capturing_cuda_graph():  # or the proof is still to come
            self._paths[prove] = path
        return path.router

    def _check_counts(self, counts: Counts, row: int | None, place: Place) -> None:
        # A tensor that was released, moved or cast in place has another address.
        addresses = [each.data_ptr() for each in counts if each is not None]
        last = self._checked
        is_known = last and last.counts is counts and last.addresses == addresses
        if not (last and is_known and same_place(last.place, place)):
            check_counts(counts, self._routing, place)
            last = _CheckedCounts(counts, addresses, counts.micro_batches.shape[0], place)
            self._checked = last
        if row is not None and not 0 <= row < last.rows:
            raise ValueError(f"row={row}, but micro_batches has {last.rows} rows")


def describe(
    routing: Routing, dtype: paddle.dtype | str, place: Place, weighting: Weighting | None = None
) -> str:
    """Which kernel routes such scores, in a few words. It has proved itself when this returns."""
    place = paddle.to_tensor(0, place=place).place  # of one type, however `place` was spelt
    by_name = {name: each for each, name in DTYPE_NAMES.items()}
    dtype = dtype if dtype in DTYPE_NAMES else by_name.get(dtype, paddle.float32)
    if reason := _why_plain(proof.prove_route, routing, weighting, dtype, place):
        return f"plain ops ({reason})"
    if not place.is_cpu_place():
        return "native CUDA"
    best, threads = library_for(place).instruction_sets()[-1], thread_count()
    return f"native CPU ({best}, {'1 thread' if threads == 1 else f'up to {threads} threads'})"


def _why_plain(
    prove: Callable[..., None],
    routing: Routing,
    weighting: Weighting | None,
    dtype: paddle.dtype,
    place: Place,
) -> str | None:
    proved = functools.partial(prove, routing, weighting, dtype, place)
    return fallback.why_plain((prove, routing, weighting, dtype), place, proved)


def _as_indices(
    name: str, indices: paddle.Tensor, usable: tuple[paddle.dtype, ...]
) -> paddle.Tensor:
    shape_of(name, indices)
    if indices.dtype in usable:
        return indices
    if indices.dtype not in _KERNEL_INTEGERS + _SHORT_INTEGERS:
        raise ValueError(f"{name} must be integers, not {indices.dtype}")
    return indices.astype("int64")


def _no_tokens(
    logits: paddle.Tensor, leading: list[int], top_k: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The weights stay in the graph, as other ranks wait for this one's gradient of the gate."""
    weights = logits[..., :top_k].astype("float32")
    return weights, empty([*leading, top_k], paddle.int64, logits.place)
