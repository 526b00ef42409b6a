"""Chooses between a native kernel and plain ops. A kernel must first pass its self-test.

Both give the same integers and neither uses a collective, so each rank chooses by itself.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable

from paddle_qb._compat import Place, is_capturing_cuda_graph, raw_environment_reader
from paddle_qb.kernels import native
from paddle_qb.kernels.abi import KernelError
from paddle_qb.log import warn_once

_SWITCH = "PADDLE_QB_KERNEL"
_UNTESTED = (
    "a kernel cannot be checked while a CUDA graph is being captured; "
    "run one step before capturing it"
)

# Each call reads this, to see whether the environment variable has changed.
raw_switch = raw_environment_reader(_SWITCH)

# For each kernel and device: what is wrong with the kernel, or None if it passed.
_faults: dict[tuple[Hashable, str], str | None] = {}


def why_plain(kernel: Hashable, place: Place, self_test: Callable[[], None]) -> str | None:
    """The reason to use plain ops, or None if the native kernel is to run.

    `self_test` runs once for each `kernel` and place, and raises KernelError on a wrong answer.
    """
    forced = _forced_path()
    if forced == "plain":
        return f"{_SWITCH}=plain"
    key = kernel, str(place)
    if key not in _faults:
        if is_capturing_cuda_graph():
            if forced == "native":
                return None
            warn_once("kernel in capture", f"This graph will hold plain ops: {_UNTESTED}.")
            return _UNTESTED
        _faults[key] = _find_fault(place, self_test)
    if fault := _faults[key]:
        if forced == "native":
            raise ValueError(f"{_SWITCH}=native, but {fault}")
        warn_once(
            f"kernel on {place}",
            f"Using plain ops, which give the same results more slowly: {fault}.",
            this_rank=True,
        )
    return fault


def _find_fault(place: Place, self_test: Callable[[], None]) -> str | None:
    native.thread_count()  # The user must fix a bad setting. It is not the kernel's fault.
    try:
        native.library_for(place)
        self_test()
    except KernelError as error:
        return str(error)
    except Exception as error:  # A Paddle release may lack the call that finds the stream.
        return f"the kernel cannot run on {place}: {error!r}"
    return None


def _forced_path() -> str:
    setting = os.environ.get(_SWITCH, "")
    choice = setting.strip().lower()
    if choice not in ("", "native", "plain"):
        raise ValueError(f"{_SWITCH} must be 'native', 'plain' or unset, not {setting!r}")
    return choice
