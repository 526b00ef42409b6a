"""A kernel is tested at first use, and training goes on without one that fails."""

import dataclasses
import pickle

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state

import paddle_qb as qb
from paddle_qb.kernels import dispatch, native, plain, toolchain
from paddle_qb.kernels.abi import DTYPES
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import SCORES, Routing, Weighting
from tests.single_card.kernels.on_paddle import (
    WatchedLibrary,
    check_case,
    count_twice,
    refuse_to_launch,
    tensor,
)
from tests.support import cases

pytestmark = pytest.mark.usefixtures("first_use")

CASE = cases.Case(Routing(12, 2, num_groups=3, top_groups=2), "not_finite", 20, "bfloat16")
SELF_TEST = [139] * 3
FAULTS = {
    "miscounts": count_twice,
    "ignores the mask": lambda args: setattr(args, "mask", None),
    "counts in no row": lambda args: setattr(args, "micro_batch", None),
    "spreads all padding": lambda args: setattr(args, "routes_masked", 0),
    "ignores jitter": lambda args: setattr(args, "jitter_step", None),
    "ignores groups": lambda args: setattr(args, "top_groups", args.groups),
    "misreads the dtype": lambda args: setattr(args, "dtype", DTYPES["float16"]),
    "drops the last row": lambda args: setattr(args, "tokens", args.tokens - 1),
}


@pytest.fixture
def install(monkeypatch):
    def install_library(spoil=None):
        library = WatchedLibrary(spoil)
        monkeypatch.setattr(native, "_load", lambda device: library)
        return library

    return install_library


def describe():
    return dispatch.describe(CASE.routing, CASE.dtype, paddle.CPUPlace())


def assert_routes_rightly(case=CASE):
    check_case(case)


def test_each_combination_is_tested_once_and_in_silence(install, our_warnings):
    library = install()
    others = {"dtype": "float32"}, {"routing": Routing(12, 2)}, {"routing": Routing(12, 2, "k3")}
    for case in [CASE, *(dataclasses.replace(CASE, **change) for change in others)]:
        assert_routes_rightly(case)
        assert_routes_rightly(case)
    assert library.calls == [*SELF_TEST, 20, 20] * 4
    assert describe().startswith(f"native CPU ({library.instruction_sets()[-1]}, ")
    assert our_warnings() == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_never_sees_real_tokens(install, our_warnings, fault):
    library = install(FAULTS[fault])
    assert_routes_rightly()
    assert_routes_rightly()
    assert library.calls == SELF_TEST
    (warning,) = our_warnings()
    assert "plain ops" in warning and "failed its check" in warning and "num_experts=12" in warning
    assert describe().startswith("plain ops (the kernel failed its check")


def spoil_if(field, change):
    """Only the arguments of the call that has `field`."""
    return lambda args: hasattr(args, field) and change(args)


WEIGHING_FAULTS = {
    "indices": spoil_if("score", lambda args: setattr(args, "score", 1)),
    "weights": spoil_if("scale", lambda args: setattr(args, "scale", 1.01)),
    "weights of given indices": spoil_if(
        "is_given", lambda args: setattr(args, "routes_masked", args.is_given or args.routes_masked)
    ),
    "gradient": spoil_if("logits_grad", lambda args: setattr(args, "logits", None)),
}


@pytest.mark.parametrize("wrong", WEIGHING_FAULTS)
def test_wrong_weights_or_gradients_fall_back_too(install, our_warnings, wrong):
    library = install(WEIGHING_FAULTS[wrong])
    check_case(cases.Case(Routing(12, 2), "logits", 20, weighting=Weighting("softmax")))
    (warning,) = our_warnings()
    assert f"`{wrong}` differ" in warning and 20 not in library.calls


