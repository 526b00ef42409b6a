"""Numbers that can be checked by hand, since every other path is compared with the reference."""

import numpy as np
import pytest

from paddle_qb.kernels.routing import SCORES, Routing, Weighting
from tests.support import cases, reference


def route(rows, routing, bias=None, **options):
    bias = np.zeros(routing.num_experts) if bias is None else np.array(bias)
    return reference.route(np.array(rows, np.float32), bias, routing, **options)


def test_the_bias_chooses_and_ties_go_to_the_lower_expert():
    routed = route([[0.5, 0.25, 0.5, 0.0], [0.0, -1, -0.0, -1]], Routing(4, 2), [0, 0.5, -0.0, 0])
    assert routed.indices.tolist() == [[1, 0], [0, 2]]
    assert routed.load.tolist() == [2, 1, 1, 0]


def test_margin_bins_are_half_octaves_from_the_nearest_flip():
    # 0.25 = 2**-2 is 38 octaves above 2**-40, so its key is 76; 0.75 = 1.5 * 2**-1 has 79.
    routed = route([[1.0, 0.75, 0.25, -np.inf]], Routing(4, 1))
    assert routed.histogram.argmax(1).tolist() == [127 - 76, 128 + 76, 128 + 79, 255]


def test_k3_bins_the_bias_that_would_reach_the_cutoff():
    # The cutoff is 0.5, so the experts need -0.5, 0 and 0.375, in 8 bins from -1 to 1.
    routed = route([[1.0, 0.5, 0.125]], Routing(3, 1, "k3", 8))
    assert routed.histogram.argmax(1).tolist() == [2, 4, 5]


def test_the_best_expert_loses_with_its_group_by_half_the_gap():
    # The strengths are 1 and 1.5: 0.25 more for each of the first group would let it in.
    routed = route([[1.0, 0.0, 0.75, 0.75]], Routing(4, 1, num_groups=2))
    assert routed.indices.tolist() == [[2]]
    assert routed.histogram.argmax(1).tolist() == [128 + 76, 128 + 79, 127, 128]


def test_masked_and_bad_rows_go_round_and_only_real_ones_are_reported():
    rows = [[1, 2, np.nan], [1, 2, 3], [np.inf, 0, 0], [-np.inf, 1, 2], [np.nan, 0, 0]]
    routed = route(rows, Routing(3, 2), mask=np.array([1, 0, 1, 1, 0]))
    assert routed.indices.tolist() == [[0, 1], [0, 1], [1, 2], [0, 1], [2, 0]]
    assert (routed.histogram.sum(), routed.load.sum(), routed.bad_rows.item()) == (0, 0, 3)


@pytest.mark.parametrize("score", [1, 0])
def test_jitter_shares_tied_tokens_evenly_and_differs_by_step(score):
    first, second = (
        route(np.full((4000, 4), score), Routing(4, 1), jitter_step=step) for step in (0, 1)
    )
    assert abs(first.load - 1000).max() < 100
    assert 0.2 < (first.indices == second.indices).mean() < 0.3
    assert abs(reference.jitter_noise(0, 4000, 4)).max() <= 2**-11


def test_the_wide_cases_reach_every_margin_bin():
    case = cases.Case(Routing(16, 8), "wide", tokens=6000)
    assert case.expected().histogram.sum(0).all()


@pytest.mark.parametrize("score", SCORES)
def test_the_score_functions_are_as_exact_as_float32(score):
    logits = np.linspace(-75, 75, 400_000, dtype=np.float32).reshape(-1, 100)
    exact = np.exp(reference.log_scores(logits.astype(np.float64), score)[0])
    np.testing.assert_allclose(reference.SCORE_FUNCTIONS[score](logits), exact, rtol=5e-7)


@pytest.mark.parametrize("score", [None, *SCORES])
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_gradient_is_the_slope_of_the_weights(score, renormalize):
    logits, indices, upstream = (
        np.array([[1, 0.5, 2, 3]]),
        np.array([[2, -1, 0, 2]]),
        [[1, 9, -2, 4]],
    )

    def weigh(logits):
        return reference.weigh(logits, indices, Weighting(score, renormalize, 2.5), upstream)

    steps = np.eye(4) / 256
    slopes = [((weigh(logits + h)[0] - weigh(logits - h)[0]) * upstream).sum() * 128 for h in steps]
    np.testing.assert_allclose(weigh(logits)[1][0], slopes, atol=1e-4)
