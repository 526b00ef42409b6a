"""The CUDA source, on the emulator, gives the reference's integers."""

import numpy as np
import pytest

from paddle_qb.kernels.routing import SCORES, Weighting
from tests.support import cases
from tests.support.cases import Case, routing_of
from tests.support.library_calls import Call, check_case, check_count
from tests.support.reference import assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", cases.SHAPES, ids=str)
def test_the_generated_shapes(library, gpu, shape):
    if shape[0] > 1000:
        gpu.thread_limit = 128  # or the time goes on a hundred blocks of idle threads
    for case in cases.sweep(shapes=[shape], max_scores=12_000):
        check_case(library, case)


def test_shapes_that_nobody_thought_of(library):
    for case in cases.random_cases(60):
        check_case(library, case)


@pytest.mark.parametrize("experts", [255, 256, 257, 1023, 1024, 1025, 4095])
def test_rows_that_end_at_a_batch_or_a_tournament(library, experts):
    for kind in ("ties", "sorted"):
        check_case(library, Case(routing_of((experts, 33, 1, 1)), kind, tokens=9, jitter_step=1))


@pytest.mark.parametrize("multiprocessors", [1, 3, 132])
@pytest.mark.parametrize("method", cases.METHODS)
def test_any_number_of_slices(library, gpu, multiprocessors, method):
    gpu.multiprocessors = multiprocessors
    check_case(
        library, Case(routing_of((40, 3, 4, 2), method), "not_finite", tokens=2051, masked=True)
    )


@pytest.mark.parametrize("bins", [1, 256, 257, 383, 384, 511, 512, 1000, 1023, 65536])
def test_bins_that_do_and_do_not_fit_in_shared_memory(library, gpu, bins):
    gpu.shared_limit = 64 << 10
    check_case(library, Case(routing_of((35, 3, 1, 1), "k3", bins), "skewed", tokens=300))


@pytest.mark.parametrize(
    ("shape", "tokens"), [((3, 1, 1, 1), 2**17 + 11), ((4096, 2, 1024, 2), 4100)], ids=str
)
def test_a_second_chunk_goes_on_where_the_first_ended(library, gpu, shape, tokens):
    options = {"tokens": tokens, "dtype": "bfloat16", "masked": True, "jitter_step": 3}
    options["weighting"] = Weighting(renormalize=True)
    check_case(library, Case(routing_of(shape), "not_finite", **options))
    assert gpu.launches == 2 * 2 + 1  # and one for backward


@pytest.mark.parametrize("score", [None, *SCORES])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_every_weighting(library, score, renormalize, is_given):
    options = {"weighting": Weighting(score, renormalize, 2.5), "is_given": is_given}
    check_case(library, Case(routing_of((300, 40, 1, 1)), "logits", 20, masked=True, **options))


@pytest.mark.parametrize("offset", [1, 7, 16])
def test_padding_finds_its_turn_in_a_mask_at_any_address(library, offset):
    case = Case(routing_of((5, 2, 1, 1)), tokens=1100, masked=True)
    bytes_of_mask = np.r_[np.ones(offset), case.inputs().mask * (1 + np.arange(1100) % 255)].astype(
        "u1"
    )
    check_case(library, case, mask=bytes_of_mask.ctypes.data + offset)


def test_loads_are_counted_without_a_histogram(library, gpu):
    case = Case(routing_of((40, 3, 4, 2)), "not_finite", 300, masked=True)
    wanted = case.expected()
    check_case(
        library, case, wanted=wanted._replace(histogram=0 * wanted.histogram), histogram=None
    )


@pytest.mark.parametrize("thread_limit", [32, 1024])
def test_choices_made_elsewhere_are_counted_in_one_launch(library, gpu, thread_limit):
    gpu.thread_limit = thread_limit
    for indices, mask, experts in cases.counting_cases():
        before = gpu.launches
        check_count(library, indices, mask, experts)
        calls = 1 if mask is None else 2  # The second counts the masked rows.
        assert gpu.launches - before == calls


def test_counts_are_added_to_what_was_there(library):
    case = Case(routing_of((64, 8, 1, 1)), "not_finite")
    twice = Call(library, case).forward().forward().routed()
    indices, *counts = case.expected()
    assert_same(twice, [indices, *(2 * count for count in counts)])


@pytest.mark.parametrize(("method", "most_per_score"), [("margin", 0.07), ("k3", 0.25)])
def test_an_h100_makes_few_global_atomics(library, gpu, method, most_per_score):
    gpu.multiprocessors = 132
    check_case(library, Case(routing_of((896, 16, 1, 1), method), tokens=8192))
    print(f"{method}: {gpu.global_atomics:,} global atomics")
    assert 0 < gpu.global_atomics < most_per_score * 8192 * 896
