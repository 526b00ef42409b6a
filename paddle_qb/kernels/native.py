"""Calls the compiled kernels on Paddle's tensors."""

from __future__ import annotations

import functools
import math
import os
import weakref
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_qb._compat import Place, current_stream, empty, on_gradient, unwritten_floats
from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import (
    BackwardArgs,
    CountArgs,
    KernelError,
    Library,
    RouteArgs,
    saved_words,
)
from paddle_qb.kernels.checks import check, readable
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing, Weighting

DTYPE_NAMES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}
_DEFAULT_THREADS_AT_MOST = 8
_TILE_TOKENS = 128  # Threads take this many at a time.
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
    """One kind of call on one device. Its tensors must be checked, contiguous and there."""

    def __init__(
        self, routing: Routing, weighting: Weighting | None, dtype: paddle.dtype, place: Place
    ) -> None:
        self.routing, self.weighting, self.dtype, self.place = routing, weighting, dtype, place
        self.uses_whole_row = bool(weighting and weighting.uses_whole_row)
        self._library = library_for(place)
        self._gpu = None if place.is_cpu_place() else place.gpu_device_id()
        self._args = RouteArgs.of(routing, DTYPE_NAMES[dtype], weighting)

    def route(
        self,
        logits: paddle.Tensor,
        bias: paddle.Tensor,
        mask: paddle.Tensor | None = None,
        counts: Counts | None = None,
        row: int | None = None,
        jitter_step: paddle.Tensor | None = None,
        spread_masked: bool = True,
        given: paddle.Tensor | None = None,
        saved: paddle.Tensor | None = None,  # from `empty_saved`, to call `backward` by hand
    ) -> tuple[paddle.Tensor | None, paddle.Tensor]:
        """As `RouterKernel.route`; no weights without a weighting."""
        *leading, _ = logits.shape
        shape, place = [*leading, self.routing.top_k], self.place
        args = RouteArgs.from_buffer_copy(self._args)  # Two threads may be here at once.
        args.tokens, args.scores, args.bias = math.prod(leading), logits.data_ptr(), bias.data_ptr()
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
                saved = self.empty_saved(leading)
            if saved is not None:
                args.saved = saved.data_ptr()
        if counts is not None:
            self._set_loads(args, counts, row)
            args.bad_rows = counts.bad_rows.data_ptr()
            if counts.histogram is not None:
                args.histogram = counts.histogram.data_ptr()
            if self._gpu is not None:
                # Paddle reuses memory in stream order, so this may be freed before the kernel runs.
                workspace = empty([self._library.workspace_bytes(args)], paddle.uint8, place)
                args.workspace = workspace.data_ptr()
        self._launch("qb_route", args)
        if needs_grad:
            weights = _differentiable(logits, _Forward(self, weights, saved))
        return weights, indices

    def empty_saved(self, leading: list[int]) -> paddle.Tensor:
        return empty([*leading, saved_words(self.routing.top_k)], paddle.int32, self.place)

    def backward(
        self, weights_grad: paddle.Tensor, saved: paddle.Tensor, logits: paddle.Tensor | None
    ) -> paddle.Tensor:
        """The float32 gradient of the logits, which are needed if `uses_whole_row`."""
        *leading, top_k = weights_grad.shape
        gradient = unwritten_floats([*leading, self.routing.num_experts], self.place)
        args = BackwardArgs(
            logits=None if logits is None else logits.data_ptr(),
            saved=saved.data_ptr(),
            weights_grad=weights_grad.data_ptr(),
            logits_grad=gradient.data_ptr(),
            tokens=math.prod(leading),
            experts=self.routing.num_experts,
            top_k=top_k,
            dtype=self._args.dtype,
        )
        self._launch("qb_route_backward", args)
        return gradient

    def count(
        self, indices: paddle.Tensor, mask: paddle.Tensor | None, counts: Counts, row: int | None
    ) -> None:
        *leading, top_k = indices.shape
        args = CountArgs(
            indices=indices.data_ptr(),
            mask=None if mask is None else mask.data_ptr(),
            tokens=math.prod(leading),
            experts=self.routing.num_experts,
            top_k=top_k,
            index_bytes=indices.element_size(),
        )
        self._set_loads(args, counts, row)
        self._launch("qb_count", args)

    def _set_loads(self, args: RouteArgs | CountArgs, counts: Counts, row: int | None) -> None:
        args.load = counts.load.data_ptr()
        if row is not None:
            args.micro_batch = counts.micro_batches.data_ptr() + 4 * int(row) * args.experts

    def _launch(self, export: str, args: RouteArgs | BackwardArgs | CountArgs) -> None:
        if self._gpu is not None:
            args.device, args.stream = self._gpu, current_stream(self._gpu)
        elif args.tokens > _TILE_TOKENS and not isinstance(args, CountArgs):
            args.threads = thread_count()
        self._library.call(export, args)


@dataclass(slots=True)
class _Forward:
    """Not a tuple, whose tensors PyLayer would take for inputs."""

    router: NativeRouter
    weights: paddle.Tensor
    saved: paddle.Tensor
    context: Any = None  # a weak reference to the PyLayer's


def _differentiable(logits: paddle.Tensor, done: _Forward) -> paddle.Tensor:
    weights = _Differentiable.apply(logits, done)
    on_gradient(weights, functools.partial(_refuse_second_backward, done.context))
    return weights


def _refuse_second_backward(context: weakref.ref[Any], _gradient: paddle.Tensor) -> None:
    """Paddle frees a PyLayer's context even under `retain_graph`, and would crash without it."""
    if context() is None:
        raise ValueError(
            "backward() has already passed through this call of the router, and Paddle cannot run "
            "a PyLayer's twice: add the losses and call it once, or set PADDLE_QB_KERNEL=plain"
        )


class _Differentiable(paddle.autograd.PyLayer):
    """Puts weights that the kernel has already written into the graph."""

    @staticmethod
    def forward(context: Any, logits: paddle.Tensor, done: _Forward) -> paddle.Tensor:
        context.router, context.shape = done.router, logits.shape
        done.context = weakref.ref(context)
        if done.router.uses_whole_row:
            context.logits, context.version = weakref.ref(logits), logits.inplace_version
            context.save_for_backward(done.saved, logits)
        else:
            context.save_for_backward(done.saved)
        return done.weights

    @staticmethod
    def backward(context: Any, weights_grad: paddle.Tensor) -> paddle.Tensor:
        if paddle.is_grad_enabled():
            raise ValueError("the router has no second derivative, which create_graph=True needs")
        router, (saved, *kept) = context.router, context.saved_tensor()
        top_k, experts = router.routing.top_k, router.routing.num_experts
        # Unlike Paddle's own ops, a PyLayer does not check this.
        if kept and kept[0] is context.logits() and kept[0].inplace_version != context.version:
            raise ValueError("the logits were changed in place, but softmax's gradient needs them")

        # Hooks may have offloaded, released or cast any of them since the forward pass.
        def restored(name: str, tensor: paddle.Tensor, dtype: paddle.dtype, size: int) -> Any:
            check(name, tensor, dtype, [*context.shape[:-1], size])
            return readable(tensor, router.place)

        gradient = router.backward(
            restored(
                "the weights' gradient", weights_grad.astype("float32"), paddle.float32, top_k
            ),
            restored("what the router saved", saved, paddle.int32, saved_words(top_k)),
            restored("the router's input", kept[0], router.dtype, experts) if kept else None,
        )
        return gradient.astype(router.dtype)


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
