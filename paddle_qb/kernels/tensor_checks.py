"""Checks tensors for a kernel, which sees only addresses and would crash on a wrong one."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from paddle_qb._compat import (
    Place,
    amp_off,
    holds_memory,
    is_capturing_cuda_graph,
    same_place,
    to_device,
)
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.routing import Routing

_BOOLEAN_MASKS = (
    "Pass booleans that are true for a real token: `mask == 0` for an additive attention mask, "
    "or `mask != 0` for a mask of 0 and 1."
)


def shape_of(name: str, tensor: paddle.Tensor) -> list[int]:
    """Returns the shape, after checking that the tensor is dense, local and holds its memory."""
    if not isinstance(tensor, Tensor):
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
    if tensor.is_contiguous() and same_place(tensor.place, place):
        return tensor
    return contiguous(to_device(tensor, place))


def contiguous(tensor: paddle.Tensor) -> paddle.Tensor:
    """Avoids Paddle's method, which works in place and would detach a view from its base."""
    if tensor.is_contiguous():
        return tensor
    with amp_off():
        return tensor.clone().contiguous()


class MaskReader:
    """Turns one caller's masks into booleans, and refuses additive ones.

    In an additive attention mask, 0 marks a real token. In a mask of 0 and 1, it marks padding.
    Only the values show which is meant, and reading them waits for the device. So they are read
    only until a mask of that dtype has had a positive value, which is usually in the first call.

    Args:
        any_shape: take a mask of any shape that has one value for each token, and leave it in that
            shape. It saves an op if the framework keeps the tokens' order.
    """

    def __init__(self, *, any_shape: bool = False) -> None:
        self.any_shape = any_shape
        # Dtypes whose masks are known to be positive for a real token.
        self._known_dtypes = {"paddle.uint8"}

    def as_booleans(self, mask: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
        """The mask is never broadcast: if tokens = experts, a wrong guess would go unnoticed."""
        given = shape_of("mask", mask)
        if given != shape and not (self.any_shape and math.prod(given) == math.prod(shape)):
            raise ValueError(
                f"mask has shape {list(mask.shape)}, but the tokens have shape {list(shape)}"
            )
        if mask.dtype in (paddle.bool,):
            return mask
        if 0 in shape:
            return mask.detach().astype("bool")
        with amp_off():
            values, dtype = mask.detach().astype("float32"), str(mask.dtype)
            if dtype not in self._known_dtypes and not is_capturing_cuda_graph():
                _refuse_additive(seen := values.numpy(), is_float=mask.is_floating_point())
                if seen.any():
                    self._known_dtypes.add(dtype)
            # Later masks are not read, so they cannot be refused. If one is additive after all, its
            # negative values move the threshold below zero, so its zeros count as real tokens.
            return values > values.min().clip(-1, 0)


def as_mask(mask: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
    """For a mask that is given once. Unless it is boolean, this reads it from the device."""
    return MaskReader().as_booleans(mask, shape)


def _refuse_additive(values: np.ndarray, *, is_float: bool) -> None:
    if not values.min() >= 0:
        raise ValueError(
            f"mask holds {values.min():g}, but it must be 0 for padding and positive for a real "
            f"token. {_BOOLEAN_MASKS}"
        )
    # Additive masks are floats, so integers that are all zero are padding.
    if is_float and not values.any():
        raise ValueError(
            "mask holds only zeros. In an additive mask they are real tokens, and in a mask of 0 "
            f"and 1 they are padding. {_BOOLEAN_MASKS}"
        )


def check_control(control: ControlState, routing: Routing) -> None:
    check("steps", control.steps, paddle.int64, [1])
    check("gain", control.gain, paddle.float32, [1])
    check("drift", control.drift, paddle.float32, [routing.num_experts])


def check_counts(counts: Counts, routing: Routing, place: Place) -> None:
    experts = routing.num_experts
    rows = shape_of("micro_batches", counts.micro_batches)[:1]
    shapes = [experts, routing.num_bins], [experts], [1], [*rows, experts], [experts]
    for name, tensor, shape in zip(Counts._fields, counts, shapes, strict=True):
        if tensor is None:
            assert name in ("histogram", "control"), "the kernels need all the others"
            continue
        check(name, tensor, paddle.int32, shape)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, since it is counted into in place")
        if not same_place(tensor.place, place):
            raise ValueError(
                f"scores are on {place}, but the Balancer is on {tensor.place}: move it with .to()"
            )
