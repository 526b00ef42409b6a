"""A model whose work is sleep, so that ranks that share a few cores still keep their own pace."""

import gc
import time
from contextlib import contextmanager

import numpy as np
import paddle

WORK = 0.02
"""Seconds in each of the two passes."""


class _SlowBackward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, hidden, work):
        context.work = work
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        context.work()
        return gradient


class SleepingModel(paddle.nn.Layer):
    def __init__(self, work=WORK, sleep=time.sleep):
        super().__init__()
        paddle.seed(0)
        self.first, self.last = paddle.nn.Linear(8, 8), paddle.nn.Linear(8, 8)
        self.forward_seconds = self.backward_seconds = work
        self.sleep = sleep

    def in_forward(self, hidden):
        """For a test to replace."""

    def forward(self, hidden):
        self.sleep(self.forward_seconds)
        self.in_forward(hidden)
        hidden = _SlowBackward.apply(self.first(hidden), lambda: self.sleep(self.backward_seconds))
        return self.last(hidden).mean()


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


def collect_for(seconds, sleep=time.sleep):
    """A real collection that takes this long, however small the heap is."""

    class Lingering:
        def __del__(self):
            sleep(seconds)

    with no_chance_collections():
        garbage = Lingering()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)


@contextmanager
def no_chance_collections():
    """In a process as large as a test run's, a full collection is a straggler of its own."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
