"""What gpu_check.py needs of Paddle or PyTorch: memory, a stream, graphs and ops to race."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from paddle_qb.kernels.routing import Routing

Tensor = Any


class Paddle:
    # Its pool would hide an access past a tensor's end from compute-sanitizer.
    UNPOOLED = "FLAGS_use_system_allocator"

    def __init__(self) -> None:
        self.module = importlib.import_module("paddle")
        self.name = f"Paddle {self.module.__version__}"
        self._cuda = self.module.device.cuda

    def use_gpu(self) -> bool:
        paddle = self.module
        is_cuda = paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()
        if usable := is_cuda and self._cuda.device_count() > 0:
            paddle.set_device("gpu:0")
        return usable

    def gpu(self) -> tuple[str, tuple[int, int]]:
        return self._cuda.get_device_name(0), self._cuda.get_device_capability(0)

    def stream(self) -> int:
        return self.module.device.current_stream(self.module.CUDAPlace(0)).stream_base.cuda_stream

    def synchronize(self) -> None:
        self.module.device.synchronize()

    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        graph = importlib.import_module("paddle.device.cuda.graphs").CUDAGraph()
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
        return graph.replay

    def upload(self, array: np.ndarray) -> Tensor:
        return self.module.to_tensor(array)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def plain_ops(self, scores: Tensor, bias: Tensor, routing: Routing, counts: Tensor) -> Tensor:
        return importlib.import_module("bench").plain_ops(scores, bias, routing, counts)


class Torch:
    UNPOOLED = "PYTORCH_NO_CUDA_MEMORY_CACHING"

    def __init__(self) -> None:
        self.module = importlib.import_module("torch")
        self.name = f"PyTorch {self.module.__version__}"
        self._cuda = self.module.cuda
        self._device = "cpu"

    def use_gpu(self) -> bool:
        if usable := bool(self.module.version.cuda) and self._cuda.is_available():
            self._device = "cuda:0"
        return usable

    def gpu(self) -> tuple[str, tuple[int, int]]:
        return self._cuda.get_device_name(0), self._cuda.get_device_capability(0)

    def stream(self) -> int:
        return self._cuda.current_stream().cuda_stream

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        graph = self._cuda.CUDAGraph()
        with self._cuda.graph(graph):
            call()
        return graph.replay

    def upload(self, array: np.ndarray) -> Tensor:
        # Only the bits of bfloat16 matter, and older releases have no uint16.
        array = array.view(np.int16) if array.dtype == np.uint16 else array
        return self.module.tensor(array, device=self._device)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.cpu().numpy()

    def plain_ops(self, scores: Tensor, bias: Tensor, routing: Routing, counts: Tensor) -> Tensor:
        """The ops of bench.plain_ops, one for one."""
        torch, (experts, bins) = self.module, counts.shape
        biased = scores + bias
        if routing.num_groups > 1:
            grouped = biased.view(len(scores), routing.num_groups, -1)
            strength = grouped.topk(2).values.sum(-1)
            strongest = strength.topk(routing.top_groups).indices
            allowed = torch.zeros_like(strength).scatter_(-1, strongest, 1.0)
            biased = (grouped * allowed.unsqueeze(-1)).view_as(biased)
        indices = biased.topk(routing.top_k).indices
        cutoff = biased.topk(routing.top_k + 1).values[:, -1:]
        low, span = -1.0, 2.0
        cells = ((cutoff - scores - low) / span * bins).long().clamp(0, bins - 1)
        cells = (cells + torch.arange(experts, device=scores.device) * bins).view(-1)
        added = counts.new_zeros(experts * bins)
        added.scatter_add_(0, cells, counts.new_ones(len(cells)))
        counts.add_(added.view_as(counts))
        return indices


Framework = Paddle | Torch
FRAMEWORKS: dict[str, type[Framework]] = {"paddle": Paddle, "torch": Torch}


def first_with_a_gpu(names: list[str]) -> tuple[str, Framework] | None:
    for name in names:
        with contextlib.suppress(ImportError, OSError):
            framework = FRAMEWORKS[name]()
            if framework.use_gpu():
                return name, framework
    return None
