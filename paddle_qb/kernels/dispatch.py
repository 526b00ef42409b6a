"""Checks a routed layer's tensors, and calls the native kernel or the plain ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb._compat import Place, empty, is_capturing_cuda_graph, same_place
from paddle_qb.kernels import fallback, self_test
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.native import DTYPE_NAMES, NativeRouter, library_for, thread_count
from paddle_qb.kernels.plain import PlainRouter
from paddle_qb.kernels.routing import Routing, Weighting
from paddle_qb.kernels.tensor_checks import (
    MaskReader,
    check,
    check_control,
    check_counts,
    contiguous,
    readable,
    shape_of,
)

# Dtypes are compared by identity, which is five times as fast as `==`.
_KERNEL_FLOATS = set(map(id, DTYPE_NAMES))
_KERNEL_INTEGERS = (paddle.int64, paddle.int32)
_SHORT_INTEGERS = (paddle.int16, paddle.int8, paddle.uint8)
_address, _FLOAT32 = paddle.Tensor.data_ptr, paddle.float32


class _Prepared:
    """One kind of call, for a layer's tensors that have passed their checks."""

    def __init__(
        self,
        router: NativeRouter | PlainRouter,
        conditions: tuple[object, ...] | None,  # None: prepare the next call again
        place: Place,
        counts: Counts | None,
        control: ControlState | None,
    ) -> None:
        self.router = router
        self.rows = len(counts.micro_batches) if counts else 0
        self.bias: Any = self  # No bias has been checked yet.
        self.bias_at = 0
        self._conditions, self._place = conditions, place
        self._counts, self._control = counts, control
        self._tensors = [each for each in (*(counts or ()), *(control or ())) if each is not None]
        self._addresses = list(map(_address, self._tensors))

    def holds(
        self,
        conditions: tuple[object, ...],
        place: Place,
        counts: Counts | None,
        control: ControlState | None,
    ) -> bool:
        """Whether this prepared call is still valid.

        A tensor that is released, moved or cast in place gets another address.
        """
        return (
            counts is self._counts
            and control is self._control
            and conditions == self._conditions
            and [*map(_address, self._tensors)] == self._addresses
            and same_place(place, self._place)
        )


