"""Which records of a series describe the run as it is now."""

import numpy as np

_LATE_SHARE = 0.1
_RECORDS_OF_NOISE = 50
_STANDARD_ERRORS = 4
# Times the lower level. Noise has a long tail, so one or two records must differ by far more.
_SMALLEST_CHANGE, _SMALLEST_BRIEF_CHANGE = 0.25, 3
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
    # Differences of neighbours measure the noise without being inflated by a change of level.
    jumps = np.diff(values[known[-max(len(rows), _RECORDS_OF_NOISE) :]].astype(np.float64))
    noise = float(np.sqrt(np.mean(jumps**2) / 2))
    while change := _change_of_level(values[rows], noise):
        rows = rows[change:]
    return rows


def _change_of_level(values: np.ndarray, noise: float) -> int:
    """Where the least-squares split into two levels puts the second; 0 if they hardly differ."""
    if len(values) < 2:
        return 0
    counts, sums = np.arange(1, len(values)), np.cumsum(values, dtype=np.float64)
    before, after = sums[:-1] / counts, (sums[-1] - sums[:-1]) / counts[::-1]
    changes = np.abs(after - before)
    scores = changes / np.sqrt(1 / counts + 1 / counts[::-1])
    best = int(scores.argmax())
    is_brief = len(values) - counts[best] <= _LONGEST_BRIEF
    smallest = _SMALLEST_BRIEF_CHANGE if is_brief else _SMALLEST_CHANGE
    is_large = changes[best] > smallest * min(before[best], after[best])
    return best + 1 if is_large and scores[best] > _STANDARD_ERRORS * noise else 0
