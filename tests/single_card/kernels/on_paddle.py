"""Cases as Paddle tensors, and faulty kernels to put in the real one's place."""

import ctypes

import numpy as np
import paddle

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import Library
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.dispatch import RouterKernel
from tests.support.reference import Routed, assert_same


def tensor(array):
    return None if array is None else paddle.to_tensor(array)


def as_routed(indices, counts):
    return Routed(*(each.numpy() for each in (indices, *counts[:3])))


def route_tensor(scores, bias, routing, **options):
    counts = Counts.zeros(routing)
    return as_routed(
        RouterKernel(routing).route(scores, tensor(bias), None, counts=counts, **options)[1], counts
    )


def check_case(case):
    """Asserts that a RouterKernel, and backward through it, do as the reference."""
    given, counts = case.inputs(), Counts.zeros(case.routing, rows=3)
    logits = paddle.to_tensor(given.scores, stop_gradient=case.dtype != "float32")
    weights, indices = RouterKernel(case.routing).route(
        *(logits, tensor(given.bias), case.weighting, tensor(given.mask), counts, 1),
        *(tensor(given.jitter_step), case.spread_masked),
        given=tensor(case.given()) if case.is_given else None,
        control=case.control and ControlState(*map(tensor, (given.steps, given.gain, given.drift))),
    )
    print(repr(case))
    wanted = case.expected()
    assert_same(as_routed(indices, counts), wanted)
    np.testing.assert_array_equal(counts.micro_batches, np.outer([0, 1, 0], wanted.load))
    if case.control:
        np.testing.assert_array_equal(counts.control, case.expected_control())
    if case.weighting:
        gradient = None
        if not logits.stop_gradient:
            gradient = paddle.grad(weights, logits, tensor(case.weights_grad()))[0].numpy()
        case.assert_weighed(wanted.indices, weights.numpy(), gradient)


class WatchedLibrary(Library):
    """The real CPU library. It notes each call's tokens, and lets `spoil` change its arguments."""

    def __init__(self, spoil=None):
        super().__init__(toolchain.library_path("cpu"))
        self.calls, self._spoil = [], spoil

    def call(self, export, args):
        self.calls.append(getattr(args, "tokens", None))
        if self._spoil:
            self._spoil(args)
        super().call(export, args)


def count_twice(args):
    if args.load:
        ctypes.c_int32.from_address(args.load).value += 1


def refuse_to_launch(args):
    args.instruction_set = 99
