"""The end of a step in three calls of the native library, however many layers there are."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import paddle

from paddle_qb._compat import (
    Place,
    current_stream,
    empty,
    full,
    holds_memory,
    same_place,
    to_device,
)
from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.update.batch import Batch, LayerInputs, LayerKind, Outputs
from paddle_qb.kernels.native import library_for
from paddle_qb.kernels.update_abi import LAYER_FIELDS, VECTORS, Column, UpdateArgs

_WORDS_EACH = {paddle.int32: 1, paddle.int64: 2}
_state_in = operator.itemgetter(*STATE)
_NO_STATE = (None,) * len(STATE)
# The fields before the framework's counts are addresses that seldom change.
_TENSORS, _BIAS = LAYER_FIELDS.index("mirror_counts"), LAYER_FIELDS.index("bias")
_FLOAT32_BYTES = 4


class NativePath:
    """Keeps the layers' addresses, and checks a tensor again only when its address has changed."""

    def __init__(self, kind: LayerKind, names: Sequence[str]) -> None:
        self._kind = kind
        self._names = names
        self._args = UpdateArgs.of(
            kind.routing, has_estimator=kind.has_estimator, shifts_bias=kind.shifts_bias
        )
        self._checked: list[int] = []
        # Holding the checked tensors stops other tensors from reusing their addresses.
        self._held: list[paddle.Tensor | None] = []

    def takes(self, batch: Batch, place: Place) -> bool:
        """Whether the kernels can use these tensors as they are. The fallback can copy and cast."""
        layers, args = batch.layers, self._args
        tensors: list[paddle.Tensor | None] = []
        for counts, _, bias, state, bin_range, (_, low, high), *_ in layers:
            tensors += counts
            tensors.append(None if bias is None else bias.tensor())
            tensors += _state_in(state) if state else _NO_STATE
            tensors += bin_range, low, high
        addresses = [0 if each is None else each.data_ptr() for each in tensors]
        if addresses != self._checked and not self._check_again(layers, tensors, addresses, place):
            return False
        _, rows, _, _, _, mirrors, frozen, sends_zeros, max_changes = zip(*layers, strict=True)
        mirrored = [each.counts for each in mirrors]  # the framework rebinds these at every call
        sizes = [0 if each is None else _words_in(each, place) for each in mirrored]
        if min(sizes) < 0:
            return False
        args.set_column(
            "mirror_counts", [0 if each is None else each.data_ptr() for each in mirrored]
        )
        args.set_column("mirror_count_words", sizes)
        args.set_column("micro_batch_rows", rows)
        args.set_column("frozen", frozen)
        args.set_column("sends_zeros", sends_zeros)
        args.set_max_changes(max_changes)
        self._place = place
        return True

    def round_one(self, batch: Batch) -> paddle.Tensor:
        args, place, layers = self._args, self._place, len(batch.layers)
        experts, previous = args.experts, batch.previous
        self._coarse = empty([layers, args.coarse_width()], paddle.int64, place)
        self._outputs = Outputs(
            empty([layers, experts], paddle.int64, place),
            _floats([layers, experts], paddle.float32, place),
            _floats([layers, len(Column)], paddle.float64, place),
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
            workspace = empty([args.num_layers, VECTORS, args.experts], paddle.int64, self._place)
            args.fine, args.workspace = summed.data_ptr(), workspace.data_ptr()
        library_for(self._place).call("qb_finish", args)
        del self._coarse
        return self._outputs

    def _check_again(
        self,
        layers: Sequence[LayerInputs],
        tensors: list[paddle.Tensor | None],
        addresses: list[int],
        place: Place,
    ) -> bool:
        words: list[int] = []
        for index, (name, layer) in enumerate(zip(self._names, layers, strict=True)):
            own = slice(index * _TENSORS, (index + 1) * _TENSORS)
            fields = addresses[own]
            if fields != self._checked[own] and not self._fit(name, layer, tensors[own], place):
                return False
            if layer.bias and layer.bias.row:
                fields[_BIAS] += layer.bias.row * self._args.experts * _FLOAT32_BYTES
            words += fields + [0] * (len(LAYER_FIELDS) - _TENSORS)
        self._args.set_layers(words)
        self._checked, self._held = addresses, tensors
        return True

    def _fit(
        self, name: str, layer: LayerInputs, tensors: Sequence[paddle.Tensor | None], place: Place
    ) -> bool:
        """A kernel sees only addresses, so any error that is not caught here would crash it."""
        experts, bins = self._kind.routing.num_experts, self._kind.routing.num_bins
        bias_rows = 1 if layer.bias is None or layer.bias.row is None else len(layer.bias.tensor())
        expected = {
            "histogram": (paddle.int32, experts * bins),
            "load": (paddle.int32, experts),
            "count of bad rows": (paddle.int32, 1),
            "micro-batches' loads": (paddle.int32, experts * len(layer.counts.micro_batches)),
            "control's load": (paddle.int32, experts),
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
    """The size of the counts in int32 words. It is negative if a kernel cannot clear them."""
    if not (holds_memory(counts) and _is_plain_array(counts, place)):
        return -1
    return math.prod(counts.shape) * _WORDS_EACH.get(counts.dtype, -1)


def _floats(shape: list[int], dtype: paddle.dtype, place: Place) -> paddle.Tensor:
    """Avoids `empty`, because FLAGS_check_nan_inf would read its uninitialised memory."""
    return full(shape, 0, dtype, place)
