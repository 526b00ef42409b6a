"""The CUDA source, on the emulator, gives the reference's integers."""

import pytest

from tests.support import cases
from tests.support.cases import Case, routing_of
from tests.support.host_library import route_case
from tests.support.reference import assert_same

pytestmark = pytest.mark.slow


def check(library, case):
    try:
        assert_same(route_case(library, case), case.expected())
    except AssertionError as error:
        raise AssertionError(f"{case!r}: {error}") from None


@pytest.mark.parametrize("shape", cases.SHAPES, ids=str)
def test_the_generated_shapes(library, gpu, shape):
    if shape[0] > 1000:
        gpu.thread_limit = 128  # or the time goes on a hundred blocks of idle threads
    for case in cases.sweep(shapes=[shape]):
        check(library, case)


def test_shapes_that_nobody_thought_of(library):
    for case in cases.random_cases(60):
        check(library, case)


@pytest.mark.parametrize("experts", [255, 256, 257, 1023, 1024, 1025, 4095])
def test_rows_that_end_at_a_batch_or_a_tournament(library, experts):
    for kind in ("ties", "sorted"):
        check(library, Case(routing_of((experts, 33, 1, 1)), kind, tokens=9, jitter_step=1))


@pytest.mark.parametrize("multiprocessors", [1, 3, 132])
@pytest.mark.parametrize("method", cases.METHODS)
def test_any_number_of_slices(library, gpu, multiprocessors, method):
    gpu.multiprocessors = multiprocessors
    check(library, Case(routing_of((40, 3, 4, 2), method), "not_finite", tokens=2051, masked=True))


@pytest.mark.parametrize("bins", [1, 382, 383, 510, 511, 1000, 1021, 65536])
def test_bins_that_do_and_do_not_fit_in_shared_memory(library, gpu, bins):
    gpu.shared_limit = 64 << 10
    check(library, Case(routing_of((35, 3, 1, 1), "k3", bins), "skewed", tokens=300))


@pytest.mark.parametrize(
    ("shape", "tokens"), [((3, 1, 1, 1), 2**17 + 11), ((4096, 2, 1024, 2), 2045)], ids=str
)
def test_a_second_chunk_goes_on_where_the_first_ended(library, gpu, shape, tokens):
    options = {"tokens": tokens, "dtype": "bfloat16", "masked": True, "jitter_step": 3}
    check(library, Case(routing_of(shape), "not_finite", **options))
    assert gpu.launches == 4


def test_counts_are_added_to_what_was_there(library):
    case = Case(routing_of((64, 8, 1, 1)), "not_finite")
    twice = route_case(library, case, into=route_case(library, case))
    indices, *counts = case.expected()
    assert_same(twice, [indices, *(2 * count for count in counts)])


@pytest.mark.parametrize(("method", "most_per_score"), [("margin", 0.07), ("k3", 0.25)])
def test_an_h100_makes_few_global_atomics(library, gpu, method, most_per_score):
    gpu.multiprocessors = 132
    check(library, Case(routing_of((896, 16, 1, 1), method), tokens=8192))
    print(f"{method}: {gpu.global_atomics:,} global atomics")
    assert 0 < gpu.global_atomics < most_per_score * 8192 * 896
