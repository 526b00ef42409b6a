"""The end of a step in three calls of the native library, however many layers there are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_qb._compat import Place, current_stream, empty, holds_memory, same_place, to_device
from paddle_qb.balance.update.batch import Batch, Kind, LayerInputs, Outputs
from paddle_qb.kernels.native import library_for
from paddle_qb.kernels.update_abi import VECTORS, Column, UpdateArgs

_WORDS_EACH = {paddle.int32: 1, paddle.int64: 2}
_NO_STATE = (None,) * 4
_FLOAT32_BYTES = 4


class NativePath:
    """Keeps the layers' addresses, and checks a tensor again only when its address has changed."""

    def __init__(self, kind: Kind, names: Sequence[str]) -> None:
        self._kind = kind
        self._names = names
        self._args = UpdateArgs.of(kind.routing, has_estimator=kind.has_estimator, lifts=kind.lifts)
        self._checked: list[list[int]] = [[] for _ in names]
        # While the checked tensors live, no other can come to lie at their addresses.
        self._held: list[tuple[paddle.Tensor | None, ...]] = [() for _ in names]

    def takes(self, batch: Batch, place: Place) -> bool:
        """Whether the kernels can use these tensors as they are. Plain ops can copy and cast."""
        words: list[int] = []
        row_bytes = self._kind.routing.num_experts * _FLOAT32_BYTES
        for index, layer in enumerate(batch.layers):
            counts, rows, bias, state, bin_range, (host_counts, low, high), frozen, silent = layer
            saved: tuple[Any, ...] = _NO_STATE
            if state:
                saved = state["gain"], state["last_error"], state["drift"], state["steps"]
            tensors = (*counts, bias and bias.tensor(), *saved, bin_range, low, high)
            addresses = [0 if each is None else each.data_ptr() for each in tensors]
            if addresses != self._checked[index]:
                if not self._fit(self._names[index], layer, tensors, place):
                    return False
                self._checked[index], self._held[index] = addresses, tensors
            words += addresses
            if bias and bias.row:
                words[-8] += bias.row * row_bytes
            if host_counts is None:
                words += 0, 0, rows, frozen, silent
            elif size := _words_in(host_counts, place):  # A host rebinds these at every call.
                words += host_counts.data_ptr(), size, rows, frozen, silent
            else:
                return False
        self._args.set_layers(words)
        self._place = place
        return True

    def round_one(self, batch: Batch) -> paddle.Tensor:
        args, place, layers = self._args, self._place, len(batch.layers)
        experts, previous = args.experts, batch.previous
        self._coarse = empty([layers, args.coarse_width()], paddle.int64, place)
        self._outputs = Outputs(
            empty([layers, experts], paddle.int64, place),
            empty([layers, experts], paddle.float32, place),
            empty([layers, len(Column)], paddle.float64, place),
        )
        args.coarse = self._coarse.data_ptr()
        args.load, args.bias, args.summary = (each.data_ptr() for each in self._outputs)
        args.ranks, args.max_rerouted = batch.ranks, batch.max_rerouted
        args.previous_bias = args.previous_summary = args.overflow = None
        if previous is not None and same_place(previous.bias.place, place):
            args.previous_bias = previous.bias.data_ptr()
            args.previous_summary = previous.summary.data_ptr()
        overflow = batch.skipped
        args.skipped = not isinstance(overflow, paddle.Tensor) and bool(overflow)
        if isinstance(overflow, paddle.Tensor):
            overflow = to_device(overflow.astype("bool").reshape([1]), place)
            args.overflow = overflow.data_ptr()
        if not place.is_cpu_place():
            args.device = place.gpu_device_id()
            args.stream = current_stream(args.device)
        library_for(place).call("qb_round_one", args)
        return self._coarse

    def round_two(self, summed: paddle.Tensor) -> paddle.Tensor | None:
        args = self._args
        self._coarse, args.coarse = summed, summed.data_ptr()
        if not args.has_estimator:
            return None
        fine = empty([args.num_layers, args.experts * args.fine_bins], paddle.int64, self._place)
        args.fine = fine.data_ptr()
        library_for(self._place).call("qb_round_two", args)
        return fine

    def finish(self, summed: paddle.Tensor | None) -> Outputs:
        args = self._args
        if summed is not None:
            # Paddle reuses memory in stream order, so this may be freed before the kernel has run.
            workspace = empty([args.num_layers, VECTORS, args.experts], paddle.float64, self._place)
            args.fine, args.workspace = summed.data_ptr(), workspace.data_ptr()
        library_for(self._place).call("qb_finish", args)
        del self._coarse
        return self._outputs

    def _fit(
        self, name: str, layer: LayerInputs, tensors: Sequence[paddle.Tensor | None], place: Place
    ) -> bool:
        """A kernel sees only addresses, so whatever is not checked here would fault there."""
        experts, bins = self._kind.routing.num_experts, self._kind.routing.num_bins
        bias_rows = 1 if layer.bias is None or layer.bias.row is None else len(layer.bias.tensor())
        expected = {
            "histogram": (paddle.int32, experts * bins),
            "load": (paddle.int32, experts),
            "count of bad rows": (paddle.int32, 1),
            "micro-batches' loads": (paddle.int32, experts * len(layer.counts.micro_batches)),
            "bias": (paddle.float32, experts * bias_rows),
            "gain": (paddle.float32, 1),
            "last_error": (paddle.float32, experts),
            "drift": (paddle.float32, experts),
            "steps": (paddle.int64, 1),
            "bin range": (paddle.float64, 2),
            "qb_bin_min": (paddle.float32, 1),
            "qb_bin_max": (paddle.float32, 1),
        }
        fits = True
        for (what, (dtype, size)), tensor in zip(expected.items(), tensors, strict=True):
            if tensor is None:
                continue
            if not holds_memory(tensor):
                raise ValueError(
                    f"the {what} of {name} holds no memory: it was released or offloaded"
                )
            if math.prod(tensor.shape) != size:
                raise ValueError(
                    f"the {what} of {name} has shape {list(tensor.shape)}, which does not fit its "
                    f"{experts} experts: build the router anew, or attach again"
                )
            if what == "bias" and tensor.dtype != dtype:
                raise ValueError(
                    f"the bias of {name} is {tensor.dtype}, which rounds updates away and reroutes "
                    "tokens: keep it in float32"
                )
            fits = fits and tensor.dtype == dtype and _is_plain_array(tensor, place)
        return fits


def _is_plain_array(tensor: paddle.Tensor, place: Place) -> bool:
    return tensor.is_dense() and tensor.is_contiguous() and same_place(tensor.place, place)


def _words_in(counts: paddle.Tensor, place: Place) -> int:
    """0 if a kernel cannot clear them."""
    if not (holds_memory(counts) and _is_plain_array(counts, place)):
        return 0
    return math.prod(counts.shape) * _WORDS_EACH.get(counts.dtype, 0)
