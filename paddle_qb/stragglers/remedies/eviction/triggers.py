"""Decides from the diagnoses of a running job whether it must end."""

from dataclasses import dataclass
from typing import NamedTuple

from paddle_qb.stragglers.detect.episodes import HICCUP
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis, Finding

SLOWDOWN, CORRUPTION, HEARTBEAT = "slowdown", "corruption", "heartbeat"

STEPS_TO_CONFIRM = HICCUP + 1
"""The detectors take so long to see that a slowdown is over."""


class Trigger(NamedTuple):
    reason: str
    evidence: list[str]
    suspects: frozenset[int] = frozenset()


def with_corruption(diagnosis: Diagnosis, slow: Trigger | None) -> Trigger | None:
    """Corruption is the graver reason, but the slow ranks must go as well."""
    findings = [one for one in diagnosis.findings if one.cause is Cause.CORRUPTION]
    if not findings:
        return slow
    _, evidence, suspects = slow or Trigger(CORRUPTION, [])
    blamed = (rank for one in findings if one.bad_worker for rank in one.ranks)
    return Trigger(CORRUPTION, [*map(str, findings), *evidence], suspects.union(blamed))


@dataclass
class _Spell:
    since: float
    lasted_at_step: int | None = None


class SlowSpells:
    """How long each rank has been at least `slowdown` times slower than it should be."""

    def __init__(self, slowdown: float, lasting: float) -> None:
        self._slowdown = slowdown
        self._lasting = lasting
        self._spells: dict[int, _Spell] = {}

    def update(self, step: int, now: float, diagnosis: Diagnosis) -> Trigger | None:
        """One gather in which a rank is not slow ends its spell."""
        findings = [one for one in diagnosis.findings if _may_be_the_machine(one)]
        speeds = {rank: diagnosis.speed.get(rank) or 1 for one in findings for rank in one.ranks}
        slow = [rank for rank, speed in speeds.items() if speed * self._slowdown <= 1]
        self._spells = {rank: self._spells.get(rank) or _Spell(now) for rank in slow}
        confirmed = set()
        for rank, spell in self._spells.items():
            if spell.lasted_at_step is None:
                spell.lasted_at_step = step if now - spell.since >= self._lasting else None
            elif step - spell.lasted_at_step >= STEPS_TO_CONFIRM:
                confirmed.add(rank)
        evidence = [str(one) for one in findings if confirmed.intersection(one.ranks)]
        return Trigger(SLOWDOWN, evidence, frozenset(confirmed)) if confirmed else None


def _may_be_the_machine(finding: Finding) -> bool:
    """The collector's pauses would follow the program to another host."""
    return finding.bad_worker and finding.cause is not Cause.GARBAGE_COLLECTION
