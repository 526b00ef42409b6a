"""csrc/qb.h in NumPy, written to be read: what every other path is compared with."""

from typing import NamedTuple

import numpy as np

F32 = np.float32
# Key i starts here: 32 octaves from 2**-20, in four equal parts each. Key 0 reaches down to zero.
KEY_STARTS = np.array([2.0 ** (i // 4 - 20) * (1 + i % 4 / 4) for i in range(1, 128)])


class Routed(NamedTuple):
    indices: np.ndarray  # int64 [tokens, top_k]
    histogram: np.ndarray  # [experts, bins]
    load: np.ndarray  # [experts]
    bad_rows: np.ndarray  # [1]


def assert_same(actual, expected):
    for name, got, wanted in zip(Routed._fields, actual, expected, strict=True):
        assert got.shape == wanted.shape, f"{name} has shape {got.shape}, not {wanted.shape}"
        if not np.array_equal(got, wanted):
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def widen(scores):
    """float32 of any scores; uint16 holds the bits of bfloat16, as it does for Paddle."""
    if scores.dtype == np.uint16:
        return (scores.astype(np.uint32) << 16).view(F32)
    return scores.astype(F32)


@np.errstate(all="ignore")
def route(scores, bias, routing, *, mask=None, jitter_step=None):
    scores, k = widen(scores), routing.top_k
    tokens, experts = scores.shape
    if jitter_step is not None:
        scores = scores * jitter_factors(jitter_step, tokens, experts)
    biased = scores + bias.astype(F32)
    allowed, gap = choose_groups(biased, routing)
    eligible = np.where(allowed, biased, F32(-np.inf))
    order = np.argsort(-eligible, axis=1, kind="stable")[:, : k + 1]
    last_in, first_out = np.take_along_axis(eligible, order[:, k - 1 :], 1).T[..., None]
    chosen = np.zeros((tokens, experts), bool)
    np.put_along_axis(chosen, order[:, :k], True, 1)

    if routing.method == "margin":
        distance = np.where(chosen, biased - first_out, np.maximum(last_in - biased, gap))
        key = np.searchsorted(KEY_STARTS, distance, side="right")
        bins = np.where(chosen, 127 - key, 128 + key)
    else:
        bins = k3_bins(first_out - scores, bias.astype(F32), routing.num_bins)

    real = np.ones(tokens, bool) if mask is None else mask.astype(bool)
    good = (biased < np.inf).all(1) & (np.isfinite(eligible).sum(1) > k)
    counted = real & good
    round_robin = np.arange(tokens * k).reshape(tokens, k) % experts
    cells = bins[counted] + np.arange(experts) * routing.num_bins
    histogram = np.bincount(cells.ravel(), minlength=experts * routing.num_bins)
    return Routed(
        indices=np.where(counted[:, None], order[:, :k], round_robin),
        histogram=histogram.reshape(experts, routing.num_bins),
        load=chosen[counted].sum(0),
        bad_rows=np.array([(real & ~good).sum()]),
    )


def choose_groups(biased, routing):
    """Which experts are allowed, and how far their group is from that: both [tokens, experts]."""
    size = routing.group_size
    grouped = biased.reshape(len(biased), routing.num_groups, size)
    strength = np.sort(grouped, axis=2)[..., -2:].sum(2)
    order = np.argsort(-strength, axis=1, kind="stable")
    last = np.take_along_axis(strength, order[:, routing.top_groups - 1, None], 1)
    allowed = order.argsort(1) < routing.top_groups
    gap = np.where(last > strength, (last - strength) / F32(2), F32(0))
    return allowed.repeat(size, 1), gap.repeat(size, 1)


def k3_bins(needed_bias, bias, num_bins):
    low, high = bias.min() - F32(1), bias.max() + F32(1)
    place = (needed_bias - low) / (high - low) * F32(num_bins)
    return np.clip(np.nan_to_num(place, nan=0), 0, num_bins - 1).astype(np.int64)


def jitter_factors(step, tokens, experts):
    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x2C1B3C6D)
        return x ^ (x >> 16)

    seeds = mix(np.uint32(int(step) * 0x61C88647 % 2**32) + np.arange(tokens, dtype=np.uint32))
    noise = mix(seeds[:, None] + np.arange(experts, dtype=np.uint32) * np.uint32(0x61C88647)) >> 19
    return (1 + (noise.astype(np.int64) - 4096) * 2.0**-23).astype(F32)
