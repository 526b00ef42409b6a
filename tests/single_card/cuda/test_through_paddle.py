"""The GPU branch of native.py, from Paddle's `current_stream` down to the emulated kernel."""

import paddle
import pytest

from paddle_qb.kernels import native
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Weighting
from tests.support.cases import Case, routing_of
from tests.support.reference import Routed, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="here the real GPU is tested"),
]

CASE = Case(routing_of((12, 2, 4, 2)), tokens=9, weighting=Weighting())
DEVICE, STREAM = 1, 0x1230


class GpuPlace:
    def __init__(self, device):
        self.gpu_device_id = lambda: device
        self.is_cpu_place, self.is_gpu_place = lambda: False, lambda: True


class GpuStream:
    def __init__(self, device):
        self.cuda_stream = STREAM + device


@pytest.mark.parametrize("is_counting", [True, False])
def test_it_runs_on_the_scores_device_and_its_current_stream(
    library, gpu, monkeypatch, is_counting
):
    given, counts, recounted = CASE.inputs(), Counts.zeros(CASE.routing), Counts.zeros(CASE.routing)
    scores, bias = paddle.to_tensor(given.scores), paddle.to_tensor(given.bias)
    empty = paddle._C_ops.empty
    with monkeypatch.context() as patch:  # what only a GPU build has
        patch.setattr(paddle.base.core, "_get_current_stream", GpuStream)
        patch.setattr(native, "empty", lambda *given: empty(*given[:2], scores.place))
        patch.setattr(native, "unwritten_floats", lambda shape, _: paddle.zeros(shape))
        patch.setattr(native, "_load", {"cuda": library}.get)
        counted = counts if is_counting else None
        kind = CASE.routing, CASE.weighting, scores.dtype, GpuPlace(DEVICE)
        router = native.NativeRouter(*kind, counted)
        saved = router.empty_saved([CASE.tokens])
        weights, indices = router.route(scores, bias, saved=saved)
        gradient = router.backward(paddle.to_tensor(CASE.weights_grad()), saved, None)
        native.NativeRouter(*kind, recounted).count(indices, None, 0)
    right, *right_counts = CASE.expected()
    assert_same(
        Routed(*(each.numpy() for each in (indices, *counts[:3]))),
        Routed(right, *(count * is_counting for count in right_counts)),
    )
    CASE.assert_weighed(right, weights.numpy(), gradient.numpy())
    assert recounted.micro_batches.tolist() == [CASE.expected().load.tolist()]
    assert (gpu.launch_device, gpu.launch_stream) == (DEVICE, STREAM + DEVICE)
