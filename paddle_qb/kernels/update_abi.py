"""csrc/qb_update.h as ctypes sees it. Nothing here needs Paddle."""

import enum
import math


class Column(enum.IntEnum):
    """Of a layer's summary. The last four add up over the steps."""

    LOCAL_CHOICES = 0
    BAD_ROWS = 1
    UPDATED = 2
    SKIPPED = 3
    BIAS_CHANGE = 4
    GAIN = 5
    REROUTED = 6
    STATUS = 7
    MOST_REROUTED = 8
    STEPS_MOSTLY_BAD = 9
    STEPS_APART = 10  # in which the ranks held different biases
    OUTSIDE_MOVES = 11  # times that the bias was not as the last update had left it


def fine_bins(num_bins: int) -> int:
    """How many bins make a coarse one: the divisor that sends least, as 25 for 1000."""
    return max(size for size in range(1, math.isqrt(num_bins) + 1) if num_bins % size == 0)
