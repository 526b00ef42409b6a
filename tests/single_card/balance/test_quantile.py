"""The two rounds against the whole histogram, and `k3` against its published rule."""

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.balance.update import quantile
from tests.support.balancing import step
from tests.support.scores import Gate


def whole_position(histogram, target):
    running = histogram.cumsum(-1)
    at = np.minimum((running <= target[..., None]).sum(-1, keepdims=True), running.shape[-1] - 1)
    inside = np.take_along_axis(histogram, at, -1)
    return [each[..., 0] for each in (at, np.take_along_axis(running, at, -1) - inside, inside)]


def published_k3(histogram, bias, top_k):
    experts, bins = histogram.shape
    target = np.maximum(1, histogram.sum(1) * top_k // experts)
    at, before, inside = whole_position(histogram, target)
    place = at + np.clip((target - before) / np.maximum(inside, 1), 0, 1)
    low, high = float(bias.min() - np.float32(1)), float(bias.max() + np.float32(1))
    new = (low + place * (high - low) / bins).astype("f4")
    return new - new.mean(dtype="f8").astype("f4")


@pytest.mark.parametrize("bins", [1, 2, 97, 256, 1000])
@pytest.mark.parametrize("scale", [1, 2**33 + 1])
def test_two_rounds_find_what_the_whole_histogram_would(bins, scale):
    rng = np.random.default_rng(bins)
    counts = rng.integers(0, 4, (120, bins)) * (rng.random((120, bins)) < 0.3) * scale
    # On the edges of bins, between them, and past the end.
    target = rng.integers(0, counts.sum(-1) // scale + 2) * scale
    coarse = quantile.locate(quantile.coarse_counts(counts), target)
    position = quantile.refine(coarse, quantile.fine_counts(counts, coarse), target)
    np.testing.assert_array_equal(position, whole_position(counts, target))


def test_the_rounds_split_the_bins_evenly():
    assert (quantile.fine_bins(256), quantile.fine_bins(1000)) == (16, 25)


def test_k3_by_hand():
    balancer = qb.Balancer(2, 1, method="k3", num_bins=4)
    balancer.counts.histogram.set_value(np.array([[2, 4, 2, 0], [0, 0, 4, 4]], "i4"))
    step(balancer)
    # The fourth of eight tokens lies 1.5 and 3 bins into [-1, 1]: at -0.25 and 0.5.
    assert balancer.bias.tolist() == [-0.375, 0.375]


@pytest.mark.parametrize(("tokens", "bins"), [(1, None), (7, 10), (500, None), (500, 97)])
def test_k3_follows_the_published_rule_bit_for_bit(tokens, bins):
    gate, balancer = Gate(16), qb.Balancer(16, 3, method="k3", num_bins=bins)
    for _ in range(4):
        balancer(paddle.to_tensor(gate.scores(tokens)))
        expected = published_k3(balancer.counts.histogram.numpy(), balancer.bias.numpy(), 3)
        step(balancer)
        np.testing.assert_array_equal(balancer.bias.numpy(), expected)


@pytest.mark.parametrize("method", ["margin", "k3"])
def test_counts_past_float32_and_int32_are_exact(method):
    balancer = qb.Balancer(4, 3, method=method)
    load = np.array([2**31 - 1, 2**31 - 1, 2**31 - 1 - (2**24 + 1), 2**24 + 1], "i4")
    balancer.counts.load.set_value(load)
    stats = step(balancer)
    assert stats.load[0].tolist() == load.tolist()
    assert stats.tokens[0] == 2**31 - 1
