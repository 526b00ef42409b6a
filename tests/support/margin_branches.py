"""One small layer for each branch of `margin`, since random layers miss several of them."""

from typing import NamedTuple

import numpy as np

from tests.support.margin_rule import CHOSEN_BY_A_TIE, EDGES, LAST_BIN, LEAST_GAIN, Status

EXPERTS, TOP_K, TOKENS = 6, 2, 3000
_FAIR_SHARE = TOKENS * TOP_K // EXPERTS
_CHANGES = (-0.02, -0.01, -0.005, 0.005, 0.01, 0.02)
_SMALL_FOR_THE_BUSIEST = (-0.001, *_CHANGES[1:])


class Branch(NamedTuple):
    """A layer's gain before and after a step, and how it differs from a smooth layer."""

    gain: float
    new_gain: float
    status: Status = Status.FINE
    drifts: bool = False  # whether this step adds to the drift
    last_error: float = 1  # as a multiple of this step's
    loads: tuple = (1200, 1100, 1050, 950, 900, 800)
    changes: tuple = _CHANGES  # that would balance each expert; -1e-20 is a tie
    busiest_bias: float = -0.1  # the highest of the others is 0.1
    busiest_in_one_bin: bool = False

    def arrays(self):
        histogram = np.stack(list(map(_histogram, self.loads, self.changes)))
        if self.busiest_in_one_bin:
            chosen = histogram[0, : CHOSEN_BY_A_TIE + 1]
            chosen[:] = self.loads[0] * (np.arange(len(chosen)) == _bin_of(self.changes[0]))
        error = np.array(self.loads) / _FAIR_SHARE - 1
        state = {
            "bias": [self.busiest_bias, -0.06, -0.02, 0.02, 0.06, 0.1],
            "gain": [self.gain],
            "last_error": self.last_error * error,
            "drift": np.zeros(EXPERTS),
        }
        floats = {name: np.array(values, np.float32) for name, values in state.items()}
        return floats | {"histogram": histogram, "steps": np.array([100])}


BRANCHES = {
    "a router that keeps moving": Branch(1, 1, drifts=True),
    "a step cut to the limit": Branch(1, 1, changes=tuple(1000 * each for each in _CHANGES)),
    "noise": Branch(1 / 32, 1 / 32, last_error=-1),
    "noise after a retreat": Branch(1 / 256, 1.25 / 256, last_error=-1),
    "a jump": Branch(1 / 256, 2, last_error=0),
    "noise larger than the bias": Branch(
        1 / 512, 1 / 512, last_error=-1, changes=tuple(30 * each for each in _CHANGES)
    ),
    "just above the gain that warns": Branch(2**-12, 1.25 * 2**-12, last_error=-1),
    "just below it": Branch(2**-13, 1.25 * 2**-13, Status.TIED, last_error=-1),
    "a retreat from near the highest bias": Branch(
        0.5, 0.25, changes=_SMALL_FOR_THE_BUSIEST, busiest_bias=0.09998
    ),
    "no retreat from further below it": Branch(
        1, 1, drifts=True, changes=_SMALL_FOR_THE_BUSIEST, busiest_bias=0.0998
    ),
    "a tie at the least gain": Branch(
        LEAST_GAIN, LEAST_GAIN, Status.TIED, changes=(-1e-20, *_CHANGES[1:]), busiest_bias=0.2
    ),
    "rounded scores": Branch(1, 0.25, drifts=True, changes=(-1e-20,) * 3 + _CHANGES[3:]),
    "many tokens in one bin": Branch(
        1, 1, Status.TIED, True, loads=(1600, 1100, 1050, 850, 750, 650), busiest_in_one_bin=True
    ),
}


def _histogram(load, change):
    """Of an expert that `change` would take from `load` to its fair share."""
    histogram, at, flipped = np.zeros(LAST_BIN + 1, np.int32), _bin_of(change), load - _FAIR_SHARE
    histogram[at] = 8
    histogram[1] = min(load, _FAIR_SHARE - 4)
    histogram[min(at + 1, CHOSEN_BY_A_TIE) if flipped > 0 else at - 1] += abs(flipped) - 4
    histogram[LAST_BIN - 1] = TOKENS - histogram.sum()
    return histogram


def _bin_of(change):
    return np.searchsorted(EDGES, change) - 1
