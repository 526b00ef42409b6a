"""Ranks the remedies by the time that each would save over the rest of the run, less its cost."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect.findings import JSON_FORMAT, Cause, Diagnosis
from paddle_qb.stragglers.plan.options import MODEL_ERROR, Option, RuledOut, every_remedy
from paddle_qb.stragglers.plan.replan import max_layers
from paddle_qb.stragglers.plan.situation import Assumptions, Situation

_NOTHING = Option("nothing", "Do nothing", saves=0.0)


@dataclass(frozen=True)
class Choice:
    """An option, priced in seconds over the rest of the run."""

    option: Option
    step_seconds: float
    saved_seconds: float
    cost_seconds: float

    @property
    def net_seconds(self) -> float:
        return self.saved_seconds - self.cost_seconds

    def to_json(self) -> dict[str, Any]:
        figures = ("step_seconds", "saved_seconds", "cost_seconds", "net_seconds")
        option = {name: value for name, value in vars(self.option).items() if name != "saves"}
        return option | {name: round(float(getattr(self, name)), 6) for name in figures}


@dataclass(frozen=True)
class Advice:
    situation: Situation
    choices: list[Choice]
    """Best first. Doing nothing is always among them."""
    ruled_out: list[RuledOut]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": JSON_FORMAT,
            "best": self.choices[0].option.remedy,
            "step_seconds": round(self.situation.step_seconds, 6),
            "slow_ranks": self.situation.diagnosis.slow_ranks,
            "remedies": [choice.to_json() for choice in self.choices],
            "ruled_out": dict(self.ruled_out),
            "assumptions": asdict(self.situation.assumed),
            "notes": self.notes,
        }


def advise(diagnosis: Diagnosis, assumptions: Assumptions, run: Path | None = None) -> Advice:
    """`run` is the folder that may hold the experts' loads."""
    situation = Situation(diagnosis, assumptions, run)
    verdicts = list(every_remedy(situation))
    possible = [_NOTHING, *(verdict for verdict in verdicts if isinstance(verdict, Option))]
    choices = [_priced(option, situation) for option in possible]
    # The sort is stable, so doing nothing wins a tie.
    choices.sort(key=lambda choice: (not choice.option.required, -choice.net_seconds))
    ruled_out = [verdict for verdict in verdicts if isinstance(verdict, RuledOut)]
    notes = [*diagnosis.notes, *_notes(situation), *_caveats(choices, assumptions)]
    return Advice(situation, choices, ruled_out, notes)


def _priced(option: Option, situation: Situation) -> Choice:
    step, assumed = situation.step_seconds, situation.assumed
    trusted = 0.0 if 0 < option.saves < MODEL_ERROR * step else option.saves
    cost = assumed.restart_seconds * option.restarts
    return Choice(option, step - option.saves, trusted * assumed.remaining_steps, cost)


def _caveats(choices: list[Choice], given: Assumptions) -> Iterator[str]:
    settings = [choice.option.settings for choice in choices]
    if any("layers" in its for its in settings):
        if given.layers is None:
            yield "The number of layers is a guess: give --layers before you use this split."
        if given.memory is None:
            yield "The split may not fit your memory: give --memory-limit and --layer-memory."
        yield (
            "seg_method counts layers only. If others, such as an embedding, come first in your "
            "PipelineLayer, add their number to each entry but the 0."
        )
    if given.host_trainer and any(len(set(its.get("micro_batches", []))) > 1 for its in settings):
        yield "A Trainer gives all replicas the same count, so the global batch must be rounded up."


def _notes(situation: Situation) -> Iterator[str]:
    if situation.interleaved:
        yield "The pipeline is interleaved: times and any seg_method are for one that is not."
    still_slow = {rank for finding in situation.lasting for rank in finding.ranks}
    if recovered := set(situation.diagnosis.slow_ranks) - still_slow:
        yield f"Nothing is planned for {name_ranks(recovered)}, back to normal by the last step."
    for finding in (one for one in situation.diagnosis.findings if one.breaks and one.bad_worker):
        yield f"The slowdown of {finding.subject} comes and goes; savings are for the last step."
    if (situation.job.layers > max_layers(situation.job)).any():
        yield "Today's split does not fit the memory given: check --layers and the memory flags."
    for finding in situation.with_cause(Cause.GARBAGE_COLLECTION):
        yield (
            f"No remedy here shortens the garbage collection on {name_ranks(finding.ranks)}: "
            "call gc.disable(), and gc.collect() at the same step on all ranks."
        )
