"""csrc/qb.h in Paddle's own ops, for devices without a kernel and for testing the kernels.

No shape depends on the data and nothing is read back, so the CPU never waits for the device.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import paddle

from paddle_qb._compat import Place, amp_off, default_place, put_along_rows
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.plain_scores import exact_scores, fill, weigh
from paddle_qb.kernels.routing import (
    CONTROL_PERIOD,
    FLOAT32_MAX,
    MARGIN_BINS,
    MARGIN_FIRST_KEY,
    MARGIN_KEY_SHIFT,
    Routing,
    Weighting,
)

_SIDE = MARGIN_BINS // 2
_JITTER_STRIDE = 0x61C88647
_JITTER_FLOOR = 2.0**-6
_MASK_SPAN = 2**14


@contextlib.contextmanager
def exactly_on(place: Place) -> Iterator[None]:
    """New tensors go to `place`; gradients, AMP and the check for NaN and inf are off."""
    flags = paddle.get_flags("FLAGS_check_nan_inf")
    paddle.set_flags(dict.fromkeys(flags, False))
    try:
        with paddle.no_grad(), amp_off(), default_place(place):
            yield
    finally:
        paddle.set_flags(flags)


class PlainRouter:
    """The same calls as `NativeRouter`."""

    def __init__(
        self,
        routing: Routing,
        weighting: Weighting | None,
        counts: Counts | None = None,
        control: ControlState | None = None,
    ) -> None:
        self._routing, self._weighting = routing, weighting
        self._counts, self._control = counts, control

    def route(
        self,
        logits: paddle.Tensor,
        bias: paddle.Tensor,
        mask: paddle.Tensor | None = None,
        row: int | None = None,
        jitter_step: paddle.Tensor | None = None,
        spread_masked: bool = True,
        given: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor | None, paddle.Tensor]:
        routing, weighting = self._routing, self._weighting
        counts, control = self._counts, self._control
        shape, has_grad = [*logits.shape[:-1], routing.top_k], paddle.is_grad_enabled()
        with exactly_on(logits.place):
            mask = None if mask is None else mask.reshape([-1, 1])
            padding = mask if spread_masked else None
            if given is None:
                scores = logits.detach().reshape([-1, routing.num_experts]).astype("float32")
                if weighting and weighting.select_on == "scores":
                    scores = exact_scores(scores, weighting.score)
                if jitter_step is not None:
                    scores = _jittered(scores, jitter_step)
                indices = _select(scores, bias.flatten(), routing, mask, counts, row)
                if counts is not None and counts.control is not None and control is not None:
                    _count_control(scores, routing, mask, counts.control, control)
                if padding is not None:
                    in_turn = _round_robin(_masked_turns(padding), routing)
                    indices = paddle.where(padding.expand(indices.shape), indices, in_turn)
            else:
                indices = given.reshape([-1, routing.top_k])
            if not weighting:
                return None, indices.reshape(shape)
            with paddle.set_grad_enabled(has_grad):
                rows = logits.reshape([-1, routing.num_experts]).astype("float32")
                weights = weigh(rows, indices, weighting, padding)
                return weights.reshape(shape), indices.reshape(shape)

    def count(
        self,
        indices: paddle.Tensor,
        mask: paddle.Tensor | None,
        row: int | None,
        *,
        padding: bool = False,
    ) -> None:
        counts = self._counts
        assert counts is not None
        with exactly_on(indices.place):
            if padding and mask is not None:
                mask, counts = ~mask, counts._replace(load=paddle.zeros_like(counts.load))
            indices = indices.reshape([-1, indices.shape[-1]]).astype("int64")
            counted = (indices >= 0) & (indices < self._routing.num_experts)
            if mask is not None:
                counted = counted & mask.reshape([-1, 1])
            _add_load(counts, row, fill(indices, ~counted, 0), counted.astype("int32"))


def _select(
    scores: paddle.Tensor,  # float32 [T, E] with T > 0
    bias: paddle.Tensor,  # float32 [E]
    routing: Routing,
    mask: paddle.Tensor | None,  # bool [T, 1]; it only keeps rows from being counted
    counts: Counts | None,
    row: int | None,
) -> paddle.Tensor:  # int64 [T, k]
    k = routing.top_k
    # Replace -0 in the bias, so that the sum has none: a radix sort would put -0 below +0. The test
    # avoids `==`, which has a tolerance on the CPU.
    biased = scores + fill(bias, bias.abs() <= 0, 0)
    is_number = biased < math.inf
    biased = fill(biased, ~is_number, 0)
    eligible, gap = _choose_groups(biased, routing)
    order = paddle.argsort(eligible, axis=1, descending=True, stable=True)[:, : k + 1].contiguous()
    best = paddle.index_sample(eligible, order)
    indices, first_out = order[:, :k].contiguous(), best[:, k:]

    good = is_number.all(axis=1, keepdim=True) & (first_out > -math.inf)
    if counts is not None:
        real = paddle.ones_like(good) if mask is None else mask
        counted = (real & good).astype("int32")
        _add_load(counts, row, indices, counted)
        counts.bad_rows.add_((real & ~good).astype("int32").sum().astype("int32").reshape([1]))
        if counts.histogram is not None:
            if routing.method == "margin":
                bins = _margin_bins(biased, indices, best, gap)
            else:
                bins = _k3_bins(first_out - scores, bias, routing.num_bins)
            starts = paddle.arange(routing.num_experts, dtype="int64") * routing.num_bins
            counts.histogram.add_(
                _tally(counts.histogram.shape, bins.astype("int64") + starts, counted)
            )
    in_turn = _round_robin(paddle.arange(len(scores), dtype="int64"), routing)
    return paddle.where(good.expand(indices.shape), indices, in_turn)


def _count_control(
    scores: paddle.Tensor,
    routing: Routing,
    mask: paddle.Tensor | None,
    load: paddle.Tensor,
    state: ControlState,
) -> None:
    on_probation = state.gain < 0
    phase = state.steps & paddle.full([1], CONTROL_PERIOD - 1, "int64")
    is_due = (on_probation & (phase == 0)) | (~on_probation & (phase == CONTROL_PERIOD - 1))
    # On other devices, reading `is_due` would be a sync, so they do the work in every step.
    if scores.place.is_cpu_place() and not is_due:
        return
    bias = fill(state.drift, ~on_probation.expand(state.drift.shape), 0)
    counted = is_due.expand([len(scores), 1]) if mask is None else mask & is_due
    only_load = Counts(None, load, paddle.zeros([1], "int32"), load.unsqueeze(0))
    _select(scores, bias, routing, counted, only_load, None)


def _round_robin(turns: paddle.Tensor, routing: Routing) -> paddle.Tensor:
    k, experts = (paddle.full([1], n, "int64") for n in (routing.top_k, routing.num_experts))
    return (turns.unsqueeze(1) * k + paddle.arange(routing.top_k, dtype="int64")) % experts


def _masked_turns(mask: paddle.Tensor) -> paddle.Tensor:
    masked, length = (~mask).flatten().astype("int64"), paddle.full([1], _MASK_SPAN, "int64")
    before, span = masked.cumsum() - masked, paddle.arange(len(mask), dtype="int64") // length
    return span + before - paddle.gather(before, span * length)


def _choose_groups(biased: paddle.Tensor, routing: Routing) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Biased scores with -inf for excluded experts, and each expert's group's gap: [T, E] each."""
    if routing.top_groups == routing.num_groups:
        return biased, paddle.zeros_like(biased)
    grouped = biased.reshape([-1, routing.num_groups, routing.group_size])
    strength = paddle.sort(grouped, axis=2, descending=True)[:, :, :2].sum(axis=2)
    order = paddle.argsort(strength, axis=1, descending=True, stable=True)
    weakest = order[:, routing.top_groups - 1 : routing.top_groups].contiguous()
    last = paddle.index_sample(strength, weakest)
    gap = fill((last - strength) * 0.5, strength >= last, 0)
    excluded = paddle.argsort(order, axis=1) >= routing.top_groups
    eligible = fill(grouped, excluded.unsqueeze(2).expand(grouped.shape), -math.inf)
    return eligible.flatten(1), gap.unsqueeze(2).expand(grouped.shape).flatten(1)


