"""The CPU library behind its C ABI, on each instruction set that this machine has."""

import ctypes
import functools
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import INSTRUCTION_SETS, CountArgs, KernelError, Library
from paddle_qb.kernels.routing import SCORES, Routing, Weighting
from tests.support import cases
from tests.support.library_calls import Call, check_case, check_count, route_case
from tests.support.reference import SCORE_FUNCTIONS, assert_same

MANY_TOKENS = [
    cases.Case(
        cases.routing_of((256, 8, 8, 4)),
        "not_finite",
        2100,
        masked=True,
        jitter_step=3,
        control=(8, -1.0),
    ),
    cases.Case(cases.routing_of((300, 5, 1, 1), "k3", 100), "skewed", 1801, "bfloat16"),
    cases.Case(Routing(200, 6), "logits", 1500, masked=True, weighting=Weighting("softmax")),
]
expected = functools.cache(cases.Case.expected)


def assert_as_the_reference(library, case):
    wanted = case.expected()
    for name in library.instruction_sets():
        check_case(library, case, wanted=wanted, instruction_set=INSTRUCTION_SETS[name])


@pytest.mark.parametrize("kind", cases.KINDS)
def test_the_usual_shapes_are_as_the_reference(library, kind):
    for case in cases.sweep(shapes=cases.BENCHMARK_SHAPES, kinds=[kind], max_scores=10_000):
        assert_as_the_reference(library, case)


@pytest.mark.slow
@pytest.mark.parametrize("shape", cases.SHAPES, ids=str)
def test_awkward_shapes_are_as_the_reference(library, shape):
    for case in cases.sweep(shapes=[shape], max_scores=12_000, seed=[1, *shape]):
        assert_as_the_reference(library, case)


@pytest.mark.slow
def test_random_shapes_are_as_the_reference(library):
    for case in cases.random_cases(350, max_scores=10_000):
        assert_as_the_reference(library, case)


@pytest.mark.parametrize("spread_masked", [True, False])
def test_the_control_counts_rows_that_only_the_layers_own_bias_spoils(library, spread_masked):
    drawn = cases.Case(Routing(20, 3), masked=True, spread_masked=spread_masked, control=(7, 1.0))
    inputs = drawn.inputs()
    inputs.bias[0] = np.nan
    case = drawn.with_inputs(inputs)
    assert case.expected().load.sum() == 0
    assert case.expected_control().sum() == 3 * case.inputs().mask.sum()
    assert_as_the_reference(library, case)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_is_widened_exactly(library, dtype):
    class EveryValue(cases.Case):
        """Each value beside its neighbour, so that the histogram holds their difference."""

        def inputs(self):
            bits = (np.arange(2**16)[:, None] + [0, 1]).astype(np.uint16)
            scores = bits if dtype == "bfloat16" else bits.view(np.float16)
            return cases.Inputs(scores, np.zeros(2, np.float32), None, None)

    assert_as_the_reference(library, EveryValue(Routing(2, 1), tokens=2**16, dtype=dtype))


@pytest.mark.parametrize("score", SCORES)
def test_each_score_has_the_references_very_bits(library, score):
    """Each expert's bias cancels its score, so one wrong bit would break the tie."""
    logits = np.random.default_rng(0).normal(0, [[0.01], [1], [5], [40]], (4, 999)).astype("f4")
    for row in logits[:, None]:
        inputs = cases.Inputs(row, -SCORE_FUNCTIONS[score](row)[0], None, None)
        case = cases.Case(Routing(999, 64), tokens=1, weighting=Weighting(score))
        case = case.with_inputs(inputs)
        assert case.expected().indices.tolist() == [list(range(64))]
        assert_as_the_reference(library, case)


def test_choices_made_elsewhere_are_counted(library):
    for case in cases.counting_cases():
        check_count(library, *case)
    for fields in ({"index_bytes": 2}, {"experts": 4097}, {"load": None}):
        with pytest.raises(KernelError):
            library.call(
                "qb_count",
                CountArgs(
                    **{
                        "tokens": 1,
                        "top_k": 1,
                        "experts": 1,
                        "index_bytes": 4,
                        "indices": 8,
                        "load": 8,
                    }
                    | fields
                ),
            )


