"""Cases as Paddle tensors, and faulty kernels to put in the real one's place."""

import ctypes

import paddle

from paddle_qb.kernels import dispatch, toolchain
from paddle_qb.kernels.abi import Library
from paddle_qb.kernels.counts import Counts
from tests.support.reference import Routed


def tensor(array):
    return None if array is None else paddle.to_tensor(array)


def route_tensor(scores, bias, routing, **options):
    counts = Counts.zeros(routing)
    indices = dispatch.route(scores, tensor(bias), routing, counts=counts, **options)
    return Routed(*(each.numpy() for each in (indices, *counts)))


def route_case(case):
    given = case.inputs()
    options = {"mask": tensor(given.mask), "jitter_step": tensor(given.jitter_step)}
    return route_tensor(tensor(given.scores), given.bias, case.routing, **options)


class WatchedLibrary(Library):
    """The real CPU library. It notes each call's tokens, and lets `spoil` change its arguments."""

    def __init__(self, spoil=None):
        super().__init__(toolchain.library_path("cpu"))
        self.calls, self._spoil = [], spoil

    def route(self, args):
        self.calls.append(args.tokens)
        if self._spoil:
            self._spoil(args)
        super().route(args)


def count_twice(args):
    if args.histogram:
        ctypes.c_int32.from_address(args.histogram).value += 1


def refuse_to_launch(args):
    args.instruction_set = 99
