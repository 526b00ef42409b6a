"""A short test of this rank's device. It needs no other rank, so it can run in a hung job."""

import threading
import time
from typing import Any

import numpy as np
import paddle

from paddle_qb.stragglers.probes.integrity import computes_right

_PRODUCTS = 3
_WORDS = 1 << 20


def self_test(seconds: float) -> dict[str, Any]:
    """`passed` is None if there is no telling: a sound GPU also queues behind a stuck transfer."""
    results = [{"passed": None, "detail": f"not finished after {seconds:g} s"}]
    thread = threading.Thread(target=lambda: results.append(_run()), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[-1]


def _run() -> dict[str, Any]:
    began = time.perf_counter()
    try:
        if not all(computes_right() for _ in range(_PRODUCTS)):
            return {"passed": False, "detail": "a matrix product came out wrong"}
        if not _remembers():
            return {"passed": False, "detail": "memory did not hold what was written to it"}
    except MemoryError:
        return {"passed": None, "detail": "no memory was free for it"}
    except Exception as error:  # A device that has failed raises whatever its driver reports.
        return {"passed": False, "detail": repr(error)}
    return {"passed": True, "detail": f"took {time.perf_counter() - began:.3f} s"}


def _remembers() -> bool:
    """Each bit is tried as 0 and as 1."""
    pattern = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, _WORDS)
    return all(
        np.array_equal(paddle.to_tensor(words).clone().numpy(), words)
        for words in (pattern, ~pattern)
    )
