"""Checks of tensors for a kernel, which sees only addresses and would fault on a wrong one."""

from __future__ import annotations

import paddle

from paddle_qb._compat import Place, amp_off, holds_memory, same_place, to_device
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing


def shape_of(name: str, tensor: paddle.Tensor) -> list[int]:
    """The shape of a dense local tensor, which holds memory unless it has no elements."""
    if not isinstance(tensor, paddle.Tensor):
        raise ValueError(f"{name} must be a paddle.Tensor, not {type(tensor).__name__}")
    shape = tensor.shape
    if not holds_memory(tensor) and 0 not in shape:
        raise ValueError(f"{name} holds no memory: it was released, or offloaded and not restored")
    if not tensor.is_dense():
        raise ValueError(f"{name} must be a dense local tensor, not a distributed or sparse one")
    return shape


def check(name: str, tensor: paddle.Tensor, dtype: paddle.dtype, *shapes: list[int]) -> None:
    # `in` tries identity first, which is five times as fast as `==` on dtypes.
    if shape_of(name, tensor) not in shapes or tensor.dtype not in (dtype,):
        raise ValueError(
            f"{name} must be {dtype} of shape {shapes[0]}, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}"
        )


def readable(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    """`tensor`, contiguous and on `place`."""
    return contiguous(to_device(tensor, place))


def contiguous(tensor: paddle.Tensor) -> paddle.Tensor:
    """Paddle's own method works in place, and would cut the caller's view from its base."""
    if tensor.is_contiguous():
        return tensor
    with amp_off():
        return tensor.clone().contiguous()


def as_mask(mask: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
    """`mask` as booleans. It is never broadcast: with tokens = experts a guess would be silent."""
    if shape_of("mask", mask) != shape:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but the tokens have shape {list(shape)}"
        )
    return mask if mask.dtype in (paddle.bool,) else mask.detach().astype("bool")


def check_counts(counts: Counts, routing: Routing, place: Place) -> None:
    experts = routing.num_experts
    rows = shape_of("micro_batches", counts.micro_batches)[:1]
    shapes = [experts, routing.num_bins], [experts], [1], [*rows, experts]
    for name, tensor, shape in zip(Counts._fields, counts, shapes, strict=True):
        if tensor is None:
            assert name == "histogram", "the kernels need all the others"
            continue
        check(name, tensor, paddle.int32, shape)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, since it is counted into in place")
        if not same_place(tensor.place, place):
            raise ValueError(
                f"scores are on {place}, but the Balancer is on {tensor.place}: move it with .to()"
            )
