"""The CPU side of the CUDA library: devices, streams, errors and the workspace."""

import numpy as np
import pytest

from paddle_qb.kernels.abi import KernelError, RouteArgs
from paddle_qb.kernels.routing import Weighting
from tests.support.cases import Case, routing_of
from tests.support.library_calls import Call, route_case
from tests.support.reference import assert_same

pytestmark = pytest.mark.slow

CASE = Case(routing_of((12, 2, 4, 2), "k3"), tokens=9)
AN_ERROR = 1


def test_it_runs_on_the_given_device_and_stream_and_goes_back(library, gpu):
    assert_same(route_case(library, CASE, device=1, stream=0x1230), CASE.expected())
    assert (gpu.launch_device, gpu.launch_stream, gpu.current_device) == (1, 0x1230, 0)


@pytest.mark.parametrize("export", ["backward", "count"])
def test_so_do_the_other_kernels(library, gpu, export):
    case = Case(CASE.routing, tokens=9, weighting=Weighting())
    call = Call(library, case, device=1, stream=0x1230).forward()
    gpu.launches, gpu.launch_device, gpu.launch_stream = 0, 0, 0
    getattr(call, export)()
    assert (gpu.launches, gpu.launch_device, gpu.launch_stream) == (1, 1, 0x1230)
    assert gpu.current_device == 0


def test_each_device_is_asked_for_its_shared_memory(library, gpu):
    for device in (0, 1):
        gpu.current_device = device
        assert_same(route_case(library, CASE, device=device), CASE.expected())


def test_a_device_that_is_not_there_is_named(library, gpu):
    with pytest.raises(KernelError, match="invalid device ordinal"):
        route_case(library, CASE, device=2)
    assert (gpu.launches, gpu.current_device, gpu.last_error) == (0, 0, 0)


def test_whichever_runtime_call_fails_it_is_reported_once(library, gpu):
    gpu.calls_until_failure = 1000
    route_case(library, CASE, device=1)
    calls = 1000 - gpu.calls_until_failure
    assert calls == 9
    for failing in range(calls):
        gpu.current_device, gpu.calls_until_failure = 0, failing
        with pytest.raises(KernelError, match="emulated CUDA error"):
            route_case(library, CASE, device=1)
        assert gpu.last_error == 0
        could_not_go_back = failing == calls - 1
        assert gpu.current_device == could_not_go_back


def test_an_earlier_error_is_neither_blamed_on_the_kernel_nor_swallowed(library, gpu):
    gpu.last_error = AN_ERROR
    assert_same(route_case(library, CASE), CASE.expected())
    assert gpu.last_error == AN_ERROR


def test_without_counts_one_kernel_runs_and_needs_no_workspace(library, gpu):
    given, indices = CASE.inputs(), np.zeros((CASE.tokens, 2), np.int64)
    arrays = {"scores": given.scores, "bias": given.bias, "indices": indices}
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    library.call("qb_route", RouteArgs.of(CASE.routing, "float32", tokens=CASE.tokens, **addresses))
    np.testing.assert_array_equal(indices, CASE.expected().indices)
    assert gpu.launches == 1


def test_no_tokens_launch_nothing(library, gpu):
    library.call("qb_route", RouteArgs.of(CASE.routing, "float32", tokens=0))
    assert gpu.launches == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"experts": 4100}, "experts <= 4096"),
        ({"top_k": 65}, "top_k"),
        ({"groups": 0}, "groups"),
        ({"groups": 5}, "groups"),
        ({"tokens": -1}, "tokens >= 0"),
        ({"bins": 65537}, "65536"),
        ({"dtype": 3}, "dtype"),
        ({"load": None}, "without another"),
        ({"control": 64}, "without another"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(library, gpu, fields, cause):
    with pytest.raises(KernelError, match=cause):
        route_case(library, CASE, **fields)
    assert gpu.launches == 0


@pytest.mark.parametrize("workspace", [None, 0x1002])
def test_a_missing_or_misaligned_workspace_is_refused(library, gpu, workspace):
    never_read = dict.fromkeys(["scores", "bias", "indices", "histogram", "load", "bad_rows"], 64)
    args = RouteArgs.of(CASE.routing, "float32", tokens=1, workspace=workspace, **never_read)
    with pytest.raises(KernelError, match="aligned to 4 bytes"):
        library.call("qb_route", args)
    assert gpu.launches == 0


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (896, 16, 1, 1), (4096, 8, 4096, 9)])
@pytest.mark.parametrize("method", ["margin", "k3"])
def test_the_workspace_is_bounded(library, shape, method):
    never_read = dict.fromkeys(["scores", "bias", "indices", "histogram", "load", "bad_rows"], 64)
    if method == "margin":
        never_read |= dict.fromkeys(["control", "steps", "gain", "drift"], 64)
    args = RouteArgs.of(routing_of(shape, method), "float32", tokens=2**40, **never_read)
    assert 0 < library.workspace_bytes(args) <= 16 << 20
