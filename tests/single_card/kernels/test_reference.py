"""Numbers that can be checked by hand, since every other path is compared with the reference."""

import numpy as np

from paddle_qb.kernels.routing import Routing
from tests.support import cases, reference


def route(rows, routing, bias=None, **options):
    bias = np.zeros(routing.num_experts) if bias is None else np.array(bias)
    return reference.route(np.array(rows, np.float32), bias, routing, **options)


def test_the_bias_chooses_and_ties_go_to_the_lower_expert():
    routed = route([[0.5, 0.25, 0.5, 0.0], [0.0, -1, -0.0, -1]], Routing(4, 2), [0, 0.5, -0.0, 0])
    assert routed.indices.tolist() == [[1, 0], [0, 2]]
    assert routed.load.tolist() == [2, 1, 1, 0]


def test_margin_bins_are_quarter_octaves_from_the_nearest_flip():
    # 0.25 = 2**-2 is 18 octaves above 2**-20, so its key is 72; 0.75 = 1.5 * 2**-1 has 78.
    routed = route([[1.0, 0.75, 0.25, -np.inf]], Routing(4, 1))
    assert routed.histogram.argmax(1).tolist() == [127 - 72, 128 + 72, 128 + 78, 255]


def test_k3_bins_the_bias_that_would_reach_the_cutoff():
    # The cutoff is 0.5, so the experts need -0.5, 0 and 0.375, in 8 bins from -1 to 1.
    routed = route([[1.0, 0.5, 0.125]], Routing(3, 1, "k3", 8))
    assert routed.histogram.argmax(1).tolist() == [2, 4, 5]


def test_the_best_expert_loses_with_its_group_by_half_the_gap():
    # The strengths are 1 and 1.5: 0.25 more for each of the first group would let it in.
    routed = route([[1.0, 0.0, 0.75, 0.75]], Routing(4, 1, num_groups=2))
    assert routed.indices.tolist() == [[2]]
    assert routed.histogram.argmax(1).tolist() == [128 + 72, 128 + 78, 127, 128]


def test_masked_and_bad_rows_go_round_and_only_real_ones_are_reported():
    rows = [[1, 2, np.nan], [1, 2, 3], [np.inf, 0, 0], [-np.inf, 1, 2], [np.nan, 0, 0]]
    routed = route(rows, Routing(3, 2), mask=np.array([1, 0, 1, 1, 0]))
    assert routed.indices.tolist() == [[0, 1], [2, 0], [1, 2], [0, 1], [2, 0]]
    assert (routed.histogram.sum(), routed.load.sum(), routed.bad_rows.item()) == (0, 0, 3)


def test_jitter_shares_tied_tokens_evenly_and_differs_by_step():
    first, second = (route(np.ones((4000, 4)), Routing(4, 1), jitter_step=step) for step in (0, 1))
    assert abs(first.load - 1000).max() < 100
    assert 0.2 < (first.indices == second.indices).mean() < 0.3
    assert abs(reference.jitter_factors(0, 4000, 4) - 1).max() <= 2**-11


def test_the_wide_cases_reach_every_margin_bin():
    case = cases.Case(Routing(16, 8), "wide", tokens=3000)
    assert case.expected().histogram.sum(0).all()