def test_counts_are_added_to_and_may_be_left_out(library, instruction_set):
    case = cases.Case(Routing(20, 3), "not_finite")
    call = functools.partial(Call, library, case, instruction_set=instruction_set)
    indices, *counts = case.expected()
    assert_same(call().forward().forward().routed(), [indices, *(2 * each for each in counts)])
    uncounted = call(histogram=None, load=None, bad_rows=None, micro_batch=None).forward().routed()
    assert_same(uncounted, [indices, *(0 * each for each in counts)])


@pytest.mark.slow
@pytest.mark.parametrize("case", MANY_TOKENS, ids=str)
def test_threads_give_the_same_integers(library, instruction_set, case):
    for threads in (0, 2, 4):
        check_case(
            library, case, wanted=expected(case), threads=threads, instruction_set=instruction_set
        )


@pytest.mark.slow
def test_several_callers_share_the_threads(library):
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda case: route_case(library, case, threads=3), MANY_TOKENS * 4)
    for case, routed in zip(MANY_TOKENS * 4, results, strict=True):
        assert_same(routed, expected(case))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("suite", ["fork", "leave"], ids=["a forked child's own", "none at exit"])
def test_the_threads_belong_to_one_running_process(suite, request):
    command = [sys.executable, "-m", "tests.single_card.kernels.run_cases", suite]
    command.append(toolchain.library_path("cpu"))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # whose threads would be counted too
    subprocess.run(command, cwd=request.config.rootpath, env=environment, check=True, timeout=300)


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="sets MXCSR"
)
def test_a_process_that_flushes_denormals_changes_nothing_and_is_not_changed(library):
    case = cases.Case(Routing(256, 8), "denormals", tokens=1100)
    given, wanted = case.inputs(), case.expected()
    made_beforehand = case.with_inputs(given)
    tiny = np.array([1e-45], np.float32)
    libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual)
    flushing = type(usual)(*usual[:7], usual[7] | 0x8040)  # flush to zero, denormals are zero
    libm.fesetenv(flushing)
    try:
        routed = route_case(library, made_beforehand, threads=2)
        still_flushes = (tiny + tiny).tobytes() == bytes(4)
    finally:
        libm.fesetenv(usual)
    assert_same(routed, wanted)
    assert still_flushes


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tokens": -1}, "tokens >= 0"),
        ({"experts": 4097}, "experts <= 4096"),
        ({"top_k": 0}, "top_k from 1"),
        ({"top_k": 8}, "below experts"),
        ({"groups": 0}, "groups must divide"),
        ({"groups": 3}, "groups must divide"),
        ({"groups": 4}, "more than top_k"),
        ({"bins": 255}, "margin with 256 bins"),
        ({"method": 2}, "method"),
        ({"dtype": 3}, "dtype"),
        ({"scores": None}, "is missing"),
        ({"load": None}, "without another"),
        ({"score": 4}, "score must be"),
        ({"is_given": 1}, "without another"),
        ({"instruction_set": 99}, "lacks that instruction set"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_by_name(library, fields, cause):
    with pytest.raises(KernelError, match=cause):
        route_case(library, cases.Case(Routing(8, 2)), **fields)


def test_a_library_of_another_version_or_none_at_all_is_refused(tmp_path, monkeypatch):
    (tmp_path / "cut.so").write_bytes(b"\x7fELF")
    with pytest.raises(KernelError, match=r"cannot load .*cut\.so"):
        Library(tmp_path / "cut.so")
    monkeypatch.setattr("paddle_qb.kernels.abi.ABI_VERSION", 1)
    with pytest.raises(KernelError, match=r"ABI version \d+, not 1"):
        Library(toolchain.library_path("cpu"))
