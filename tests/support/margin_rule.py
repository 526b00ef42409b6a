"""The `margin` estimator for one layer, in NumPy, written to be read: the other paths follow it.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its quantile is the change of bias that would balance that expert alone.
"""

import enum
from typing import NamedTuple

import numpy as np

_UPPER_EDGES = np.array([2.0 ** (i // 2 - 40) * (1 + i % 2 / 2) for i in range(1, 129)])
EDGES = np.concatenate([-_UPPER_EDGES[::-1], [0], _UPPER_EDGES])
CHOSEN_BY_A_TIE, LAST_BIN = 127, 255

GAIN_RATE = 0.35
NOISE_GAIN = 1 / 32  # as low as noise takes the gain
JUMP = 3.0  # an error this many times the recent ones is no noise
GAIN_AFTER_JUMP = 2.0  # acts as 1, and leaves the next step whole too, which undoes an outlier
ERROR_MEMORY = 0.9
DRIFT_MEMORY = 0.85  # a little shorter than that of the optimizer's momentum, which makes drift
NEAR_TIE = 2.0**-14  # relative to the bias's spread plus the largest change
LEAST_GAIN = 2.0**-30
TIED_GAIN = 2.0**-10  # only ties take the gain this low
SETTLING_STEPS = 50
TINY = 1e-30


class Status(enum.IntEnum):
    FINE = 0
    TIED = 1
    OUT_OF_RANGE = 2
    FEW_TOKENS = 3


class State(NamedTuple):
    """float32, as stored."""

    bias: np.ndarray  # [experts]
    gain: np.ndarray  # [1]
    last_error: np.ndarray  # [experts]: load / fair share - 1, stretched to its recent peak length
    drift: np.ndarray  # [experts]: the change that the next step is expected to need

    @classmethod
    def new(cls, experts):
        bias, last_error, drift = np.zeros([3, experts], np.float32)
        return cls(bias, np.ones(1, np.float32), last_error, drift)


def update(state, histogram, top_k, steps):
    """The new state and status, from a step's global `histogram [experts, 256]`.

    `steps` is the number of steps before this one. The load is the histogram's lower half, which
    leaves out replayed tokens.
    """
    bias, (gain,), last_error, drift = (array.astype(np.float64) for array in state)
    experts, tokens = len(bias), int(histogram[0].sum())
    fair_share = max(tokens, 1) * top_k / experts
    error = histogram[:, : CHOSEN_BY_A_TIE + 1].sum(1) / fair_share - 1
    bins, before, inside = locate(histogram, tokens * top_k // experts)

    fraction = np.clip((fair_share - before) / np.maximum(inside, 1), 0, 1)
    change = EDGES[bins] + fraction * (EDGES[bins + 1] - EDGES[bins])
    change = change * (1 - 1 / experts)  # the other experts move the opposite way
    # One wild batch must not throw the bias further than the next can bring it back.
    spread = bias.max() - bias.min()
    change = np.clip(change, -(1 + spread), 1 + spread)
    # No bias helps an expert that scores -inf. The others are then all overloaded, and would sink
    # away from it for ever if their common change were kept.
    reachable = bins < LAST_BIN
    change = np.where(reachable, change, 0)
    centred = np.where(reachable, change - change.sum() / max(reachable.sum(), 1), 0)

    # Tokens whose lower scores tie all go to the highest bias, and lowering any other expert sends
    # it more. When that expert is the busiest, and can shed its tokens only as a block, less bias
    # is the one thing that helps: it would have no more tokens with no bias at all.
    worst, busiest = error.max(), error == error.max()
    overload, near = min(worst, 1), NEAR_TIE * (spread + np.abs(change).max())
    is_block = (-change < near * overload) | (bins == CHOSEN_BY_A_TIE)
    blocked = overload > 0 and (busiest & is_block & (bias.max() - bias <= near)).any()

    # Errors no longer than sampling noise alone would make them say little, so it is added to both.
    noise, now, recent = experts / fair_share, dot(error, error), dot(last_error, last_error)
    length, recent_length = np.sqrt(now + noise), np.sqrt(recent + noise)
    # The cosine between this change and one against the last error. It takes the change, since an
    # error that no change can mend must not count as agreement.
    agreement = -dot(centred, last_error) / (np.sqrt(dot(centred, centred)) * recent_length + TINY)

    if blocked:
        gain = max(min(gain, 1) / 4, LEAST_GAIN)
        drift = np.zeros(experts)
        bias = bias * (1 - overload / 2)
    elif length > JUMP * recent_length and gain >= NOISE_GAIN:
        gain = GAIN_AFTER_JUMP
        drift = np.zeros(experts)
        bias = bias + centred
    else:
        # The gain rises while successive errors agree, and falls when they are noise. Chance
        # agreement is the larger the fewer experts there are. After ties, the gain creeps back.
        rise = GAIN_RATE * (agreement - 1 / experts)
        gain = min(max(gain * (1 + rise) / (1 - rise), min(NOISE_GAIN, 1.5 * gain)), 1)
        # An error that agrees with the last although the gain is whole, and that neither shrinks
        # nor grows, comes of a router that keeps moving one way.
        steadiness = min(length, recent_length) / max(length, recent_length)
        lag = max(agreement, 0) * (gain * gain * gain) * (steadiness * steadiness)
        drift = DRIFT_MEMORY * drift + lag * centred
        bias = bias + gain * centred + drift

    # Keeping the recent peak's length stops one calm step from making the next look like a jump.
    error = error * max(ERROR_MEMORY * np.sqrt(recent) / (np.sqrt(now) + TINY), 1)
    new = (bias - bias.sum() / experts, [gain], error, drift)

    is_lump = (busiest & (inside > fair_share / 2 + 8)).any() and worst > 1 and gain <= 1
    settled = steps >= SETTLING_STEPS
    if (busiest & (bins == 0)).any():
        status = Status.OUT_OF_RANGE
    elif settled and fair_share < 1:
        status = Status.FEW_TOKENS
    elif gain < TIED_GAIN or (settled and is_lump):
        status = Status.TIED
    else:
        status = Status.FINE
    return State(*(np.array(values, np.float32) for values in new)), status


def locate(histogram, target):
    """Each row's first bin whose running count is > `target`, and the counts before and in it."""
    running = histogram.cumsum(1)
    bins = np.minimum((running <= target).sum(1), LAST_BIN)
    rows = np.arange(len(histogram))
    return bins, running[rows, bins] - histogram[rows, bins], histogram[rows, bins]


def dot(left, right):
    return (left * right).sum()