@pytest.mark.parametrize(("spoil", "calls"), [(None, [*SELF_TEST, 1]), (count_twice, SELF_TEST)])
def test_the_kernel_that_counts_is_tested_too(install, our_warnings, spoil, calls):
    library, counts = install(spoil), Counts.zeros(Routing(3, 1))
    dispatch.RouterKernel(Routing(3, 1)).count(tensor([[2, 0]]), None, counts, None)
    assert (counts.load.tolist(), library.calls) == ([1, 0, 1], calls)
    assert len(our_warnings()) == bool(spoil)


def test_a_kernel_in_use_follows_the_switch_and_the_end_of_a_capture(install, monkeypatch):
    library, kernel = install(), dispatch.RouterKernel(Routing(3, 1))
    for switch, is_capturing, calls in [
        ("", True, 0),
        ("", False, 4),
        ("plain", False, 4),
        ("", True, 5),
    ]:
        monkeypatch.setenv("PADDLE_QB_KERNEL", switch)
        monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda so=is_capturing: so)
        kernel.route(paddle.ones([2, 3]), paddle.zeros([3]), None)
        assert len(library.calls) == calls


def test_a_kernel_that_cannot_launch_gives_one_warning_for_all_shapes(install, our_warnings):
    install(refuse_to_launch)
    assert_routes_rightly()
    assert_routes_rightly(cases.Case(Routing(5, 1)))
    (warning,) = our_warnings()
    assert "lacks that instruction set" in warning


def test_an_error_of_paddles_on_the_way_to_the_kernel_falls_back_too(install, our_warnings):
    install(lambda args: paddle.device.no_such_stream)
    assert_routes_rightly()
    (warning,) = our_warnings()
    assert "cannot run on Place(cpu)" in warning and "no_such_stream" in warning


@pytest.mark.parametrize("path", ["native", "plain"])
def test_scores_off_the_first_gpu_get_no_tensor_on_it(monkeypatch, path):
    """Told to use a tensor's own `place`, a GPU build of Paddle goes looking for its first GPU."""
    real_route = dispatch.RouterKernel.route

    def route_as_a_gpu_build(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(paddle.base.core, "is_compiled_with_cuda", lambda: True)
            patch.setattr(paddle.base.core, "get_cuda_device_count", lambda: 1, raising=False)
            patch.setattr(paddle.base.framework, "_cuda_ids", lambda: pytest.fail("it took GPU 0"))
            return real_route(*arguments, **options)

    monkeypatch.setenv("PADDLE_QB_KERNEL", path)
    monkeypatch.setattr(dispatch.RouterKernel, "route", route_as_a_gpu_build)
    assert_routes_rightly()


@pytest.mark.parametrize("path", ["native", "plain"])
def test_both_paths_work_with_paddles_strides_off(monkeypatch, path):
    monkeypatch.setenv("PADDLE_QB_KERNEL", path)
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        assert_routes_rightly()
    finally:
        paddle.set_flags(before)


def test_a_kernel_that_was_not_built_says_why_and_how_to_get_it(
    monkeypatch, tmp_path, our_warnings
):
    monkeypatch.setattr(toolchain, "library_path", lambda device: tmp_path / "absent.so")
    monkeypatch.setattr(toolchain, "build_record", lambda device: {"error": "no compiler"})
    monkeypatch.setattr(native, "_load", native._load.__wrapped__)
    assert_routes_rightly()
    (warning,) = our_warnings()
    assert "CPU kernel was not built (no compiler)" in warning
    assert toolchain.REBUILD_COMMAND in warning
    with pytest.raises(RuntimeError, match=r"CUDA kernel was not built .* nvcc on PATH"):
        native._load("cuda")


def test_plain_can_be_forced(install, monkeypatch, our_warnings):
    library = install()
    monkeypatch.setenv("PADDLE_QB_KERNEL", "plain")
    assert_routes_rightly()
    assert (library.calls, our_warnings()) == ([], [])
    assert describe() == "plain ops (PADDLE_QB_KERNEL=plain)"


def test_forcing_native_turns_the_fallback_into_an_error(install, monkeypatch):
    install(count_twice)
    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    with pytest.raises(ValueError, match=r"PADDLE_QB_KERNEL=native, but .* `load` differ"):
        check_case(CASE)


@pytest.mark.parametrize(
    ("name", "value"),
    [("PADDLE_QB_KERNEL", "fast"), ("PADDLE_QB_THREADS", "0"), ("PADDLE_QB_THREADS", "two")],
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .* not '{value}'"):
        check_case(CASE)


def test_the_ranks_of_one_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    for ranks, threads in [(1, 8), (8, 4), (64, 1)]:
        monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(ranks))
        assert native._thread_count.__wrapped__("") == threads


def test_the_self_test_waits_for_the_end_of_graph_capture(install, monkeypatch, our_warnings):
    library = install()
    with monkeypatch.context() as patch:
        patch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: True)
        assert_routes_rightly()
        assert library.calls == []
    (warning,) = our_warnings()
    assert "run one step before capturing" in warning
    assert_routes_rightly()
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: True)
    assert_routes_rightly()
    assert library.calls == [*SELF_TEST, 20, 20]


