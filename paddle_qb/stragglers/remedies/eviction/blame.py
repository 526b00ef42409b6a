"""Decides from the ranks' answers which hosts to exclude."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from typing import Any

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect.timings import RankLayout
from paddle_qb.stragglers.remedies.eviction.triggers import CORRUPTION, HEARTBEAT, Trigger

FORMAT = 1

_WHY_NOT_SAVED = {
    CORRUPTION: "The state may be corrupt.",
    HEARTBEAT: "The job hung in the middle of a step, and a save may need every rank.",
}


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What one rank reports of itself."""

    step: int
    device: str
    self_test: dict[str, Any]
    waiting: bool = False
    stack: list[str] | None = None
    """Where the training thread is stuck, innermost call last; None if it is not."""
    saved_to: str | None = None
    save_error: str | None = None


def judge(trigger: Trigger, answers: Mapping[int, Answer], layout: RankLayout) -> dict[str, Any]:
    """Build the verdict file's content. `answers` are by rank, and omit ranks that gave none."""
    hosts = dict(enumerate(layout.hosts))
    excluded, evidence = _suspects(trigger, answers, layout)
    failed = [rank for rank, answer in answers.items() if answer.self_test["passed"] is False]
    if failed:
        evidence.append(f"The self-test failed on {name_ranks(failed)}.")
    if len(failed) <= max(len(hosts) / 2, 1):
        excluded = excluded.union(failed)
    step = max(answer.step for answer in answers.values())
    why_not = _why_no_checkpoint(trigger, answers, failed, silent=hosts.keys() - answers.keys())
    path = next(filter(None, (answers[rank].saved_to for rank in sorted(answers))), None)
    return {
        "format": FORMAT,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "reason": trigger.reason,
        "step": step,
        "exclude_ranks": sorted(excluded),
        "exclude_hosts": sorted({str(hosts[rank]) for rank in excluded}),
        "checkpoint": None if why_not else {"step": step, "path": path},
        "why_no_checkpoint": why_not,
        "evidence": [*trigger.evidence, *evidence],
        "ranks": [
            {
                "rank": rank,
                "host": host,
                "answer": asdict(answers[rank]) if rank in answers else None,
            }
            for rank, host in hosts.items()
        ],
    }


def summary(verdict: Mapping[str, Any]) -> str:
    ranks, hosts = verdict["exclude_ranks"], ", ".join(verdict["exclude_hosts"])
    who = f"Exclude {name_ranks(ranks)}, on {hosts}." if ranks else "No host is excluded."
    why_not = verdict["why_no_checkpoint"]
    saved = f"No checkpoint: {why_not}" if why_not else "A checkpoint is saved."
    ending = f"The job ends at step {verdict['step']} ({verdict['reason']})."
    return " ".join([ending, *verdict["evidence"], who, saved])


def _suspects(
    trigger: Trigger, answers: Mapping[int, Answer], layout: RankLayout
) -> tuple[frozenset[int], list[str]]:
    """The ranks to exclude, and why. A symptom on most ranks is not one machine's fault."""
    half = len(layout.hosts) / 2
    if trigger.reason != HEARTBEAT:
        if len(trigger.suspects) > half:
            return frozenset(), ["More than half of the ranks are suspects, so none is blamed."]
        return trigger.suspects, []
    for ranks, sign in _signs_of_a_hang(answers, layout):
        # A hang starts in one place. Signs on several hosts are those of ranks that wait for it.
        if len(ranks) <= half and len({layout.hosts[rank] for rank in ranks}) == 1:
            return frozenset(ranks), [f"{sign}: {name_ranks(ranks)}."]
    return frozenset(), ["Nothing singles out one host."]


def _signs_of_a_hang(
    answers: Mapping[int, Answer], layout: RankLayout
) -> Iterator[tuple[list[int], str]]:
    """Yield the ranks that show each sign of a hang, with the most reliable sign first."""
    yield [rank for rank in range(len(layout.hosts)) if rank not in answers], "No answer"
    if any(answer.waiting for answer in answers.values()):
        busy = [rank for rank, answer in answers.items() if not answer.waiting]
        yield busy, "Not in the collective in which the others wait"
    yield _odd_stacks(answers, layout), "Stuck elsewhere than most of the stage"


def _odd_stacks(answers: Mapping[int, Answer], layout: RankLayout) -> list[int]:
    """The ranks whose stack differs from most of their stage.

    The CPU runs ahead of a GPU's collectives, so only the stack shows where a rank waits.
    """
    odd = []
    for stage in set(layout.stage.tolist()):
        stacks = {
            rank: tuple(answer.stack or ())
            for rank, answer in answers.items()
            if layout.stage[rank] == stage
        }
        for commonest, votes in Counter(stacks.values()).most_common(1):
            if votes > len(stacks) / 2:
                odd += [rank for rank, stack in stacks.items() if stack != commonest]
    return odd


def _why_no_checkpoint(
    trigger: Trigger, answers: Mapping[int, Answer], failed: list[int], silent: set[int]
) -> str | None:
    if trigger.reason in _WHY_NOT_SAVED:
        return _WHY_NOT_SAVED[trigger.reason]
    if failed:
        return "A self-test failed, so do not trust what was saved."
    if silent:
        return f"Whether {name_ranks(silent)} saved is unknown."
    if unsaved := [rank for rank in sorted(answers) if answers[rank].save_error]:
        return f"Not saved on {name_ranks(unsaved)}: {answers[unsaved[0]].save_error}."
    return None
