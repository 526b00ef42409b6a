"""One small layer for each branch of `margin`, since random layers miss several of them."""

from typing import NamedTuple

import numpy as np

from paddle_qb.balance.update.margin.core import CHOSEN_BY_A_TIE, EDGES, LAST_BIN, LEAST_GAIN
from paddle_qb.kernels.update_abi import Status

EXPERTS, TOP_K, TOKENS = 6, 2, 3000
_FAIR_SHARE = TOKENS * TOP_K // EXPERTS
_CHANGES = (-0.02, -0.01, -0.005, 0.005, 0.01, 0.02)
_SMALL_FOR_THE_BUSIEST = (-0.001, *_CHANGES[1:])


class Branch(NamedTuple):
    """A layer's gain before and after a step, and how it differs from a smooth layer."""

    gain: float
    new_gain: float
    status: Status = Status.FINE
    drifts: bool = False  # whether it leaves a drift, or on probation a candidate
    last_error: float = 1  # as a multiple of this step's
    loads: tuple = (1200, 1100, 1050, 950, 900, 800)
    changes: tuple = _CHANGES  # that would balance each expert; -1e-20 is a tie
    busiest_bias: float = -0.1  # the highest of the others is 0.1
    busiest_in_one_bin: bool = False
    control_lead: int | None = None  # how many fewer tokens the control gives the busiest expert
    candidate: float = 1  # on probation, as a multiple of the smooth layer's changes
    steps: int = 100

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
            "drift": np.array(_CHANGES) * self.candidate * (self.gain < 0),
        }
        floats = {name: np.array(values, np.float32) for name, values in state.items()}
        control = np.zeros(EXPERTS, np.int32)
        if self.control_lead is not None:
            control[:] = self.loads
            control[[0, -1]] += -self.control_lead, self.control_lead
        return floats | {
            "histogram": histogram,
            "control": control,
            "steps": np.array([self.steps]),
        }


BRANCHES = {
    "a router that keeps moving": Branch(1, 1, drifts=True),
    "a step cut to the limit": Branch(1, 1, changes=tuple(1000 * each for each in _CHANGES)),
    "noise": Branch(1 / 32, 1 / 32, last_error=-1),
    "noise after a retreat": Branch(1 / 256, 1 / 32, last_error=-1),
    "a jump": Branch(1 / 256, 2, last_error=0),
    "a retreat from the highest bias": Branch(
        0.5, 0.25, changes=_SMALL_FOR_THE_BUSIEST, busiest_bias=0.1
    ),
    "no retreat from below it": Branch(
        1, 1, drifts=True, changes=_SMALL_FOR_THE_BUSIEST, busiest_bias=0.0998
    ),
    "a bias that beats the control": Branch(1, 1, drifts=True, control_lead=-1),
    "a draw with the control": Branch(1, 0.5, control_lead=0),
    "a little harm": Branch(1, 0.5, control_lead=49),
    "much harm": Branch(1, -1, drifts=True, control_lead=50),
    "harm in one odd batch": Branch(1, 1, drifts=True, control_lead=50, last_error=0.5),
    "a little harm in a retreat": Branch(1 / 64, -1, drifts=True, control_lead=1),
    "probation": Branch(-0.25, -0.25, drifts=True),
    "probation far from balance": Branch(
        -0.25, -0.25, Status.TIED, True, loads=(1600, 1100, 1050, 850, 750, 650)
    ),
    "a jump on probation": Branch(-0.25, 2, last_error=0),
    "a small candidate that wins": Branch(-0.25, -0.5, drifts=True, control_lead=33),
    "a whole candidate that wins": Branch(-1, 1 / 32, control_lead=33),
    "a candidate that wins in a jump": Branch(-1, 1 / 32, control_lead=33, last_error=0),
    "a candidate that draws in a jump": Branch(-1, 2, control_lead=0, last_error=0),
    "no bias as the next candidate": Branch(-0.25, -0.25, steps=111),
    "no bias as a candidate that draws": Branch(-1, -1, drifts=True, control_lead=0, candidate=0),
    "no bias as a candidate that loses": Branch(-1, -1, drifts=True, control_lead=-99, candidate=0),
    "a candidate within the noise": Branch(-0.25, -0.5, drifts=True, control_lead=32),
    "a candidate that loses": Branch(-0.25, -0.125, drifts=True, control_lead=-32),
    "on the way to a candidate": Branch(-2.25, -0.25, drifts=True),
    "on the way to one that now loses": Branch(-2.25, -0.125, drifts=True, control_lead=-32),
    "a tie at the least gain": Branch(
        LEAST_GAIN, LEAST_GAIN, changes=(-1e-20, *_CHANGES[1:]), busiest_bias=0.2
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
