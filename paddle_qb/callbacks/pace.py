"""How fast `install` lets a job's bias move. A new bias raises a trained model's loss."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, NamedTuple

from paddle_qb.integrations.job import Job

_PLACE = "place=True evens out the EP ranks, and changes no route."
_WAYS_TO_BALANCE = f"To balance at some cost in loss, pass balance=True. {_PLACE}"


class Pace(Enum):
    FULL = "full"
    LIMITED = "limited"  # no faster than the job's own rule
    OWN_RULE = "own rule"  # the job's own rule goes on, and we observe
    LEFT_ALONE = "left alone"  # nothing moves the bias, and we observe


class Choice(NamedTuple):
    pace: Pace
    line: str  # for the job's log
    max_change: float = math.inf

    @property
    def balances(self) -> bool:
        return self.pace in (Pace.FULL, Pace.LIMITED)


class History(NamedTuple):
    """What a job chose before the checkpoint that is now resumed.

    It is kept in the `trial_params` of the Trainer's state, which neither framework uses. So every
    kind of checkpoint holds it, and it is loaded exactly when the step number is.
    """

    pace: Pace
    rate_was_zero: bool = False

    @classmethod
    def load(cls, state: Any) -> History | None:
        saved = getattr(state, "trial_params", None) or {}
        if "paddle_qb_pace" not in saved:
            return None
        try:
            return cls(Pace(saved["paddle_qb_pace"]), bool(saved.get("paddle_qb_rate_was_zero")))
        except ValueError:
            raise ValueError(
                f"paddle_qb_pace is {saved['paddle_qb_pace']!r:.80} in the resumed Trainer state, "
                "which needs a newer paddle_qb"
            ) from None

    def save(self, state: Any) -> None:
        ours = {"paddle_qb_pace": self.pace.value, "paddle_qb_rate_was_zero": self.rate_was_zero}
        state.trial_params = (getattr(state, "trial_params", None) or {}) | ours


FULL = Choice(Pace.FULL, "Quantile balancing is installed.")
OBSERVED = Choice(Pace.LEFT_ALONE, "Observing the routers.")


def choose(job: Job, history: History | None, *, rate_is_zero: bool) -> Choice:
    """Chooses the pace for a job that has asked neither to observe nor to balance."""
    # paddle_qb 0.2 froze an unsaved bias, although its checkpoint looks as if it ran at full pace.
    if history and history.pace is Pace.FULL and not job.is_unsaved:
        # Pretraining recipes freeze the bias for their last steps by turning the rate to zero.
        if rate_is_zero and not history.rate_was_zero:
            return _observing(Pace.LEFT_ALONE, "This job has turned its bias update rate to 0")
        return FULL
    if not job.is_trained or (job.uses_quantile_balancing and not rate_is_zero):
        return FULL
    if not job.methods and not job.is_balanced_by_hand:
        return Choice(Pace.LEFT_ALONE, f"The model has no bias, so it is only observed. {_PLACE}")
    if not job.rate:
        return _observing(Pace.LEFT_ALONE, "The model is trained and the job leaves its bias alone")
    if job.is_unsaved:
        return _observing(Pace.OWN_RULE, "The model is trained and its adapter cannot save a bias")
    # Follow the history, as the job's own rule can change whether the bias needs a shift.
    if history.pace is Pace.OWN_RULE if history else job.needs_lift:
        why = "The model was trained with a bias so low that it can pick experts outside its groups"
        return _observing(Pace.OWN_RULE, f"{why}. The job's own rule keeps those routes")
    line = (
        "Quantile balancing is installed. The model is trained, so a step moves its bias by at "
        f"most {job.rate:g}, as the job's own rule would. To balance faster at some cost in loss, "
        f"pass balance=True. {_PLACE}"
    )
    return Choice(Pace.LIMITED, line, job.rate)


def _observing(pace: Pace, why: str) -> Choice:
    return Choice(pace, f"{why}, so paddle_qb only observes. {_WAYS_TO_BALANCE}")
