"""The part of `margin` that keeps a bias only while it balances better than no bias.

In one step of `CONTROL_PERIOD`, the kernel also counts the loads that the same tokens would give
with no bias. A bias that does no better is shrunk. One that does far worse is dropped, and its
layer is put on probation: the bias then changes only to a candidate that the control has counted,
and that has won on tokens that it had not seen.

The control takes all rows of a few steps, and not a few rows of every step. The comparison is then
exact, and does not depend on how the batch is split over ranks and micro-batches.

A layer on probation stores a negative gain, and its candidate in place of the drift. That way a
checkpoint needs no other keys.
"""

from typing import NamedTuple

import numpy as np

from paddle_qb.balance.update.margin.core import DRIFT_MEMORY, NOISE_GAIN, Step, halved
from paddle_qb.balance.update.rule import Evidence, State, total
from paddle_qb.kernels.routing import CONTROL_PERIOD

_MOST_HARM = 0.25  # A bias is dropped if it causes this share of the busiest expert's excess.
# Subtracted from the gain while a limit on each step keeps the bias from reaching its candidate.
ON_THE_WAY = 2.0


class Comparison(NamedTuple):
    """Compares the busiest expert under the layer's bias and under the control's, in tokens."""

    was_made: bool  # whether the control counted this step's tokens
    shows_no_benefit: bool  # whether the layer's own bias did no better
    lead: float  # how many fewer tokens the busiest expert has under the control's bias
    excess: float  # how many more than its fair share it has under the layer's bias
    noise: float  # of one expert's load

    @property
    def shows_clear_lead(self) -> bool:
        return self.was_made and self.lead > self.noise + 1


def compare(last_error: np.ndarray, evidence: Evidence) -> Comparison:
    load, other, fair_share = evidence.load, evidence.control_load, evidence.fair_share[0]
    was_made, lead = total(load - other) == 0, load.max() - other.max()
    # On a batch from a single domain, the control can win by chance. So it must also be as good as
    # the layer's bias was in the earlier steps, rounded to a whole token.
    recent_peak = (1 + last_error.max()) * fair_share + 0.5
    shows_no_benefit = was_made and lead >= 0 and recent_peak >= other.max()
    excess = max(load.max() - fair_share, 1)
    return Comparison(was_made, shows_no_benefit, lead, excess, np.sqrt(fair_share))


def shrink(state: State, found: Comparison) -> Step:
    """Shrinks the bias in proportion to the harm, so that one unlucky batch costs little."""
    # With few tokens per expert, most comparisons are draws, so a draw counts as half a token.
    harm = (found.lead + 0.5) / found.excess
    # Only ties keep the gain this low, and tied tokens go to the highest bias however small it is.
    if harm >= _MOST_HARM or state.gain < NOISE_GAIN:
        # The old bias is the first candidate, so one that lost by chance is back after one step.
        return Step(np.zeros_like(state.bias), -1, state.bias)
    return Step.without_drift(state.bias * (1 - harm / _MOST_HARM), halved(state.gain))


def step_on_probation(state: State, change: np.ndarray, found: Comparison, steps: int) -> Step:
    """The next candidate is the bias plus a running mean of a share of the balancing change.

    That share is the gain's absolute value. A harmful candidate halves it, and any other doubles
    it. Once a candidate with the whole change wins, the core can be trusted again.
    """
    is_on_the_way = state.gain < -ON_THE_WAY
    candidate, share = state.drift, -state.gain - (ON_THE_WAY if is_on_the_way else 0)
    is_zero = not candidate.any()
    wins = found.shows_clear_lead or (found.was_made and is_zero and found.lead >= 0)
    goes_on = is_on_the_way and not (found.was_made and found.lead < 0)
    bias = candidate if wins or goes_on else state.bias
    if wins and not is_zero and share >= 1:
        return Step.without_drift(bias, NOISE_GAIN)

    if found.was_made and not is_zero:
        share = halved(share) if found.lead < -found.noise else min(2 * share, 1)
    # A bias that has won may go stale, so every second candidate is no bias at all.
    if (steps + 1) % (2 * CONTROL_PERIOD) == 0 and np.ptp(state.bias) > 0:
        return Step.without_drift(bias, -share)
    kept = bias if found.was_made else candidate
    return Step(bias, -share, DRIFT_MEMORY * kept + (1 - DRIFT_MEMORY) * (bias + share * change))
