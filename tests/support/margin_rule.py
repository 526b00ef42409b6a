"""The `margin` estimator for one layer, in NumPy, written to be read: the other paths follow it.

An expert's histogram holds how far each token is from flipping: below zero the tokens that chose
it, above zero the others. Its quantile is the change of bias that would balance that expert alone.
paddle_qb/balance/update/margin/ gives the reasons for each step.
"""

import enum
from typing import NamedTuple

import numpy as np

_UPPER_EDGES = np.array([2.0 ** (i // 2 - 40) * (1 + i % 2 / 2) for i in range(1, 129)])
EDGES = np.concatenate([-_UPPER_EDGES[::-1], [0], _UPPER_EDGES])
CHOSEN_BY_A_TIE, PASSED_OVER_BY_A_TIE, LAST_BIN = 127, 128, 255

GAIN_RATE, DISAGREEMENT_WEIGHT, NOISE_GAIN, LEAST_GAIN = 0.25, 2.0, 1 / 32, 2.0**-12
JUMP, GAIN_AFTER_JUMP, ERROR_MEMORY, DRIFT_MEMORY, TINY = 3.0, 2.0, 0.9, 0.85, 1e-30
SMALL_CHANGE, ROUNDED_GAIN, SETTLING_STEPS, BY_CHANCE = 0.25, 0.25, 50, 8
MOST_HARM, ON_THE_WAY = 0.25, 2


class Status(enum.IntEnum):
    FINE = 0
    TIED = 1
    OUT_OF_RANGE = 2


class State(NamedTuple):
    """float32, as stored."""

    bias: np.ndarray  # [experts]
    gain: np.ndarray  # [1]; negative on probation
    last_error: np.ndarray  # [experts]: load / fair share - 1, stretched to its recent peak length
    drift: np.ndarray  # [experts]: the change that the next step will need, or a candidate bias


def update(state, histogram, control_load, top_k, steps):
    """The new state and status, from a step's global `histogram [experts, 256]`.

    `steps` is the number of steps before this one. The load is the histogram's lower half, which
    leaves out replayed tokens. `control_load` is zero unless this is a control step.
    """
    bias, (gain,), last_error, drift = (array.astype(np.float64) for array in state)
    experts, tokens = len(bias), int(histogram[0].sum())
    fair_share, zeros = max(tokens, 1) * top_k / experts, np.zeros(experts)
    load = histogram[:, : CHOSEN_BY_A_TIE + 1].sum(1)
    error = load / fair_share - 1
    worst, busiest = error.max(), error == error.max()

    # The core: the change that each expert needs.
    bins, before, inside = locate(histogram, tokens * top_k // experts)
    fraction = np.clip((fair_share - before) / np.maximum(inside, 1), 0, 1)
    change = (EDGES[bins] + fraction * (EDGES[bins + 1] - EDGES[bins])) * (1 - 1 / experts)
    limit = 1 + np.ptp(bias)
    reachable, by_a_tie = bins < LAST_BIN, bins == CHOSEN_BY_A_TIE
    is_known = reachable & ~by_a_tie & (bins != PASSED_OVER_BY_A_TIE)
    change = np.where(is_known, np.clip(change, -limit, limit), 0)
    typical, is_limited = np.abs(change).mean(), np.abs(change).max() >= limit

    # The tie guard: whether ties overload the highest bias, and a change that parts rounded ones.
    are_rounded = by_a_tie.sum() > top_k
    is_small = -change < min(SMALL_CHANGE * typical, bias.max() - bias.mean())
    is_cause = (bias == bias.max()) & (is_small | (by_a_tie & ~are_rounded))
    retreats = worst > 0 and (busiest & is_cause).any()
    change = np.where(are_rounded & by_a_tie, (fraction - 1) * typical, change)

    # The core again: how this step compares with the recent ones.
    change = np.where(reachable, change - change.sum() / max(reachable.sum(), 1), 0)
    noise, now, recent = experts / fair_share, error @ error, last_error @ last_error
    length, recent_length = np.sqrt(now + noise), np.sqrt(recent + noise)
    agreement = -(change @ last_error) / (np.sqrt(change @ change) * recent_length + TINY)
    jumps = length > JUMP * recent_length

    # The control: by how many tokens its bias relieves the busiest expert.
    was_counted, lead = control_load.sum() == load.sum(), load.max() - control_load.max()
    matches_recent = (1 + last_error.max()) * fair_share + 0.5 >= control_load.max()
    leads = was_counted and lead > np.sqrt(fair_share) + 1
    halved = np.clip(abs(gain) / 2, LEAST_GAIN, 1 / 2)

    if gain < 0 and (leads or not jumps):  # On probation, `drift` holds a candidate.
        is_on_the_way, is_zero = gain < -ON_THE_WAY, not drift.any()
        share = -gain - ON_THE_WAY * is_on_the_way
        goes_on = is_on_the_way and not (was_counted and lead < 0)
        wins = leads or (was_counted and is_zero and lead >= 0)
        tries_zero = steps % 16 == 15 and np.ptp(bias) > 0
        bias = drift if wins or goes_on else bias
        if wins and not is_zero and share >= 1:
            gain, drift = NOISE_GAIN, zeros
        else:
            if was_counted and not is_zero:
                share = (
                    max(share / 2, LEAST_GAIN) if lead < -np.sqrt(fair_share) else min(2 * share, 1)
                )
            kept = bias if was_counted else drift
            drift = DRIFT_MEMORY * kept + (1 - DRIFT_MEMORY) * (bias + share * change)
            gain, drift = -share, zeros if tries_zero else drift
    elif gain >= 0 and was_counted and lead >= 0 and matches_recent:
        harm = (lead + 0.5) / max(load.max() - fair_share, 1)
        if harm >= MOST_HARM or gain < NOISE_GAIN:
            bias, gain, drift = zeros, -1, bias
        else:
            bias, gain, drift = bias * (1 - harm / MOST_HARM), halved, zeros
    elif gain >= 0 and retreats:
        bias = bias + np.minimum((bias.max() - bias) * (min(worst, 1) / 2), typical)
        gain, drift = halved, zeros
    elif jumps:
        bias, gain, drift = bias + change, GAIN_AFTER_JUMP, zeros
    else:
        chance = 1 / experts + DISAGREEMENT_WEIGHT * min(agreement, 0) ** 2
        rise = GAIN_RATE * (agreement - chance)
        most = ROUNDED_GAIN if are_rounded else 1
        gain = np.clip(gain * (1 + rise) / (1 - rise), NOISE_GAIN, most)
        steadiness = min(length, recent_length) / max(length, recent_length)
        lag = 0 if is_limited else max(agreement, 0) * gain**3 * steadiness**2
        drift = DRIFT_MEMORY * drift + lag * change
        bias = bias + gain * change + drift

    error = error * max(ERROR_MEMORY * np.sqrt(recent) / (np.sqrt(now) + TINY), 1)
    new = (bias - bias.mean(), [gain], error, drift)

    is_unbalanced = worst > min(1, (experts / top_k - 1) / 4)
    in_one_bin = (busiest & (inside > min(worst, 1) * fair_share + BY_CHANCE)).any()
    does_harm = -1 < gain < 0 and min(worst, 1) * fair_share > BY_CHANCE
    if (busiest & (bins == 0)).any():
        status = Status.OUT_OF_RANGE
    elif steps >= SETTLING_STEPS and (in_one_bin or does_harm) and is_unbalanced and gain <= 1:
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
