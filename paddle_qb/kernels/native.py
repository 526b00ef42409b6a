"""Calls the compiled kernels on Paddle's tensors."""

from __future__ import annotations

import ctypes
import functools
import os
from math import prod

import paddle

from paddle_qb._compat import (
    Place,
    as_dtype,
    as_function_of,
    current_stream,
    empty,
    is_last_backward,
    unwritten_floats,
)
from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import (
    BackwardArgs,
    CountArgs,
    KernelError,
    Library,
    RouteArgs,
    saved_words,
)
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.routing import Routing, Weighting
from paddle_qb.kernels.tensor_checks import check, readable

DTYPE_NAMES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}
_DEFAULT_THREADS_AT_MOST = 8
_TILE_TOKENS = 128  # Threads take this many at a time.
_copy_of_args = RouteArgs.from_buffer_copy
_HOW_TO_GET_A_COMPILER = {
    "cpu": "install g++ or clang++",
    "cuda": "put a CUDA toolkit's nvcc on PATH, no newer than the driver supports",
}


def library_for(place: Place) -> Library:
    if place.is_cpu_place():
        return _load("cpu")
    if place.is_gpu_place() and not paddle.is_compiled_with_rocm():
        return _load("cuda")
    raise KernelError(f"there is no kernel for {place}")


class NativeRouter:
    """One kind of call on one device. Its tensors must be checked, contiguous and on that device.

    It keeps the kernel's arguments, with the addresses of the `counts` and the `control` in them.
    """

    def __init__(
        self,
        routing: Routing,
        weighting: Weighting | None,
        dtype: paddle.dtype,
        place: Place,
        counts: Counts | None = None,
        control: ControlState | None = None,
    ) -> None:
        self.routing, self.weighting, self.dtype, self.place = routing, weighting, dtype, place
        self.uses_whole_row = bool(weighting and weighting.uses_whole_row)
        self._library = library_for(place)
        self._gpu = None if place.is_cpu_place() else place.gpu_device_id()
        # The kernel holds their addresses, so they must stay alive.
        self._counts, self._control = counts, control
        kept = counts._asdict() if counts else {}
        kept |= control._asdict() if control else {"control": None}
        addresses = {name: each.data_ptr() for name, each in kept.items() if each is not None}
        self._first_row = addresses.pop("micro_batches", None)
        self._row_bytes = 4 * routing.num_experts
        self._args = RouteArgs.of(routing, DTYPE_NAMES[dtype], weighting, **addresses)

    def route(
        self,
        logits: paddle.Tensor,
        bias: paddle.Tensor,
        mask: paddle.Tensor | None = None,
        row: int | None = None,
        jitter_step: paddle.Tensor | None = None,
        spread_masked: bool = True,
        given: paddle.Tensor | None = None,
        saved: paddle.Tensor | None = None,  # from `empty_saved`, to call `backward` by hand
    ) -> tuple[paddle.Tensor | None, paddle.Tensor]:
        """Like `RouterKernel.route`, but the weights are None if there is no weighting."""
        shape, place, args = logits.shape, self.place, _copy_of_args(self._args)
        args.tokens = tokens = prod(shape) // shape[-1]
        args.scores, args.bias = logits.data_ptr(), bias.data_ptr()
        shape[-1] = self.routing.top_k
        if given is None:
            indices = empty(shape, paddle.int64, place)
        else:
            indices, args.is_given = given, True
        args.indices = indices.data_ptr()
        if mask is not None:
            args.mask, args.routes_masked = mask.data_ptr(), not spread_masked
        if jitter_step is not None:
            args.jitter_step = jitter_step.data_ptr()
        weights, needs_grad = None, False
        if self.weighting:
            weights = unwritten_floats(shape, place)
            args.weights = weights.data_ptr()
            if needs_grad := not logits.stop_gradient and paddle.is_grad_enabled():
                saved = self.empty_saved(shape[:-1])
            if saved is not None:
                args.saved = saved.data_ptr()
        if self._first_row:
            if row is not None:
                args.micro_batch = self._first_row + row * self._row_bytes
            if self._gpu is not None:
                # Paddle reuses memory in stream order, so this may be freed before the kernel runs.
                workspace = empty([self._library.workspace_bytes(args)], paddle.uint8, place)
                args.workspace = workspace.data_ptr()
        self._launch("qb_route", args, tokens)
        if needs_grad:
            weights = as_function_of(logits, weights, _Backward(self, logits, saved))
        return weights, indices

    def empty_saved(self, leading: list[int]) -> paddle.Tensor:
        return empty([*leading, saved_words(self.routing.top_k)], paddle.int32, self.place)

    def backward(
        self, weights_grad: paddle.Tensor, saved: paddle.Tensor, logits: paddle.Tensor | None
    ) -> paddle.Tensor:
        """Returns the logits' float32 gradient. `logits` is only needed if `uses_whole_row`."""
        *leading, top_k = weights_grad.shape
        gradient = unwritten_floats([*leading, self.routing.num_experts], self.place)
        args = BackwardArgs(
            logits=None if logits is None else logits.data_ptr(),
            saved=saved.data_ptr(),
            weights_grad=weights_grad.data_ptr(),
            logits_grad=gradient.data_ptr(),
            tokens=prod(leading),
            experts=self.routing.num_experts,
            top_k=top_k,
            dtype=self._args.dtype,
        )
        self._launch("qb_route_backward", args, args.tokens)
        return gradient

    def count(
        self,
        indices: paddle.Tensor,
        mask: paddle.Tensor | None,
        row: int | None,
        *,
        padding: bool = False,
    ) -> None:
        shape, args = indices.shape, CountArgs()
        args.indices, args.index_bytes = indices.data_ptr(), indices.element_size()
        args.tokens, args.top_k = prod(shape[:-1]), shape[-1]
        args.experts, args.load = self.routing.num_experts, self._args.load
        if mask is not None:
            args.mask = mask.data_ptr()
        if row is not None:
            args.micro_batch = self._first_row + row * self._row_bytes
        if padding:
            args.load, args.micro_batch, args.counts_masked = args.micro_batch, None, True
        self._launch("qb_count", args)

    def _launch(self, export: str, args: ctypes.Structure, tokens: int = 0) -> None:
        """`tokens` is the amount of work, which decides whether the CPU uses several threads."""
        if self._gpu is not None:
            args.device, args.stream = self._gpu, current_stream(self._gpu)
        elif tokens > _TILE_TOKENS:
            args.threads = thread_count()
        self._library.call(export, args)