class RouterKernel:
    """One routed layer's calls to the kernels, as csrc/qb.h defines them.

    A kernel sees only addresses, and would crash on a wrong one, so every tensor is checked here.
    On a few tokens, the time of a call is almost all Python time. So only the batch's tensors are
    checked in each call. The layer's tensors are checked when a call is prepared, which happens
    again whenever they change.
    """

    def __init__(self, routing: Routing, any_mask_shape: bool = False) -> None:
        self.routing = routing
        self.masks = MaskReader(any_shape=any_mask_shape)
        # Calls that count alternate with calls that do not, so each kind is cached separately.
        self._prepared: dict[str, _Prepared] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RouterKernel, (self.routing, self.masks.any_shape)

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
        routing, shape = self.routing, shape_of("scores", logits)
        if not shape or shape[-1] != routing.num_experts:
            raise ValueError(
                f"scores have shape {list(shape)}, but num_experts={routing.num_experts}"
            )
        dtype, place = logits.dtype, logits.place
        if id(dtype) not in _KERNEL_FLOATS and dtype not in DTYPE_NAMES:
            if dtype != paddle.float64:
                raise ValueError(f"scores must be floating point, not {dtype}")
            logits, dtype = logits.astype("float32"), paddle.float32
        if not logits.is_contiguous():
            logits = contiguous(logits)
        if mask is not None:
            mask = readable(self.masks.as_booleans(mask, shape[:-1]), place)
        if 0 in shape:
            return _no_tokens(logits, shape[:-1], routing.top_k)
        if jitter_step is not None:
            check("jitter_step", jitter_step, paddle.int64, [1])
            jitter_step = readable(jitter_step, place)
        if given is not None:
            given, counts = _as_indices("given", given, (paddle.int64,)), None
            check("given", given, paddle.int64, [*shape[:-1], routing.top_k])
            given = readable(given, place)

        kind = "route" if counts is None else "route and count"
        conditions = dtype, weighting, fallback.raw_switch()
        call = self._prepared.get(kind)
        if not (call and call.holds(conditions, place, counts, control)):
            call = self._prepare(kind, weighting, dtype, place, counts, control, conditions)
        # A tensor that is cast in place and back again may get its first address.
        if not (bias is call.bias and _address(bias) == call.bias_at and bias.dtype is _FLOAT32):
            experts = routing.num_experts
            check("bias", bias, paddle.float32, [experts], [1, experts])
            call.bias = bias = readable(bias, place)  # If this copies, the next call checks again.
            call.bias_at = _address(bias)
        if row is not None and counts is not None and not 0 <= row < call.rows:
            raise _no_such_row(row, call)
        return call.router.route(logits, bias, mask, row, jitter_step, spread_masked, given)

    def count(
        self,
        indices: paddle.Tensor,  # [..., any k]; ids of no expert are left out
        mask: paddle.Tensor | None,
        counts: Counts,
        row: int | None,
        *,
        padding: bool = False,
    ) -> None:
        """Adds real tokens to the load and to `row`.

        With `padding`, it adds the masked tokens instead, and only to `row`.
        """
        assert not padding or (mask is not None and row is not None)
        indices = _as_indices("indices", indices, _KERNEL_INTEGERS)
        shape, place = indices.shape, indices.place
        if not shape:
            raise ValueError("indices must have shape [..., top_k], not []")
        if mask is not None:
            mask = readable(self.masks.as_booleans(mask, shape[:-1]), place)
        if 0 in shape:
            return
        conditions, call = (fallback.raw_switch(),), self._prepared.get("count")
        if not (call and call.holds(conditions, place, counts, None)):
            call = self._prepare("count", None, paddle.float32, place, counts, None, conditions)
        if row is not None and not 0 <= row < call.rows:
            raise _no_such_row(row, call)
        call.router.count(contiguous(indices), mask, row, padding=padding)

    def _prepare(
        self,
        kind: str,
        weighting: Weighting | None,
        dtype: paddle.dtype,
        place: Place,
        counts: Counts | None,
        control: ControlState | None,
        conditions: tuple[object, ...] | None,
    ) -> _Prepared:
        """Checks the layer's tensors, and chooses between the kernel and plain ops."""
        routing = self.routing
        if counts is not None:
            check_counts(counts, routing, place)
        if control is not None:
            check_control(control, routing)
            moved = ControlState(*(readable(each, place) for each in control))
            if not all(map(operator.is_, moved, control)):
                control = moved  # The next call will not match this copy, and so copies again.
        test = self_test.check_count if kind == "count" else self_test.check_route
        router: NativeRouter | PlainRouter
        if _why_plain(test, routing, weighting, dtype, place):
            router = PlainRouter(routing, weighting, counts, control)
        else:
            router = NativeRouter(routing, weighting, dtype, place, counts, control)
        if is_capturing_cuda_graph():  # The kernel's self-test may not have run yet.
            conditions = None
        call = self._prepared[kind] = _Prepared(router, conditions, place, counts, control)
        return call


def _no_such_row(row: int, call: _Prepared) -> ValueError:
    return ValueError(f"row={row}, but micro_batches has {call.rows} rows")


def describe(
    routing: Routing, dtype: paddle.dtype | str, place: Place, weighting: Weighting | None = None
) -> str:
    """Says in a few words which kernel routes such scores. This runs the kernel's self-test."""
    place = paddle.to_tensor(0, place=place).place  # the same type, however `place` was given
    by_name = {name: each for each, name in DTYPE_NAMES.items()}
    dtype = dtype if dtype in DTYPE_NAMES else by_name.get(dtype, paddle.float32)
    if reason := _why_plain(self_test.check_route, routing, weighting, dtype, place):
        return f"plain ops ({reason})"
    if not place.is_cpu_place():
        return "native CUDA"
    best, threads = library_for(place).instruction_sets()[-1], thread_count()
    return f"native CPU ({best}, {'1 thread' if threads == 1 else f'up to {threads} threads'})"


def _why_plain(
    test: Callable[..., None],
    routing: Routing,
    weighting: Weighting | None,
    dtype: paddle.dtype,
    place: Place,
) -> str | None:
    run_test = functools.partial(test, routing, weighting, dtype, place)
    return fallback.why_plain((test, routing, weighting, dtype), place, run_test)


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
    """The weights stay in the graph, because other ranks wait for this rank's gate gradient."""
    weights = logits[..., :top_k].astype("float32")
    return weights, empty([*leading, top_k], paddle.int64, logits.place)
