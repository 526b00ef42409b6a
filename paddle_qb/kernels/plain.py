"""csrc/qb.h in Paddle's own ops: for devices without a kernel, and to check those that have one.

No shape depends on the data and nothing is read back, so there is no host sync.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import paddle

from paddle_qb._compat import Place, amp_off, default_place, put_along_rows
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import MARGIN_BINS, Routing

_SIDE = MARGIN_BINS // 2
_JITTER_STRIDE = 0x61C88647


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


def route(
    scores: paddle.Tensor,  # [T, E] with T > 0
    bias: paddle.Tensor,  # float32 [E]
    routing: Routing,
    mask: paddle.Tensor | None,  # bool [T]
    counts: Counts | None,
    jitter_step: paddle.Tensor | None,  # int64 [1]
) -> paddle.Tensor:  # int64 [T, k]
    k = routing.top_k
    scores = scores.astype("float32")
    if jitter_step is not None:
        scores = scores * _jitter_factors(jitter_step, *scores.shape)
    # With no -0 in the bias there is none in the sum, which a radix sort would put below +0.
    # (On the CPU, `==` has a tolerance.)
    biased = scores + _fill(bias, bias.abs() <= 0, 0)
    is_number = biased < math.inf
    biased = _fill(biased, ~is_number, 0)
    eligible, gap = _choose_groups(biased, routing)
    order = paddle.argsort(eligible, axis=1, descending=True, stable=True)[:, : k + 1].contiguous()
    best = paddle.index_sample(eligible, order)
    indices, first_out = order[:, :k].contiguous(), best[:, k:]

    real = paddle.ones([len(scores), 1], "bool") if mask is None else mask.unsqueeze(1)
    good = is_number.all(axis=1, keepdim=True) & (first_out > -math.inf)
    counted = (real & good).astype("int32")
    if counts is not None:
        if routing.method == "margin":
            bins = _margin_bins(biased, indices, best, gap)
        else:
            bins = _k3_bins(first_out - scores, bias, routing.num_bins)
        rows = paddle.arange(routing.num_experts, dtype="int64") * routing.num_bins
        _tally(counts.histogram, bins.astype("int64") + rows, counted)
        _tally(counts.load, indices, counted)
        counts.bad_rows.add_((real & ~good).astype("int32").sum().astype("int32").reshape([1]))
    round_robin = paddle.arange(len(scores) * k, dtype="int64") % routing.num_experts
    return paddle.where(counted.expand(indices.shape) > 0, indices, round_robin.reshape([-1, k]))


def _choose_groups(biased: paddle.Tensor, routing: Routing) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Biased scores with -inf for excluded experts, and each expert's group's gap: [T, E] each."""
    if routing.top_groups == routing.num_groups:
        return biased, paddle.zeros_like(biased)
    grouped = biased.reshape([-1, routing.num_groups, routing.group_size])
    strength = paddle.sort(grouped, axis=2, descending=True)[:, :, :2].sum(axis=2)
    order = paddle.argsort(strength, axis=1, descending=True, stable=True)
    weakest = order[:, routing.top_groups - 1 : routing.top_groups].contiguous()
    last = paddle.index_sample(strength, weakest)
    gap = _fill((last - strength) * 0.5, strength >= last, 0)
    excluded = paddle.argsort(order, axis=1) >= routing.top_groups
    eligible = _fill(grouped, excluded.unsqueeze(2).expand(grouped.shape), -math.inf)
    return eligible.flatten(1), gap.unsqueeze(2).expand(grouped.shape).flatten(1)


def _margin_bins(
    biased: paddle.Tensor,  # [T, E]
    indices: paddle.Tensor,  # [T, k]
    best: paddle.Tensor,  # [T, k + 1], the best allowed biased scores
    gap: paddle.Tensor,  # [T, E]
) -> paddle.Tensor:
    # A search, as `view` cannot show a float's bits where FLAGS_use_stride_kernel is off.
    octaves = paddle.full([_SIDE // 4], 2, "float32").cumprod(0).unsqueeze(1)
    edges = (octaves * paddle.arange(4, 8, dtype="float32") * 2.0**-23).flatten()  # from 2^-20
    inner_edges = edges[1:].clone()

    def key(distance: paddle.Tensor) -> paddle.Tensor:
        return paddle.searchsorted(inner_edges, distance.abs(), out_int32=True, right=True)

    passed_over = _SIDE + key(paddle.maximum(best[:, -2:-1] - biased, gap))
    chosen = _SIDE - 1 - key(best[:, :-1] - best[:, -1:])
    return put_along_rows(passed_over, indices, chosen)


def _k3_bins(needed_bias: paddle.Tensor, bias: paddle.Tensor, num_bins: int) -> paddle.Tensor:
    low, high = bias.min() - 1, bias.max() + 1
    place = (needed_bias - low) / (high - low) * num_bins
    return _fill(place, place.isnan(), 0).clip(0, num_bins - 1).astype("int32")


def _jitter_factors(step: paddle.Tensor, tokens: int, experts: int) -> paddle.Tensor:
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
    return ((noise // constant(2**19)).astype("float32") - 4096) * 2.0**-23 + 1


def _tally(counters: paddle.Tensor, cells: paddle.Tensor, weights: paddle.Tensor) -> None:
    """Adds weights [T, 1] to the flat cells [T, N] of `counters`, in place."""
    added = paddle.scatter_nd_add(
        paddle.zeros([math.prod(counters.shape)], "int32"),
        cells.reshape([-1, 1]),
        weights.expand(cells.shape).flatten(),
    )
    counters.add_(added.reshape(counters.shape))


def _fill(tensor: paddle.Tensor, where: paddle.Tensor, value: float) -> paddle.Tensor:
    return paddle.where(where, paddle.full_like(tensor, value), tensor)
