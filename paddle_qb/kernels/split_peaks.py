"""The busiest rank's load under the exact split, for many micro-batches. It needs no Paddle."""

import functools
import os

import numpy as np

from paddle_qb.kernels import split_rule, toolchain
from paddle_qb.kernels.abi import KernelError, Library
from paddle_qb.kernels.split_abi import NetworkArgs, PeaksArgs, words_of, workspace_words
from paddle_qb.kernels.split_network import Network, awkward_table

_MOST_TOKENS = 2**48


def least_peaks(loads: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The busiest rank's rows in each micro-batch, as int64.

    `loads [micro-batches, experts]` holds whole numbers.
    """
    loads = np.asarray(loads)
    if loads.ndim != 2 or loads.dtype.kind not in "iuf":
        raise ValueError(
            "loads must be numbers of shape [micro-batches, experts], "
            f"not {loads.dtype} of shape {list(loads.shape)}"
        )
    is_in_range = loads.min(initial=0) >= 0 and loads.max(initial=0).item() <= _MOST_TOKENS
    if not is_in_range or (loads.dtype.kind == "f" and (loads % 1).any()):
        raise ValueError("loads must be whole numbers of tokens, from 0 to 2**48")
    network, loads = Network(slots, loads.shape[1]), np.ascontiguousarray(loads, np.int64)
    library = cpu_library()
    return native_peaks(library, network, loads) if library else _by_the_rule(network, loads)


def cpu_library() -> Library | None:
    """None if the kernel is switched off, missing or wrong. In a job, `Split` gives the warning."""
    is_off = os.environ.get("PADDLE_QB_KERNEL", "").strip().lower() == "plain"
    return None if is_off else _tested_library()


def native_peaks(library: Library, network: Network, loads: np.ndarray) -> np.ndarray:
    """`loads` must be contiguous int64."""
    words, peaks = words_of(network), np.empty(len(loads), np.int64)
    sizes = NetworkArgs.of(network, words.ctypes.data)
    workspace = np.empty(workspace_words(library, sizes), np.int64)
    addresses = (each.ctypes.data for each in (loads, peaks, workspace))
    library.call("qb_least_peaks", PeaksArgs(sizes, *addresses, len(loads)))
    return peaks


def _by_the_rule(network: Network, loads: np.ndarray) -> np.ndarray:
    return np.array([split_rule.least_peak(network, each) for each in loads], np.int64)


@functools.cache
def _tested_library() -> Library | None:
    network = awkward_table()
    loads = np.random.default_rng(0).integers(0, 12, (8, network.experts), np.int64) ** 3
    try:
        library = Library(toolchain.library_path("cpu"))
        peaks = native_peaks(library, network, loads)
    except KernelError:
        return None
    return library if np.array_equal(peaks, _by_the_rule(network, loads)) else None
