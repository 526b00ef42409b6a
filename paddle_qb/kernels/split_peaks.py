"""The busiest rank under the exact split, for many micro-batches at once. It needs no Paddle."""

import numpy as np

from paddle_qb.kernels import split_rule
from paddle_qb.kernels.split_network import Network


def least_peaks(loads: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """From whole `loads [micro-batches, experts]` to the busiest rank's rows in each, as int64."""
    loads = np.asarray(loads)
    if loads.ndim != 2 or loads.dtype.kind not in "iuf":
        raise ValueError(
            "loads must be numbers of shape [micro-batches, experts], "
            f"not {loads.dtype} of shape {list(loads.shape)}"
        )
    if not ((loads >= 0) & (loads < 2**48)).all() or (
        loads.dtype.kind == "f" and (loads % 1).any()
    ):
        raise ValueError("loads must be whole numbers of tokens, from 0 to 2**48")
    network, loads = Network(slots, loads.shape[1]), np.ascontiguousarray(loads, np.int64)
    return np.array([split_rule.least_peak(network, each) for each in loads], np.int64)
