"""The part of `margin` that keeps a bias only while it balances better than none.

In one step of `CONTROL_PERIOD`, the kernel also counts the loads that the same tokens would give
with no bias. A bias that does no better is shrunk. One that does far worse is dropped, and its
layer is put on probation: the bias then changes only to a candidate that the control has counted,
and that has won on tokens that it had not seen.

The control takes all rows of a few steps, and not a few rows of every step. The comparison is then
exact, and does not depend on how the batch is split over ranks and micro-batches.

A layer on probation stores a negative gain, and its candidate in place of the drift. That way a
checkpoint needs no other keys.
"""

import math
from typing import NamedTuple

from paddle import Tensor

from paddle_qb._compat import divide
from paddle_qb.balance.update.exact import choose, clip, most, number, total
from paddle_qb.balance.update.margin.core import DRIFT_MEMORY, NOISE_GAIN, Step, halved, spread
from paddle_qb.balance.update.rule import Evidence, State
from paddle_qb.kernels.routing import CONTROL_PERIOD

_MOST_HARM = 0.25  # A bias is dropped if it causes this share of the busiest expert's excess.
# Subtracted from the gain while a limit on each step keeps the bias from reaching its candidate.
ON_THE_WAY = 2.0


class Comparison(NamedTuple):
    """Of the busiest experts under the two biases. Each is `[layers, 1]`, in tokens."""

    was_made: Tensor  # bool: whether the control counted this step's tokens
    shows_no_benefit: Tensor  # bool: whether the layer's own bias did no better
    lead: Tensor  # how many fewer it has under the control's bias
    excess: Tensor  # how many more than its fair share it has under the layer's own
    noise: Tensor  # of one expert's load

    @property
    def shows_clear_lead(self) -> Tensor:
        return self.was_made & (self.lead > self.noise + 1)


def compare(last_error: Tensor, evidence: Evidence) -> Comparison:
    load, other, fair_share = evidence.load, evidence.control_load, evidence.fair_share[:, :1]
    was_made, lead = total(load - other).abs() <= 0, most(load) - most(other)
    # A batch of a single domain can suit no bias by chance. So the control must also match what
    # the layer's bias did in the steps before, rounded to a whole token.
    recent_peak = (1 + most(last_error)) * fair_share + 0.5
    shows_no_benefit = was_made & (lead >= 0) & (recent_peak >= most(other))
    excess = clip(most(load) - fair_share, 1, math.inf)
    return Comparison(was_made, shows_no_benefit, lead, excess, fair_share.sqrt())


def shrink(state: State, found: Comparison) -> Step:
    """In proportion to the harm, so that a useful bias loses little to one unlucky batch."""
    # With few tokens an expert most comparisons are draws, so a draw counts as half a token.
    harm = divide(found.lead + 0.5, found.excess)
    shrunk = Step(state.bias * (1 - harm / _MOST_HARM), halved(state.gain), number(0))
    # Only ties keep the gain this low, and they go to the highest bias however small it is.
    is_dropped = (harm >= _MOST_HARM) | (state.gain < NOISE_GAIN)
    # The old bias is the first candidate, so one that lost by chance is back after one step.
    return shrunk.unless(is_dropped, Step(number(0), number(-1), state.bias))


def step_on_probation(state: State, change: Tensor, found: Comparison, steps: Tensor) -> Step:
    """The next candidate adds to the bias a running mean of a share of the balancing change.

    That share is the gain's size. A candidate that does harm halves it, and any other doubles it.
    Once a candidate with the whole change wins, the core can be trusted again.
    """
    is_on_the_way = state.gain < -ON_THE_WAY
    candidate, share = state.drift, -state.gain - choose(is_on_the_way, ON_THE_WAY, 0)
    is_zero = most(candidate.abs()) <= 0
    wins = found.shows_clear_lead | (found.was_made & is_zero & (found.lead >= 0))
    is_over = wins & ~is_zero & (share >= 1)
    goes_on = is_on_the_way & ~(found.was_made & (found.lead < 0))
    bias = choose(wins | goes_on, candidate, state.bias)

    next_share = choose(found.lead < -found.noise, halved(share), clip(2 * share, 0, 1))
    share = choose(found.was_made & ~is_zero, next_share, share)
    kept = choose(found.was_made, bias, candidate)
    candidate = number(DRIFT_MEMORY) * kept + number(1 - DRIFT_MEMORY) * (bias + share * change)
    # A bias that has won may go stale, so every second candidate is no bias at all.
    last = number(2 * CONTROL_PERIOD - 1, "int64")
    candidate = choose(((steps & last) == last) & (spread(state.bias) > 0), 0, candidate)
    return Step(bias, -share, candidate).unless(is_over, Step(bias, number(NOISE_GAIN), number(0)))
