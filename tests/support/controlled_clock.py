"""A clock for each rank that only the test moves, so that a busy machine changes no result.

The collectives stay real. In each, the ranks also tell one another their time, and all leave it at
that of the last to arrive, as they would by a real clock.
"""

from contextlib import contextmanager

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_qb import _compat
from paddle_qb.stragglers.probes import stopwatch
from paddle_qb.stragglers.remedies.eviction import runner

NOISE = 0.03
_SECONDS_A_READING = 1e-5


class ControlledClock:
    def __init__(self, seed):
        self._seconds = 0.0
        self._random = np.random.default_rng([seed, dist.get_rank()])
        if dist.get_world_size() > 1:  # Taken now, these are the methods that no probe watches.
            self._all_reduce = dist.get_group().process_group.all_reduce
            self._wait = paddle.base.core.task.wait

    def now(self):
        self._seconds += _SECONDS_A_READING
        return self._seconds

    def sleep(self, seconds):
        self._seconds += seconds * self._random.lognormal(0, NOISE)

    def wait_for_all(self):
        if dist.get_world_size() > 1:
            latest = paddle.to_tensor([self._seconds], "float64")
            self._wait(self._all_reduce(latest, paddle.base.core.ReduceOp.MAX, True))
            self._seconds = latest.item()

    def wait_in_buckets(self, last_parameters):
        """DataParallel reduces a bucket from C++, in this same hook of its last parameter."""
        for parameter in last_parameters:
            parameter._register_backward_hook(self.wait_for_all)


@contextmanager
def controlled_clock(seed=0):
    """For jobs in which every rank takes part in every transfer."""
    clock = ControlledClock(seed)

    def after_waiting(method):
        return lambda *args, **kwargs: clock.wait_for_all() or method(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopwatch, "device_clock", stopwatch.CpuClock)
        patch.setattr(stopwatch, "perf_counter", clock.now)
        patch.setattr(runner, "monotonic", clock.now)
        for owner, name in _compat.communication_methods():
            if name not in ("wait", "synchronize"):
                patch.setattr(owner, name, after_waiting(getattr(owner, name)))
        yield clock
