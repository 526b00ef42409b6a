"""The default rule: move each bias by as much as would balance that expert by itself.

It has three parts. The `core` is all that a smooth router needs. The `tie_guard` handles scores
that tie. The `control` takes away a bias that balances worse than none.
"""

from paddle import Tensor

from paddle_qb.balance.update.exact import centred, choose
from paddle_qb.balance.update.margin import control, core, tie_guard
from paddle_qb.balance.update.rule import Evidence, Proposal, State
from paddle_qb.kernels.update_abi import Status


def target(fair_share: Tensor) -> Tensor:
    return fair_share


def propose(state: State, evidence: Evidence) -> Proposal:
    """Every part works out its step for all layers, and a later one overrides an earlier one."""
    needs = core.needs_of(state, evidence)
    ties = tie_guard.find(state.bias, needs, evidence)
    change = core.without_common_change(tie_guard.parted(needs, ties, evidence), evidence)
    trend = core.trend_of(change, needs.error, state.last_error, evidence.fair_share)
    found = control.compare(state.last_error, evidence)

    ordinary = core.step(state, change, needs, trend, tie_guard.most_gain(ties))
    guarded = ordinary.unless(ties.overload_highest_bias, tie_guard.retreat(state, needs))
    checked = guarded.unless(found.shows_no_benefit, control.shrink(state, found))
    # A jump shows that the scores have changed, unless it comes from a bias dropped by chance.
    has_changed = trend.jumps & ~found.shows_clear_lead
    cautious = control.step_on_probation(state, change, found, evidence.steps)
    step = checked.unless(state.gain < 0, cautious.unless(has_changed, ordinary))

    status = choose(tie_guard.prevent_balance(needs, step.gain, evidence), Status.TIED, Status.FINE)
    status = choose(needs.of_busiest(evidence.position.bin == 0), Status.OUT_OF_RANGE, status)
    last_error = core.remembered(needs.error, state.last_error)
    return Proposal(State(centred(step.bias), step.gain, last_error, step.drift), change, status)
