"""What gpu_check.py needs of Paddle or PyTorch: memory, a stream, graphs and ops to race."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from paddle_qb.kernels.abi import BackwardArgs, Library, RouteArgs, saved_words
from paddle_qb.kernels.routing import Routing, Weighting

Tensor = Any
Router = Callable[[Tensor, Tensor], Tensor]  # (logits, bias) -> weights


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

    def leaf(self, array: np.ndarray) -> Tensor:
        return self.module.to_tensor(array, stop_gradient=False)

    def grad(self, output: Tensor, leaf: Tensor, upstream: Tensor) -> Tensor:
        return self.module.grad(output, leaf, upstream)[0]

    def gather(self, scores: Tensor, indices: Tensor) -> Tensor:
        return self.module.index_sample(scores, indices)

    def compiled(self, router: Router, *inputs: Tensor) -> None:
        """Only PyTorch's compiler is raced."""

    def our_router(self, library: Library, routing: Routing, weighting: Weighting) -> Router:
        """The Python that training runs, over the library that was just built."""
        from paddle_qb.kernels import native
        from paddle_qb.kernels.counts import Counts
        from paddle_qb.kernels.dispatch import RouterKernel

        kernel, counts = RouterKernel(routing), Counts.zeros(routing)

        def route(logits: Tensor, bias: Tensor) -> Tensor:
            return kernel.route(logits, bias, weighting, None, counts, 0)[0]

        zeros = self.module.zeros([1, routing.num_experts], "float32")
        with mock.patch.object(native, "library_for", lambda place: library):
            route(zeros, zeros)  # The kernel keeps the library of its first call.
        return route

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

    def leaf(self, array: np.ndarray) -> Tensor:
        return self.upload(array).requires_grad_()

    def grad(self, output: Tensor, leaf: Tensor, upstream: Tensor) -> Tensor:
        return self.module.autograd.grad(output, leaf, upstream)[0]

    def gather(self, scores: Tensor, indices: Tensor) -> Tensor:
        return scores.gather(-1, indices)

    def compiled(self, router: Router, *inputs: Tensor) -> Router | None:
        """None where the compiler does not work, as without Triton."""
        self.module.compiler.reset()  # or it would give up on a function after eight shapes
        try:
            compiled = self.module.compile(router, dynamic=False)
            compiled(*inputs).sum().backward()
        except Exception as error:
            print(f"torch.compile is left out: {str(error).strip().splitlines()[0]}")
            return None
        return compiled

    def our_router(self, library: Library, routing: Routing, weighting: Weighting) -> Router:
        """What native.py does for each call, on PyTorch's tensors, without the checks."""
        torch, stream, k = self.module, self.stream, routing.top_k
        sizes = {"histogram": routing.num_experts * routing.num_bins, "bad_rows": 1}
        sizes |= dict.fromkeys(["load", "micro_batch"], routing.num_experts)
        counts = {name: self.upload(np.zeros(size, np.int32)) for name, size in sizes.items()}
        template = RouteArgs.of(routing, "float32", weighting)

        def point(args: RouteArgs | BackwardArgs, **tensors: Tensor) -> None:
            for name, tensor in tensors.items():
                setattr(args, name, tensor.data_ptr())

        class Route(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, logits: Tensor, bias: Tensor) -> Tensor:
                args, tokens = RouteArgs.from_buffer_copy(template), len(logits)
                args.tokens, args.stream = tokens, stream()
                weights, indices = (
                    logits.new_empty(tokens, k),
                    logits.new_empty(tokens, k, dtype=torch.int64),
                )
                context.saved = logits.new_empty(tokens, saved_words(k), dtype=torch.int32)
                point(
                    args,
                    scores=logits,
                    bias=bias,
                    indices=indices,
                    weights=weights,
                    saved=context.saved,
                    **counts,
                )
                workspace = logits.new_empty(library.workspace_bytes(args), dtype=torch.uint8)
                point(args, workspace=workspace)
                library.call("qb_route", args)
                return weights

            @staticmethod
            def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
                upstream, tokens, experts = (
                    upstream.contiguous(),
                    len(upstream),
                    routing.num_experts,
                )
                args = BackwardArgs(tokens=tokens, experts=experts, top_k=k, stream=stream())
                gradient = upstream.new_empty(tokens, experts)
                point(args, saved=context.saved, weights_grad=upstream, logits_grad=gradient)
                library.call("qb_route_backward", args)
                return gradient, None

        assert not weighting.uses_whole_row
        return Route.apply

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
