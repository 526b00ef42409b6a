"""The default rule: move each bias by as much as would balance that expert by itself.

It has three parts. The `core` is all that a smooth router needs. The `tie_guard` handles scores
that tie. The `control` removes a bias that balances worse than no bias.
"""

import numpy as np

from paddle_qb.balance.update.margin import control, core, tie_guard
from paddle_qb.balance.update.rule import Evidence, Proposal, State, centred
from paddle_qb.kernels.update_abi import Status


def target(fair_share: np.ndarray) -> np.ndarray:
    return fair_share


def propose(state: State, evidence: Evidence) -> Proposal:
    needs = core.needs_of(state, evidence)
    ties = tie_guard.find(state.bias, needs, evidence)
    change = core.without_common_change(tie_guard.parted(needs, ties, evidence), evidence)
    trend = core.trend_of(change, needs.error, state.last_error, evidence.fair_share[0])
    found = control.compare(state.last_error, evidence)

    is_on_probation = state.gain < 0
    # A jump shows that the scores have changed, unless it comes from a bias dropped by chance.
    if is_on_probation and (found.shows_clear_lead or not trend.jumps):
        step = control.step_on_probation(state, change, found, evidence.steps)
    elif not is_on_probation and found.shows_no_benefit:
        step = control.shrink(state, found)
    elif not is_on_probation and ties.overload_highest_bias:
        step = tie_guard.retreat(state, needs)
    else:
        step = core.step(state, change, needs, trend, ties.most_gain)

    status = Status.FINE
    if needs.of_busiest(evidence.position.bin == 0):
        status = Status.OUT_OF_RANGE
    elif tie_guard.prevent_balance(needs, step.gain, evidence):
        status = Status.TIED
    last_error = core.remembered(needs.error, state.last_error)
    return Proposal(State(centred(step.bias), step.gain, last_error, step.drift), change, status)


def held_back(proposal: Proposal, scale: float) -> Proposal:
    """Adjusts a proposal that a limit is about to shorten. The drift is scaled like the step."""
    state, needed, status = proposal
    if state.gain < 0:  # On probation, the control's choice stays the goal of the next steps.
        state = state._replace(gain=state.gain - control.ON_THE_WAY, drift=state.bias)
    else:
        state = state._replace(drift=scale * state.drift)
    # In that case the limit keeps the layer unbalanced, so ties are not reported.
    return Proposal(state, needed, Status.FINE if status == Status.TIED else status)