def _margin_bins(
    biased: paddle.Tensor,  # [T, E]
    indices: paddle.Tensor,  # [T, k]
    best: paddle.Tensor,  # [T, k + 1], the best allowed biased scores
    gap: paddle.Tensor,  # [T, E]
) -> paddle.Tensor:
    # This is a search, because `view` cannot show a float's bits if FLAGS_use_stride_kernel is off.
    parts = 2 ** (23 - MARGIN_KEY_SHIFT)  # of an octave
    first = 2.0 ** (MARGIN_FIRST_KEY // parts - 127)
    octaves = paddle.full([_SIDE // parts, 1], 2, "float32").cumprod(0) * (first / 2 / parts)
    edges = (octaves * paddle.arange(parts, 2 * parts, dtype="float32")).flatten()
    inner_edges = edges[1:].clone()

    def key(distance: paddle.Tensor) -> paddle.Tensor:
        return paddle.searchsorted(inner_edges, distance.abs(), out_int32=True, right=True)

    passed_over = _SIDE + key(paddle.maximum(best[:, -2:-1] - biased, gap))
    chosen = _SIDE - 1 - key(best[:, :-1] - best[:, -1:])
    return put_along_rows(passed_over, indices, chosen)


def _k3_bins(needed_bias: paddle.Tensor, bias: paddle.Tensor, num_bins: int) -> paddle.Tensor:
    low, high = bias.min() - 1, bias.max() + 1
    place = (needed_bias - low) / (high - low) * num_bins
    return fill(place, place.isnan(), 0).clip(0, num_bins - 1).astype("int32")


def _jittered(scores: paddle.Tensor, step: paddle.Tensor) -> paddle.Tensor:
    size = fill(scores.abs(), scores.isinf(), FLOAT32_MAX) + _JITTER_FLOOR
    return scores + size * _jitter_noise(step, *scores.shape)


def _jitter_noise(step: paddle.Tensor, tokens: int, experts: int) -> paddle.Tensor:
    """uint32 arithmetic in int64. Constants are tensors, as Paddle may round a Python scalar."""

    def constant(value: int) -> paddle.Tensor:
        return paddle.full([1], value, "int64")

    def wrap(x: paddle.Tensor) -> paddle.Tensor:
        return x & constant(2**32 - 1)

    def mix(x: paddle.Tensor) -> paddle.Tensor:
        x = wrap(x)
        x = wrap((x ^ x // constant(2**16)) * constant(0x7FEB352D))
        x = wrap((x ^ x // constant(2**15)) * constant(0x2C1B3C6D))
        return x ^ x // constant(2**16)

    stride = constant(_JITTER_STRIDE)
    seeds = mix(wrap(step) * stride + paddle.arange(tokens, dtype="int64"))
    noise = mix(seeds.unsqueeze(1) + paddle.arange(experts, dtype="int64") * stride)
    return ((noise // constant(2**19)).astype("float32") - 4096) * 2.0**-23


def _add_load(
    counts: Counts, row: int | None, indices: paddle.Tensor, counted: paddle.Tensor
) -> None:
    load = _tally(counts.load.shape, indices, counted)
    counts.load.add_(load)
    if row is not None:
        # Assigning to the row would give the tensor new storage if stride kernels are off.
        is_row = paddle.arange(len(counts.micro_batches), dtype="int64") == row
        counts.micro_batches.add_(is_row.astype("int32").unsqueeze(1) * load)


def _tally(shape: list[int], cells: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
    """Sums `weights` [T, 1] or [T, N] into the flat `cells` [T, N] of a new int32 tensor."""
    return paddle.scatter_nd_add(
        paddle.zeros([math.prod(shape)], "int32"),
        cells.reshape([-1, 1]),
        weights.expand(cells.shape).flatten(),
    ).reshape(shape)
