"""The `margin` estimator for one layer, in NumPy, written to be read: the other paths follow it.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its quantile is the change of bias that would balance that expert alone.
"""

import enum
from typing import NamedTuple

import numpy as np

_UPPER_EDGES = np.array([2.0 ** (i // 2 - 40) * (1 + i % 2 / 2) for i in range(1, 129)])
EDGES = np.concatenate([-_UPPER_EDGES[::-1], [0], _UPPER_EDGES])
CHOSEN_BY_A_TIE, PASSED_OVER_BY_A_TIE, LAST_BIN = 127, 128, 255

GAIN_RATE = 0.25
DISAGREEMENT_WEIGHT = 2.0
NOISE_GAIN = 1 / 32  # as low as noise takes the gain
SMALL_BIAS_GAIN = 2.0**-9  # the same in one group, while the typical change exceeds the whole bias
JUMP = 3.0  # an error this many times the recent ones is no noise
GAIN_AFTER_JUMP = 2.0  # acts as 1, and leaves the next step whole too, which undoes an outlier
ERROR_MEMORY = 0.9
DRIFT_MEMORY = 0.85  # a little shorter than that of the optimizer's momentum, which makes drift
SMALL_CHANGE = 0.25  # of the typical one
NEAR_TOP = 1 / 16  # of an expert's own change
LEAST_RECOVERY = 1.25  # of the gain, in a step after a retreat
LEAST_GAIN = 2.0**-20
TIED_GAIN = 2.0**-12  # only retreats take the gain this low
ROUNDED_GAIN = 0.25  # the most, while rounded scores tie
FEW_TOKENS = 8  # for each expert in a step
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


def update(state, histogram, top_k, steps, in_one_group=False):
    """The new state and status, from a step's global `histogram [experts, 256]`.

    `steps` is the number of steps before this one. The load is the histogram's lower half, which
    leaves out replayed tokens. `in_one_group` says that a token may use one of several groups.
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
    # No bias helps an expert that scores -inf, and a tie does not say how far to move.
    reachable, by_a_tie = bins < LAST_BIN, bins == CHOSEN_BY_A_TIE
    change = np.where(reachable & ~by_a_tie & (bins != PASSED_OVER_BY_A_TIE), change, 0)
    typical, is_limited = np.abs(change).mean(), np.abs(change).max() >= 1 + spread

    # One tie that many tokens share overloads at most k experts. Ties that overload more come of
    # rounded scores, and a bias can part them.
    is_rounded = by_a_tie.sum() > top_k

    # Tokens whose lower scores are nearly equal all go to the highest bias, and lowering any other
    # expert sends it more. It is then the busiest, although it needs only a small change.
    worst, busiest = error.max(), error == error.max()
    is_small = -change < min(SMALL_CHANGE * typical, bias.max() - bias.mean())
    is_cause = (bias - NEAR_TOP * change >= bias.max()) & (is_small | (by_a_tie & ~is_rounded))
    retreats = worst > 0 and (busiest & is_cause).any()

    change = np.where(is_rounded & by_a_tie, (fraction - 1) * typical, change)
    # Beside an unreachable expert the others are all overloaded, and would sink away from it for
    # ever if their common change were kept.
    centred = np.where(reachable, change - change.sum() / max(reachable.sum(), 1), 0)

    # Errors no longer than sampling noise alone would make them say little, so it is added to both.
    noise, now, recent = experts / fair_share, dot(error, error), dot(last_error, last_error)
    length, recent_length = np.sqrt(now + noise), np.sqrt(recent + noise)
    # The cosine between this change and one against the last error. It takes the change, since an
    # error that no change can mend must not count as agreement.
    agreement = -dot(centred, last_error) / (np.sqrt(dot(centred, centred)) * recent_length + TINY)

    if retreats:
        gain = max(min(gain, 1) / 2, LEAST_GAIN)
        drift = np.zeros(experts)
        bias = bias + np.minimum((bias.max() - bias) * (min(worst, 1) / 2), typical)
    elif length > JUMP * recent_length:
        gain = GAIN_AFTER_JUMP
        drift = np.zeros(experts)
        bias = bias + centred
    else:
        # The gain rises while successive errors agree, and falls when they are noise. Chance
        # agreement is the larger the fewer experts there are, or the fewer domains move them
        # together. Chance disagrees as strongly and as often, so disagreement measures it.
        chance = 1 / experts + DISAGREEMENT_WEIGHT * min(agreement, 0) ** 2
        rise = GAIN_RATE * (agreement - chance)
        floor = SMALL_BIAS_GAIN if in_one_group and typical > spread else NOISE_GAIN
        gain = max(gain * (1 + rise) / (1 - rise), min(floor, LEAST_RECOVERY * gain))
        gain = min(gain, ROUNDED_GAIN if is_rounded else 1)
        # An error that agrees with the last although the gain is whole, and that neither shrinks
        # nor grows, comes of a router that keeps moving one way, or else of the limit.
        steadiness = min(length, recent_length) / max(length, recent_length)
        lag = max(agreement, 0) * (gain * gain * gain) * (steadiness * steadiness)
        drift = DRIFT_MEMORY * drift + (0 if is_limited else lag) * centred
        bias = bias + gain * centred + drift

    # Keeping the recent peak's length stops one calm step from making the next look like a jump.
    error = error * max(ERROR_MEMORY * np.sqrt(recent) / (np.sqrt(now) + TINY), 1)
    new = (bias - bias.sum() / experts, [gain], error, drift)

    is_unbalanced = worst > min(1, (experts / top_k - 1) / 4)
    is_lump = (busiest & (inside > min(worst, 1) * fair_share + 8)).any()
    settled = steps >= SETTLING_STEPS
    if (busiest & (bins == 0)).any():
        status = Status.OUT_OF_RANGE
    elif settled and fair_share < FEW_TOKENS:
        status = Status.FEW_TOKENS
    elif gain < TIED_GAIN or (settled and is_lump and is_unbalanced and gain <= 1):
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
