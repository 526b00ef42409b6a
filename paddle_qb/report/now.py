"""Which records of a series describe the run as it is now."""

import numpy as np

_LATE_SHARE = 0.1
_RECORDS_OF_NOISE = 50
_STANDARD_ERRORS = 4
# Ratios of two levels. Noise has a long tail, so one or two records must differ by far more.
_SMALLEST_CHANGE, _SMALLEST_BRIEF_CHANGE = 1.25, 4
_AS_GOOD_AS_ZERO = 0.01
_LONGEST_BRIEF = 2  # records


def is_late(steps: np.ndarray) -> np.ndarray:
    """Whether each step lies in the last tenth."""
    return steps >= steps[-1] - _LATE_SHARE * (steps[-1] - steps[0])


def current_rows(steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The indices of the last tenth's known values, from their last change of level on.

    The mean of the whole tenth would hide a collapse in the last steps of a long run.
    """
    known = np.flatnonzero(~np.isnan(values))
    rows = known[is_late(steps)[known]]
    if len(rows) < 2:
        return rows
    # On a linear scale, one huge spike would pass for noise that hides a later collapse.
    logs = np.log(np.maximum(values, _AS_GOOD_AS_ZERO), dtype=np.float64)
    # Differences of neighbours measure the noise without being inflated by a change of level.
    jumps = np.diff(logs[known[-max(len(rows), _RECORDS_OF_NOISE) :]])
    noise = float(np.sqrt(np.mean(jumps**2) / 2))
    while change := _change_of_level(logs[rows], noise):
        rows = rows[change:]
    return rows


def _change_of_level(logs: np.ndarray, noise: float) -> int:
    """Where the least-squares split into two levels puts the second; 0 if they hardly differ."""
    if len(logs) < 2:
        return 0
    counts, sums = np.arange(1, len(logs)), np.cumsum(logs)
    before, after = sums[:-1] / counts, (sums[-1] - sums[:-1]) / counts[::-1]
    changes = np.abs(after - before)
    scores = changes / np.sqrt(1 / counts + 1 / counts[::-1])
    best = int(scores.argmax())
    is_brief = len(logs) - counts[best] <= _LONGEST_BRIEF
    if is_brief and after[best] < before[best]:
        return 0  # One or two easy batches are no recovery.
    smallest = _SMALLEST_BRIEF_CHANGE if is_brief else _SMALLEST_CHANGE
    is_large = changes[best] > np.log(smallest)
    return best + 1 if is_large and scores[best] > _STANDARD_ERRORS * noise else 0