class _Backward:
    """Computes the logits' gradient from the weights' gradient. A retained graph may repeat it.

    This hook lives as long as any tensor of the graph does, such as a running sum of losses. So
    it frees its tensors in the last backward pass, as Paddle's own ops do.
    """

    __slots__ = ("_logits", "_router", "_saved", "_version")

    def __init__(self, router: NativeRouter, logits: paddle.Tensor, saved: paddle.Tensor) -> None:
        self._router = router
        self._saved: paddle.Tensor | None = saved
        self._logits: paddle.Tensor | None = None
        if router.uses_whole_row:
            self._logits, self._version = logits.detach(), logits.inplace_version

    def __call__(self, weights_grad: paddle.Tensor) -> paddle.Tensor:
        if not weights_grad.is_leaf:
            raise ValueError("the router has no second derivative, which create_graph=True needs")
        router, logits, saved = self._router, self._logits, self._saved
        if saved is None:
            raise ValueError(
                "an earlier backward pass has freed what the router saved for its gradient: "
                "pass retain_graph=True to that pass"
            )
        if is_last_backward():
            self._logits = self._saved = None
        leading = saved.shape[:-1]
        if logits is not None:
            check(
                "the router's input", logits, router.dtype, [*leading, router.routing.num_experts]
            )
            if logits.inplace_version != self._version:
                raise ValueError(
                    "the logits were changed in place, but softmax's gradient needs them"
                )
            logits = readable(logits, router.place)
        weights_grad = as_dtype(weights_grad, paddle.float32)
        check(
            "the weights' gradient", weights_grad, paddle.float32, [*leading, router.routing.top_k]
        )
        gradient = router.backward(readable(weights_grad, router.place), saved, logits)
        return as_dtype(gradient, router.dtype)


def thread_count() -> int:
    """PADDLE_QB_THREADS, or this rank's share of the cores. Paddle sets OMP_NUM_THREADS to 1."""
    return _thread_count(os.environ.get("PADDLE_QB_THREADS", ""))


@functools.cache
def _thread_count(setting: str) -> int:
    if setting:
        if not (setting.isdecimal() and len(setting) < 5 and int(setting) > 0):
            raise ValueError(f"PADDLE_QB_THREADS must be from 1 to 9999, not {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("PADDLE_LOCAL_SIZE") or 1)
    return max(1, min(share, _DEFAULT_THREADS_AT_MOST))


@functools.cache
def _load(device: str) -> Library:
    path = toolchain.library_path(device)
    if not path.exists():
        cause = toolchain.build_record(device).get("error", "it is missing")
        raise KernelError(
            f"the {device.upper()} kernel was not built ({cause}); to get it, "
            f"{_HOW_TO_GET_A_COMPILER[device]}, and run `{toolchain.REBUILD_COMMAND}`"
        )
    return Library(path)
