"""The GPU branch of native.py, from Paddle's `current_stream` down to the emulated kernel."""

from types import SimpleNamespace

import paddle
import pytest

from paddle_qb.kernels import native
from paddle_qb.kernels.counts import Counts
from tests.support.cases import Case, routing_of
from tests.support.reference import Routed, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="here the real GPU is tested"),
]

CASE = Case(routing_of((12, 2, 4, 2)), tokens=9)
DEVICE, STREAM = 1, 0x1230


class GpuPlace:
    def __init__(self, device):
        self.gpu_device_id = self.get_device_id = lambda: device
        self.is_cpu_place, self.is_gpu_place = lambda: False, lambda: True


class GpuStream:
    def __init__(self, device):
        self.place, self.cuda_stream = GpuPlace(device), STREAM + device


@pytest.mark.parametrize("is_counting", [True, False])
def test_it_runs_on_the_scores_device_and_its_current_stream(
    library, gpu, monkeypatch, is_counting
):
    given, counts = CASE.inputs(), Counts.zeros(CASE.routing)
    scores, bias = paddle.to_tensor(given.scores), paddle.to_tensor(given.bias)
    on_gpu = SimpleNamespace(
        place=GpuPlace(DEVICE), shape=scores.shape, dtype=scores.dtype, data_ptr=scores.data_ptr
    )
    empty = paddle._C_ops.empty
    with monkeypatch.context() as patch:  # what only a GPU build has
        patch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
        patch.setattr(paddle, "CUDAPlace", GpuPlace)
        patch.setattr(paddle.base.core, "CUDAStream", GpuStream)
        patch.setattr(paddle.base.core, "_get_current_stream", GpuStream)
        patch.setattr(paddle._C_ops, "empty", lambda *given: empty(*given[:2], scores.place))
        patch.setattr(native, "_load", {"cuda": library}.get)
        counted = counts if is_counting else None
        indices = native.route(on_gpu, bias, CASE.routing, None, counted, None)
    right, *right_counts = CASE.expected()
    assert_same(
        Routed(*(each.numpy() for each in (indices, *counts))),
        Routed(right, *(count * is_counting for count in right_counts)),
    )
    assert (gpu.launch_device, gpu.launch_stream) == (DEVICE, STREAM + DEVICE)
