"""Times a job's experts, without paddle_qb's help. A thread's CPU time leaves out all waiting."""

import fcntl
import itertools
import os
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import paddle
import paddle.distributed as dist

from paddle_qb.callbacks.hooks import TrainerHooks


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


class Turns(TrainerHooks):
    """Jobs that train a step each in turn, so that a change in the machine's speed hits all alike.

    Each rank waits at a pipe of its own. A turn ends after a step's backward passes, so that a fit
    which the job starts at the end of a step runs in that job's own time.
    """

    def __init__(self, folder, job, jobs):
        self._own, self._next = (
            os.open(folder / f"{each}.{dist.get_rank()}", os.O_RDWR)
            for each in (job, (job + 1) % jobs)
        )
        self.seconds = 0.0

    @staticmethod
    @contextmanager
    def pipes(folder, jobs, ranks):
        with ExitStack() as stack:
            for job, rank in itertools.product(range(jobs), range(ranks)):
                os.mkfifo(pipe := folder / f"{job}.{rank}")
                stack.enter_context(pipe.open("r+b", buffering=0)).write(b"." * (job == 0))
            yield

    @contextmanager
    def taken(self):
        self._let_all_arrive()
        self._begin()
        yield
        self._end()
        self._let_all_arrive()

    def on_optimizer_begin(self, *_, **__):
        self._end()
        self._begin()

    def _let_all_arrive(self):
        os.write(self._next, os.read(self._own, 1))

    def _begin(self):
        os.read(self._own, 1)
        self._started = time.perf_counter()

    def _end(self):
        dist.barrier()
        self.seconds += time.perf_counter() - self._started
        os.write(self._next, b".")
