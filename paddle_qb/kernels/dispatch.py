"""Checks a routed layer's tensors, and calls the native kernel or the plain ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from paddle_qb._compat import Place, empty, is_capturing_cuda_graph, same_place
from paddle_qb.kernels import fallback, proof
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.native import DTYPE_NAMES, NativeRouter, library_for, thread_count
from paddle_qb.kernels.plain import PlainRouter
from paddle_qb.kernels.routing import Routing, Weighting
from paddle_qb.kernels.tensor_checks import (
    MaskReader,
    check,
    check_counts,
    contiguous,
    readable,
    shape_of,
)

_KERNEL_FLOATS = tuple(DTYPE_NAMES)
_KERNEL_INTEGERS = (paddle.int64, paddle.int32)
_SHORT_INTEGERS = (paddle.int16, paddle.int8, paddle.uint8)


class _Path(NamedTuple):
    conditions: tuple[object, ...]
    place: Place
    router: NativeRouter | PlainRouter


class _Checked(NamedTuple):
    """Tensors that passed. One that is released, moved or cast in place gets another address."""

    tensors: Any
    addresses: object = None
    path: _Path | None = None
    rows: int = 0


class RouterKernel:
    """One routed layer's calls to the kernels, as csrc/qb.h defines them.

    A call on a few tokens is all host time, so the path, the bias and the counts are checked again
    only when they change.
    """

    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._bias_shapes = [routing.num_experts], [1, routing.num_experts]
        self._paths: dict[Callable[..., None], _Path] = {}  # the last one taken, for each proof
        self._bias = self._counts = self._control = _Checked(object())
        self.masks = MaskReader()

    def __reduce__(self) -> tuple[Any, ...]:
        return RouterKernel, (self._routing,)

    @property
    def routing(self) -> Routing:
        return self._routing

    def route(
        self,
        logits: paddle.Tensor,  # [..., E], of any float dtype and strides
        bias: paddle.Tensor,  # float32 [E] or [1, E]
        weighting: Weighting | None,  # None: the input holds scores, and no weights are made
        mask: paddle.Tensor | None = None,  # [...], true for a real token
        counts: Counts | None = None,  # added to in place
        row: int | None = None,  # of `counts.micro_batches`
        jitter_step: paddle.Tensor | None = None,  # int64 [1]
        spread_masked: bool = True,  # if false, masked tokens choose too, and are only not counted
        given: paddle.Tensor | None = None,  # [..., k], to weigh instead of choosing and counting
        control: ControlState | None = None,  # to count `counts.control` too
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Differentiable float32 weights and int64 indices, both `[..., k]`."""
        routing, shape = self._routing, shape_of("scores", logits)
        *leading, experts = shape or [0]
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
            mask = self.masks.as_booleans(mask, leading)
        if 0 in leading:
            return _no_tokens(logits, leading, routing.top_k)

        path = self._path(proof.prove_route, dtype, weighting, place)
        known = self._bias
        if not (
            known.tensors is bias
            and known.addresses == bias.data_ptr()
            and known.path is path
            and bias.dtype is paddle.float32  # A second cast may get the first address back.
        ):
            bias = self._readable_bias(bias, path)
        if mask is not None:
            mask = readable(mask, place)
        if jitter_step is not None:
            check("jitter_step", jitter_step, paddle.int64, [1])
            jitter_step = readable(jitter_step, place)
        if given is not None:
            given, counts = _as_indices("given", given, (paddle.int64,)), None
            check("given", given, paddle.int64, [*leading, routing.top_k])
            given = readable(given, place)
        if counts is not None:
            self._check_counts(counts, row, path)
            control = control and self._readable_control(control, path)
        return path.router.route(
            contiguous(logits), bias, mask, counts, row, jitter_step, spread_masked, given, control
        )

    def count(
        self, indices: paddle.Tensor, mask: paddle.Tensor | None, counts: Counts, row: int | None
    ) -> None:
        """Adds `indices [..., any k]` to the load, but for masked rows and ids of no expert."""
        indices = _as_indices("indices", indices, _KERNEL_INTEGERS)
        shape, place = indices.shape, indices.place
        if not shape:
            raise ValueError("indices must have shape [..., top_k], not []")
        if mask is not None:
            mask = self.masks.as_booleans(mask, shape[:-1])
        if 0 in shape:
            return
        path = self._path(proof.prove_count, paddle.float32, None, place)
        self._check_counts(counts, row, path)
        path.router.count(
            contiguous(indices), mask if mask is None else readable(mask, place), counts, row
        )

    def _path(
        self,
        prove: Callable[..., None],
        dtype: paddle.dtype,
        weighting: Weighting | None,
        place: Place,
    ) -> _Path:
        conditions, path = (dtype, weighting, fallback.raw_switch()), self._paths.get(prove)
        if path and path.conditions == conditions and same_place(path.place, place):
            return path
        routing = self._routing
        if _why_plain(prove, routing, weighting, dtype, place):
            path = _Path(conditions, place, PlainRouter(routing, weighting))
        else:
            path = _Path(conditions, place, NativeRouter(routing, weighting, dtype, place))
        if not is_capturing_cuda_graph():  # or the proof is still to come
            self._paths[prove] = path
        return path

    def _readable_bias(self, bias: paddle.Tensor, path: _Path) -> paddle.Tensor:
        check("bias", bias, paddle.float32, *self._bias_shapes)
        bias = readable(bias, path.place)  # If this copies, the next call checks again.
        self._bias = _Checked(bias, bias.data_ptr(), path)
        return bias

    def _readable_control(self, control: ControlState, path: _Path) -> ControlState:
        steps, gain, drift = control
        known = self._control
        addresses = steps.data_ptr(), gain.data_ptr(), drift.data_ptr()
        if known.addresses == addresses and known.path is path:
            return known.tensors
        check("steps", steps, paddle.int64, [1])
        check("gain", gain, paddle.float32, [1])
        check("drift", drift, paddle.float32, [self._routing.num_experts])
        control = ControlState(*(readable(each, path.place) for each in control))
        # If that made a copy, the next call checks again.
        self._control = _Checked(control, tuple(each.data_ptr() for each in control), path)
        return control

    def _check_counts(self, counts: Counts, row: int | None, path: _Path) -> None:
        addresses, known = [each.data_ptr() for each in counts if each is not None], self._counts
        if not (known.tensors is counts and known.addresses == addresses and known.path is path):
            check_counts(counts, self._routing, path.place)
            self._counts = known = _Checked(counts, addresses, path, counts.micro_batches.shape[0])
        if row is not None and not 0 <= row < known.rows:
            raise ValueError(f"row={row}, but micro_batches has {known.rows} rows")


def describe(
    routing: Routing, dtype: paddle.dtype | str, place: Place, weighting: Weighting | None = None
) -> str:
    """Which kernel routes such scores, in a few words. This runs its first-use check."""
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
