"""The published rule of Kimi K3, as PaddleFleet computes it.

An expert's histogram holds, for each token, the bias at which the expert would reach that token's
cutoff. The new bias is the one that gives the expert a fair share of the tokens.
"""

import numpy as np
from numpy.typing import ArrayLike

from paddle_qb.balance.update.rule import Evidence, Proposal, State, centred, mean
from paddle_qb.kernels.update_abi import Status

# How far an expert beyond the histogram's end may lead all the others.
_MAX_LEAD = 4.0


def target(fair_share: np.ndarray) -> np.ndarray:
    return np.maximum(fair_share, 1)


def propose(state: State, evidence: Evidence) -> Proposal:
    position, bins = evidence.position, evidence.routing.num_bins
    low, high = evidence.bin_range
    bias = low + (position.bin + position.fraction(evidence.target)) * (high - low) / bins
    # Without this limit, the bias of an expert that scores -inf would rise by one in every step.
    leader = bias[position.bin < bins - 1].max(initial=bias.min())
    # PaddleFleet rounds to float32 before it takes the mean away.
    bias = _rounded(np.minimum(bias, leader + _MAX_LEAD))
    bias = _rounded(bias - _rounded(mean(bias)))
    zeros = np.zeros_like(bias)
    return Proposal(State(bias, 1, zeros, zeros), centred(bias - state.bias), Status.FINE)


def _rounded(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float32).astype(np.float64)
