"""Times a job's experts, without paddle_qb's help. A thread's CPU time leaves out all waiting."""

import fcntl
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import paddle


def route_by(gate, logits):
    """The gate scores `logits [micro-batches, tokens, experts]` in turn, whatever its input."""
    gate.weight.set_value(paddle.eye(*gate.weight.shape))
    gate.weight.stop_gradient = True
    batches = iter(logits)

    def replace(_, inputs):
        (hidden,), batch = inputs, next(batches)
        padding = [0, 0, 0, hidden.shape[-1] - batch.shape[-1]]
        return hidden * 0 + paddle.nn.functional.pad(batch, padding).reshape(hidden.shape)

    gate.register_forward_pre_hook(replace)


class ExpertTime:
    """For each micro-batch, the rows and the seconds between a dispatch and its combine.

    Args:
        turn: a file. Ranks that lock the same one compute in turn, and so disturb no other's time.
    """

    def __init__(self, dispatcher, turn):
        self._turn = turn
        self.rows, self.forward, self.backward = [], [], []
        dispatch, combine = dispatcher.token_permutation, dispatcher.token_unpermutation

        def after_dispatch(*args):
            rows, sizes = dispatch(*args)
            self.rows.append(len(rows))
            rows.register_hook(lambda _: self._stop(self.backward))
            self._start()
            return rows, sizes

        def before_combine(rows, bias):
            self._stop(self.forward)
            rows.register_hook(lambda _: self._start())
            return combine(rows, bias)

        dispatcher.token_permutation = after_dispatch
        dispatcher.token_unpermutation = before_combine

    def _start(self):
        fcntl.flock(self._turn, fcntl.LOCK_EX)
        self._started = time.thread_time()

    def _stop(self, times):
        times.append(time.thread_time() - self._started)
        fcntl.flock(self._turn, fcntl.LOCK_UN)


@contextmanager
def cpu_time_in(owner, *names):
    """Yields a list of the seconds of each call. They include the transport's own threads."""

    def timed(method):
        def call(*args, **kwargs):
            start = time.process_time()
            method(*args, **kwargs)
            seconds.append(time.process_time() - start)

        return call

    seconds = []
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds
