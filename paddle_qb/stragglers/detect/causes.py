"""Says why some ranks' own work was slow, from its parts and from the GPU's clocks."""

import numpy as np

from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.detect.timings import Timings

Cells = tuple[np.ndarray, ...]
"""An index into [S,R] arrays, from `np.ix_`."""

_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_POWER_CAP = 0x04


def explain(timings: Timings, slow: Cells, normal: Cells) -> tuple[Cause, str]:
    """The likely cause of the `slow` cells, and a sentence of evidence."""
    if timings.data is None or timings.gc is None:
        return Cause.UNKNOWN, "Timings alone cannot tell why; StragglerCallback records more."
    compute = timings.seconds[slow] - timings.data[slow] - timings.gc[slow]
    usual_compute = timings.seconds[normal] - timings.data[normal] - timings.gc[normal]
    parts = {
        Cause.DATA_LOADING: ("Loading data", timings.data[slow], timings.data[normal]),
        Cause.GARBAGE_COLLECTION: ("Garbage collection", timings.gc[slow], timings.gc[normal]),
        Cause.SLOW_COMPUTE: ("Compute", compute, usual_compute),
    }
    extra, sentences = {}, {}
    for cause, (name, values, usual_values) in parts.items():
        took, usual = robust.typical(values), robust.typical(usual_values)
        extra[cause] = float(np.fmax(took - usual, 0))
        sentences[cause] = f"{name} takes {duration(took)} against {duration(usual)}."
    cause = max(extra, key=extra.__getitem__)
    if extra[cause] <= sum(extra.values()) / 2:
        return Cause.UNKNOWN, "No one part of the step holds most of the extra time."
    if cause is not Cause.SLOW_COMPUTE:
        return cause, sentences[cause]
    cause, clocks = _read_clocks(timings, slow, normal)
    return cause, f"{sentences[Cause.SLOW_COMPUTE]} {clocks}"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _read_clocks(timings: Timings, slow: Cells, normal: Cells) -> tuple[Cause, str]:
    clock = np.nan if timings.gpu_clock is None else robust.typical(timings.gpu_clock[slow])
    if timings.gpu_clock is None or np.isnan(clock):
        return Cause.SLOW_COMPUTE, "Without GPU clocks, throttling and contention look the same."
    usual = robust.typical(timings.gpu_clock[normal])
    reasons = [] if timings.throttle is None else _usual_reasons(timings.throttle[slow])
    # Healthy GPUs under full load sit at their power cap, so that alone proves nothing.
    if clock < 0.95 * usual or any(bit != _POWER_CAP for bit in reasons):
        why = ", ".join(_THROTTLE_REASONS[bit] for bit in reasons) or "no reason given"
        return Cause.THROTTLING, f"The GPU runs at {clock:.0f} MHz against {usual:.0f} ({why})."
    return Cause.SLOW_COMPUTE, f"The GPU is not throttled ({clock:.0f} MHz)."


def _usual_reasons(masks: np.ndarray) -> list[int]:
    known = masks[masks == masks].astype(np.int64)
    return [bit for bit in _THROTTLE_REASONS if 2 * np.count_nonzero(known & bit) > len(known)]
