"""What fleet needs to run on gloo. Every group and collective stays real."""

import atexit
import contextlib
import ctypes
import functools
import os
import socket
import sys

import paddle
from paddle.base import core
from paddle.distributed import collective

_STORE_TIMEOUT_S = 300
_PR_SET_TIMERSLACK, _TIMER_SLACK_NS = 29, 40_000_000
_stores = {}  # by the name of the group, which its store must outlive


def is_in_use():
    return os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo"


@functools.cache
def patch():
    collective._new_process_group_impl = _with_own_store(collective._new_process_group_impl)
    # Pipeline and tensor parallelism take these three for granted, but a CPU build lacks them.
    paddle.distributed.ParallelEnv._device_id = 0
    core.ProcessGroupGloo.all_reduce_on_calc_stream = _all_reduce_now
    paddle._C_ops.c_identity = lambda tensor, *_: tensor.clone()
    atexit.register(_release_at_exit)


def all_groups():
    return list(collective._get_group_map().values())


def release(groups):
    """End their threads, each of which wakes a hundred times a second."""
    for group in groups:
        group._pg = None
        _stores.pop(group.name, None)


def _release_at_exit():
    """In a process that has built a PaddleFormers model, groups and stores can outlive Python.

    A store's thread crashes the process if a peer disconnects after Paddle's destructors have run.
    """
    release(all_groups())
    _stores.clear()
    collective._set_default_store(None)


def _all_reduce_now(process_group, tensor, op):
    process_group.all_reduce(tensor, op, True).wait()


def _with_own_store(new_process_group):
    """Gloo groups publish their addresses under the same keys, so each needs its own store."""

    def create(backend, store, rank, world_size, group_name, *args, **kwargs):
        if backend == "gloo":
            key = f"store_port/{group_name}"
            if rank == 0:
                port, own = _serve_store()
                store.set(key, str(port))
            else:
                own = core.TCPStore("127.0.0.1", int(store.get(key)), False, 0, _STORE_TIMEOUT_S)
            store = _stores[group_name] = own
        with _late_timers():
            return new_process_group(backend, store, rank, world_size, group_name, *args, **kwargs)

    return create


@contextlib.contextmanager
def _late_timers():
    """Lets Linux delay the timeouts of the threads that start in this block.

    Each gloo group has a thread that waits for data in turns of 10 ms. With dozens of groups on
    each rank, those wake-ups take much of a small machine's time. Data still wakes it at once.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: None
    prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NS))
    try:
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(0))  # the default


def _serve_store(attempts=20):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    try:
        return port, core.TCPStore("127.0.0.1", port, True, 0, _STORE_TIMEOUT_S)
    except Exception:  # another process took the port in between
        if attempts == 1:
            raise
        return _serve_store(attempts - 1)
