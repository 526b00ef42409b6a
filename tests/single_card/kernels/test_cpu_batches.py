"""The edges of the CPU kernel's batches and tiles, on each instruction set."""

import numpy as np
import pytest

from paddle_qb.kernels.routing import Routing, Weighting
from tests.support import cases
from tests.support.library_calls import Call, check_case


def case_of(scores, top_k):
    """These very scores, with no bias."""
    tokens, experts = scores.shape
    inputs = cases.Inputs(scores.astype("f4"), np.zeros(experts, "f4"), None, None)
    return cases.Case(Routing(experts, top_k), tokens=tokens).with_inputs(inputs)


@pytest.mark.parametrize("top_k", [1, 8, 17, 64])
def test_any_number_of_experts_may_tie_for_the_last_place(library, instruction_set, top_k):
    """Rows with few candidates share a batch with rows that have too many to rank."""
    rng, experts = np.random.default_rng(0), 150
    is_tied = np.arange(experts) <= rng.permutation(experts)[:, None]
    scores = np.where(is_tied, 1, rng.random(is_tied.shape))
    scores[:, : top_k // 2] += rng.random((experts, top_k // 2))
    check_case(
        library, case_of(rng.permuted(scores, axis=1), top_k), instruction_set=instruction_set
    )


@pytest.mark.parametrize("run", [1, 5, 6, 128], ids="{} alike".format)
def test_a_tile_may_fill_any_bins_of_the_passed_over(library, instruction_set, run):
    """From every bin in one tile to one bin for a whole tile, past both ends of the range."""
    rng, tokens, experts = np.random.default_rng(0), 3 * 128 + 5, 70
    exponents = np.repeat(rng.uniform(-44, 28, (tokens, 1)), run, axis=0)[:tokens]
    scores = -(2 ** (exponents + rng.uniform(-2, 2, experts)))
    scores[:, 0] = 0
    check_case(library, case_of(scores, 1), instruction_set=instruction_set)


def test_a_masked_row_saves_nothing_of_another(library, instruction_set):
    case = cases.Case(Routing(20, 3), tokens=300, masked=True, weighting=Weighting("softmax"))
    saved = Call(library, case, instruction_set=instruction_set).forward().read("saved")
    assert not saved[~case.inputs().mask, :2].any()
