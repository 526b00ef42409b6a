"""Routes through the native kernel where it has proved itself, and through plain ops elsewhere.

Both give the same integers and neither is collective, so each rank chooses by itself.
"""

from __future__ import annotations

import paddle

from paddle_qb import _compat
from paddle_qb._compat import Place
from paddle_qb.kernels import fallback, native, plain
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.proof import prove
from paddle_qb.kernels.routing import Routing, Weighting


class RouterKernel:
    """One routed layer's calls to the kernels, as csrc/qb.h defines them."""

    def __init__(self, routing: Routing) -> None:
        self.routing = routing

    def select(
        self,
        scores: paddle.Tensor,  # [..., E]
        bias: paddle.Tensor,  # float32 [E] or [1, E]
        mask: paddle.Tensor | None = None,  # [...], true for a real token
        counts: Counts | None = None,
        row: int | None = None,
        jitter_step: paddle.Tensor | None = None,  # int64 [1]
        spread_masked: bool = True,
    ) -> paddle.Tensor:  # int64 [..., k]
        """Each token's experts. Adds to `counts` in place."""
        routing, leading = self.routing, scores.shape[:-1]
        rows, bias = scores.detach().reshape([-1, routing.num_experts]), bias.detach().flatten()
        mask = None if mask is None else mask.astype("bool").flatten()
        if counts is not None and counts.histogram is None:
            counts = counts._replace(histogram=Counts.zeros(routing).histogram)
        before = None if counts is None or row is None else counts.load.clone()
        indices = route(rows, bias, routing, mask=mask, counts=counts, jitter_step=jitter_step)
        if counts is not None and before is not None:
            counts.micro_batches[row] += counts.load - before
        if mask is not None and not spread_masked:
            indices = route(rows, bias, routing, jitter_step=jitter_step)
        return indices.reshape([*leading, routing.top_k])

    def route(
        self,
        logits: paddle.Tensor,
        bias: paddle.Tensor,
        weighting: Weighting,
        mask: paddle.Tensor | None = None,
        counts: Counts | None = None,
        row: int | None = None,
        jitter_step: paddle.Tensor | None = None,
        spread_masked: bool = True,
        given: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Differentiable float32 weights, and their experts: the `given` ones, if any."""
        with _compat.amp_off():
            scores = logits = logits.astype("float32")
            if weighting.score == "sqrt-softplus":
                scores = paddle.nn.functional.softplus(logits).clip(min=1e-20).sqrt()
            elif weighting.score:
                scores = getattr(paddle.nn.functional, weighting.score)(logits)
            basis = scores if weighting.select_on == "scores" else logits
            indices = given
            if indices is None:
                indices = self.select(basis, bias, mask, counts, row, jitter_step, spread_masked)
            weights = paddle.take_along_axis(scores, indices, -1)
            if weighting.renormalize:
                weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
            if mask is not None and spread_masked:
                weights = weights * mask.astype("float32").unsqueeze(-1)
            return weights * weighting.scale, indices

    def count(
        self, indices: paddle.Tensor, mask: paddle.Tensor | None, counts: Counts, row: int | None
    ) -> None:
        """Adds `indices [..., any k]` to the load, but for masked rows and ids of no expert."""
        experts = self.routing.num_experts
        valid = (indices >= 0) & (indices < experts)
        if mask is not None:
            valid = valid & mask.astype("bool").unsqueeze(-1)
        cells = indices.astype("int64").clip(0, experts - 1).reshape([-1, 1])
        load = paddle.scatter_nd_add(
            paddle.zeros([experts], "int32"), cells, valid.astype("int32").flatten()
        )
        counts.load.add_(load)
        if row is not None:
            counts.micro_batches[row] += load


def route(
    scores: paddle.Tensor,  # [T, E], of any float dtype and strides
    bias: paddle.Tensor,  # float32 [E]
    routing: Routing,
    *,
    mask: paddle.Tensor | None = None,  # bool [T], true for a real token
    counts: Counts | None = None,
    jitter_step: paddle.Tensor | None = None,  # int64 [1]
) -> paddle.Tensor:  # int64 [T, k]
    """Each token's experts, as csrc/qb.h defines them. Adds to `counts` in place."""
    place, tokens, experts = scores.place, scores.shape[0], routing.num_experts
    if tokens == 0:
        return _compat.empty([0, routing.top_k], paddle.int64, place)
    if scores.dtype not in native.DTYPE_NAMES:
        scores = scores.detach().astype("float32")
    scores = _input("scores", scores, scores.dtype, [tokens, experts], place)
    bias = _input("bias", bias, paddle.float32, [experts], place)
    if mask is not None:
        mask = _input("mask", mask, paddle.bool, [tokens], place)
    if jitter_step is not None:
        jitter_step = _input("jitter_step", jitter_step, paddle.int64, [1], place)
    if counts is not None:
        _check_counts(counts, routing, place)
    if _why_plain(routing, scores.dtype, place) is None:
        return native.route(scores, bias, routing, mask, counts, jitter_step)
    with plain.exactly_on(place):
        return plain.route(scores, bias, routing, mask, counts, jitter_step)


def describe(routing: Routing, dtype: paddle.dtype | str, place: Place) -> str:
    """Which kernel routes such scores, in a few words. It has proved itself when this returns."""
    sample = paddle.to_tensor(0, place=place)  # Its place has one type, however `place` was spelt.
    by_name = {name: each for each, name in native.DTYPE_NAMES.items()}
    dtype = dtype if dtype in native.DTYPE_NAMES else by_name.get(dtype, paddle.float32)
    if reason := _why_plain(routing, dtype, sample.place):
        return f"plain ops ({reason})"
    if not sample.place.is_cpu_place():
        return "native CUDA"
    best, threads = native.library_for(sample.place).instruction_sets()[-1], native.thread_count()
    return f"native CPU ({best}, {'1 thread' if threads == 1 else f'up to {threads} threads'})"


def _why_plain(routing: Routing, dtype: paddle.dtype, place: Place) -> str | None:
    """None if the native kernel is to run."""
    return fallback.why_plain((routing, dtype), place, lambda: prove(routing, dtype, place))


# A kernel sees only addresses, so whatever is not checked here would be a memory fault there.


def _input(
    name: str,
    tensor: paddle.Tensor,
    dtype: paddle.dtype,
    shape: list[int],
    place: Place,
) -> paddle.Tensor:
    """`tensor`, contiguous and on `place`."""
    _check(name, tensor, dtype, shape)
    tensor = _compat.to_device(tensor, place)
    # By itself `contiguous` works in place, and would cut the caller's view from its base.
    return tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous()


def _check_counts(counts: Counts, routing: Routing, place: Place) -> None:
    for name, tensor, shape in zip(Counts._fields, counts, Counts.shapes(routing), strict=False):
        _check(name, tensor, paddle.int32, shape)
        assert tensor.is_contiguous()
        if not _compat.same_place(tensor.place, place):
            raise ValueError(
                f"scores are on {place}, but the Balancer is on {tensor.place}: move it with .to()"
            )


def _check(name: str, tensor: paddle.Tensor, dtype: paddle.dtype, shape: list[int]) -> None:
    if not _compat.holds_memory(tensor):
        raise ValueError(f"{name} holds no memory: it was released, or offloaded and not restored")
    if not tensor.is_dense():
        raise ValueError(f"{name} must be a dense local tensor, not a distributed or sparse one")
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(
            f"{name} must be {dtype} of shape {shape}, not {tensor.dtype} of shape {tensor.shape}"
        )
