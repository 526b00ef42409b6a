"""A model whose work is sleep, so that ranks that share a few cores still keep their own pace."""

import functools
import gc
import time
from contextlib import contextmanager

import numpy as np
import paddle

from tests.support.ranks import from_every_rank

WORK = 0.02
"""Seconds in each of the two passes."""


class _SlowBackward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, hidden, seconds):
        context.seconds = seconds
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient


class SleepingModel(paddle.nn.Layer):
    def __init__(self, work=WORK):
        super().__init__()
        paddle.seed(0)
        self.first, self.last = paddle.nn.Linear(8, 8), paddle.nn.Linear(8, 8)
        self.forward_seconds = self.backward_seconds = work
        self.in_forward = lambda hidden: None

    def forward(self, hidden):
        time.sleep(self.forward_seconds)
        self.in_forward(hidden)
        return self.last(_SlowBackward.apply(self.first(hidden), self.backward_seconds)).mean()


def train(model, callback, steps, before_step=lambda step: None):
    """`before_step` stands where the data would be loaded."""
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    batch = paddle.ones([2, 8])
    try:
        for step in range(1, steps + 1):
            before_step(step)
            model(batch).backward()
            optimizer.step()
            optimizer.clear_grad()
            callback.step(model)
    finally:
        callback.close()
    return callback.diagnosis


def flip_a_bit(parameter, bit=20):
    values = parameter.numpy()
    values.view(np.uint32).flat[3] ^= 1 << bit
    parameter.set_value(values)


def collect_for(seconds):
    """A real collection that takes this long, however small the heap is."""

    class Lingering:
        def __del__(self):
            time.sleep(seconds)

    garbage = Lingering()
    garbage.cycle = garbage
    del garbage
    gc.collect(0)


def in_three_tries(test):
    """A busy machine can really slow one rank for a while. A defect fails every try."""

    @functools.wraps(test)
    def tried(*args, **kwargs):
        for _ in range(3):
            failure = None
            try:
                test(*args, **kwargs)
            except AssertionError as error:
                failure = error
            if not any(from_every_rank(failure is not None)):  # All try again, or none.
                return
        raise failure or AssertionError("it failed on another rank")

    return tried


@contextmanager
def no_chance_collections():
    """In a process as large as a test run's, a full collection is a straggler of its own."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
