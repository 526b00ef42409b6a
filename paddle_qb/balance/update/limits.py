"""The limits on one update: how far any bias moves, and how many choices change."""

import math

import numpy as np

from paddle_qb.balance.update import margin
from paddle_qb.balance.update.rule import Evidence, Proposal, State, total

# The loads cannot predict the effect of a change beyond this many times the needed one.
_MOST_OVERSHOOT = 2.0


def within_limits(
    old: State, proposal: Proposal, evidence: Evidence, max_change: float, max_rerouted: float
) -> tuple[Proposal, float]:
    """Returns the proposal, shortened if needed, and the share of choices that it reroutes."""
    bias, has_limit = proposal.state.bias, max_change < math.inf
    # Only differences between biases matter. Under a limit, we measure them from the experts that
    # hold the tokens, so that all idle experts rise at the full rate, as under a sign rule.
    weights = evidence.load if has_limit else np.ones_like(bias)
    proposed = bias - old.bias
    proposed = proposed - total(weights * proposed) / max(total(weights), 1)
    change = proposed.clip(-max_change, max_change)
    share = _share_rerouted(change, proposal.needed, evidence)

    is_cut, is_over = abs(proposed).max() > max_change, share > max_rerouted
    factor = max_rerouted / share if is_over else 1
    if (is_cut or is_over) and evidence.routing.method == "margin":
        proposal = margin.held_back(proposal, 0 if is_cut else factor)
    # Centring the bias is a change too, so under a limit its mean stays where it is. But an empty
    # bias must stay exactly zero, since adding even a constant rounds tiny scores into ties.
    if is_cut or is_over or (has_limit and bias.any()):
        bias = old.bias + factor * change
    return proposal._replace(state=proposal.state._replace(bias=bias)), min(share, max_rerouted)


def _share_rerouted(change: np.ndarray, needed: np.ndarray, evidence: Evidence) -> float:
    """Estimates the share of rerouted choices.

    The needed change would give an expert its fair load, and a smaller change moves proportionally
    less.
    """
    part = np.where(needed != 0, np.minimum(abs(change / needed), _MOST_OVERSHOOT), 0)
    moved = total(abs(evidence.fair_share - evidence.load) * part)
    return min(moved / (2 * total(evidence.fair_share)), 1)