def test_a_forced_kernel_is_captured_untested(install, monkeypatch):
    library = install()
    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: True)
    assert_routes_rightly()
    assert library.calls == [20]


def test_the_self_test_leaves_random_states_alone(install):
    def draws_after(action):
        paddle.seed(1)
        np.random.seed(1)
        action()
        return paddle.rand([4]).tolist(), pickle.dumps(np.random.get_state())

    library = install()
    assert draws_after(describe) == draws_after(lambda: None)
    assert library.calls == SELF_TEST


def test_amp_is_off_for_plain_ops_and_comes_back(monkeypatch):
    """`auto_cast` does nothing on a CPU, so this sets what it would set on a GPU."""
    tracer, levels = paddle.base.framework._dygraph_tracer(), paddle.base.core.AmpLevel
    real_route, seen = plain._select, []

    def watched_route(*arguments):
        seen.append(tracer._amp_level)
        return real_route(*arguments)

    monkeypatch.setattr(plain, "_select", watched_route)
    monkeypatch.setattr(amp_global_state(), "amp_dtype", "bfloat16")
    monkeypatch.setattr(tracer, "_amp_dtype", "bfloat16")
    monkeypatch.setattr(tracer, "_amp_level", levels.O2)
    assert describe().startswith("native")
    monkeypatch.setenv("PADDLE_QB_KERNEL", "plain")
    assert_routes_rightly()
    assert seen == [levels.O0] * 6  # the first-use check's five calls, and ours
    assert (tracer._amp_level, amp_global_state().amp_dtype) == (levels.O2, "bfloat16")


def test_the_check_for_nan_is_not_shown_memory_that_is_yet_to_be_written():
    router, hidden = qb.QuantileRouter(8, 16, 4), paddle.randn([64, 8])
    for _ in range(5):
        freed = [paddle.full([size], np.nan) for size in (64 * 4, 64 * 16) * 30]
        del freed
        paddle.set_flags({"FLAGS_check_nan_inf": True})
        try:
            router(hidden)[0].sum().backward()
        finally:
            paddle.set_flags({"FLAGS_check_nan_inf": False})
    assert np.isfinite(router.gate.weight.grad.numpy()).all()


def test_the_self_test_survives_a_16_bit_default_and_the_check_for_nan(our_warnings):
    paddle.set_default_dtype("bfloat16")
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        assert describe().startswith("native")
        for score in SCORES:
            router = qb.QuantileRouter(4, 12, 2, score=score)
            router(paddle.ones([9, 4], "float32"), paddle.arange(9) < 7)[0].sum().backward()
        assert our_warnings() == []
        assert paddle.get_flags("FLAGS_check_nan_inf") == {"FLAGS_check_nan_inf": True}
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})
        paddle.set_default_dtype("float32")
