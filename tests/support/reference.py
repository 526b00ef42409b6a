"""csrc/qb.h in NumPy, written to be read: what every other path is compared with."""

from typing import NamedTuple

import numpy as np

F32 = np.float32
# Key i starts here: 64 octaves from 2**-40, in two equal parts each. Key 0 reaches down to zero.
KEY_STARTS = np.array([2.0 ** (i // 2 - 40) * (1 + i % 2 / 2) for i in range(1, 128)])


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
def route(
    scores, bias, routing, *, mask=None, jitter_step=None, weighting=None, spread_masked=True
):
    scores, k = widen(scores), routing.top_k
    if weighting and weighting.score and weighting.select_on == "scores":
        scores = SCORE_FUNCTIONS[weighting.score](scores)
    tokens, experts = scores.shape
    if jitter_step is not None:
        size = np.minimum(abs(scores), np.finfo(F32).max) + F32(2**-6)
        scores = scores + size * jitter_noise(jitter_step, tokens, experts)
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
    is_padding = ~real & spread_masked
    turns = np.where(is_padding, masked_turns(real), np.arange(tokens))
    round_robin = (turns[:, None] * k + np.arange(k)) % experts
    cells = bins[counted] + np.arange(experts) * routing.num_bins
    histogram = np.bincount(cells.ravel(), minlength=experts * routing.num_bins)
    return Routed(
        indices=np.where((good & ~is_padding)[:, None], order[:, :k], round_robin),
        histogram=histogram.reshape(experts, routing.num_bins),
        load=chosen[counted].sum(0),
        bad_rows=np.array([(real & ~good).sum()]),
    )


def control_bias(steps, gain, drift):
    """The bias under which the control counts the same rows again; None if it does not."""
    if gain < 0:
        return drift if steps % 8 == 0 else None
    return np.zeros_like(drift) if steps % 8 == 7 else None


def masked_turns(real, span=2**14):
    spans = np.split(~real, range(span, len(real), span))
    return np.concatenate([i + masked.cumsum() - masked for i, masked in enumerate(spans)])


def count(indices, mask, experts):
    indices = indices if mask is None else indices[mask.astype(bool)]
    return np.bincount(indices[(indices >= 0) & (indices < experts)], minlength=experts)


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


def jitter_noise(step, tokens, experts):
    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x2C1B3C6D)
        return x ^ (x >> 16)

    seeds = mix(np.uint32(int(step) * 0x61C88647 % 2**32) + np.arange(tokens, dtype=np.uint32))
    noise = mix(seeds[:, None] + np.arange(experts, dtype=np.uint32) * np.uint32(0x61C88647)) >> 19
    return ((noise.astype(np.int64) - 4096) * 2.0**-23).astype(F32)


def series(x, coefficients):
    total = F32(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = F32(coefficient) + x * total
    return total


def exp(x):
    n = np.rint(x * F32(1.442695))
    r = (x - n * F32(0.693359375)) - n * F32(-0.00021219444)
    near_zero = series(r, [1, 1, 0.4999923, 0.16667116, 0.041890297, 0.008312521])
    return np.where(
        x < -78, F32(0), np.ldexp(near_zero, np.nan_to_num(n).clip(-200, 0).astype(int))
    )


def sigmoid(z):
    e = exp(-abs(z))
    r = F32(1) / (F32(1) + e)
    return np.where(z < 0, e * r, r)


def sqrt_softplus(z):
    e = exp(-abs(z))
    u = e / (F32(2) + e)
    log1p = u * series(u * u, [2, 0.6666642, 0.4002153, 0.28001764, 0.28012207])
    return np.sqrt(np.where(z < 0, F32(0), z) + log1p)


def softmax(z):
    e = exp(z - z.max(1, keepdims=True))
    sums = np.zeros((len(z), 32), F32)
    for expert in range(0, z.shape[1], 32):
        part = e[:, expert : expert + 32]
        sums[:, : part.shape[1]] += part
    for half in (16, 8, 4, 2, 1):
        sums = sums[:, :half] + sums[:, half:]
    return e * (F32(1) / sums)


SCORE_FUNCTIONS = {"sigmoid": sigmoid, "softmax": softmax, "sqrt-softplus": sqrt_softplus}


@np.errstate(all="ignore")
def weigh(logits, indices, weighting, weights_grad, mask=None):
    """The weights and the logits' gradient in float64, from the textbook's formulas."""
    logits, score = widen(logits).astype(np.float64), weighting.score
    present = (indices >= 0) & (indices < logits.shape[1])
    if mask is not None:
        present &= mask[:, None]
    experts, upstream = np.where(present, indices, 0), np.where(present, weights_grad, 0)
    z = np.take_along_axis(logits, experts, 1)
    if score is None:
        values, slopes = z, np.ones_like(z)
    else:
        logs, log_slopes = log_scores(logits, score)
        logs = np.where(present, np.take_along_axis(logs, experts, 1), -np.inf)
        if weighting.renormalize:
            logs = np.where(present, z, -np.inf) if score == "softmax" else logs
            logs = logs - np.maximum(logs.max(1, keepdims=True), -1e300)
        values = np.exp(logs)
        slopes = values * np.take_along_axis(log_slopes, experts, 1)
    values, total = np.where(present, values, 0), 1
    if weighting.renormalize:
        total = values.sum(1, keepdims=True)
        total = np.where(total == 0, 1, total)
        upstream = upstream - (upstream * values / total).sum(1, keepdims=True)
    of_chosen = np.where(present, upstream * slopes / total, 0)
    gradient = np.zeros_like(logits)
    np.add.at(gradient, (np.arange(len(z))[:, None], experts), of_chosen)
    if weighting.uses_whole_row:
        through_sum = of_chosen.sum(1, keepdims=True) * np.exp(log_scores(logits, score)[0])
        gradient -= np.where(present.any(1, keepdims=True), through_sum, 0)
    return values / total * weighting.scale, gradient * weighting.scale


def log_scores(z, score):
    """The scores' logarithms, and their derivatives; for softmax, with its sum held still."""
    if score == "softmax":
        z = z - z.max(1, keepdims=True)
        return z - np.log(np.exp(z).sum(1, keepdims=True)), np.ones_like(z)
    log_sigmoid = -np.logaddexp(0, -z)
    if score == "sigmoid":
        return log_sigmoid, np.exp(-np.logaddexp(0, z))
    log_softplus = np.where(z < -40, z, np.log(np.logaddexp(0, z)))
    return log_softplus / 2, np.where(z < -40, 1, np.exp(log_sigmoid - log_softplus)) / 2
