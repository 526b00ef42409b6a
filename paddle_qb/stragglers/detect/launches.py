"""Diagnosing a job that restarted from earlier steps. Repeated steps took time, so they count."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.findings import Diagnosis, Finding
from paddle_qb.stragglers.detect.timings import Timings, concatenate

_STEPS_TO_COMPARE_WITH = 256
_LAUNCHES_NAMED = 8


def analyse_launches(launches: Sequence[Timings]) -> Diagnosis:
    """Compare each launch with its own steps, and with those that led to its checkpoint.

    The launches have one layout, and come in the order in which they ran.
    """
    if len(launches) == 1:
        return analyse(launches[0])
    standing: list[Timings] = []
    diagnoses = []
    for launch in launches:
        while standing and standing[-1].steps[0] >= launch.steps[0]:
            standing.pop()
        if standing:
            standing[-1] = standing[-1].rows(standing[-1].steps < launch.steps[0])
        past = _last_steps(standing)
        whole = _joined([*past, launch])
        diagnoses.append(analyse(whole, first_row=len(whole.steps) - len(launch.steps)))
        standing.append(launch)
    findings = [
        of_launch(finding, number, launches)
        for number, diagnosis in enumerate(diagnoses, 1)
        for finding in diagnosis.findings
    ]
    return replace(
        diagnoses[-1],
        findings=tuple(sorted(findings, key=lambda one: one.recovered_step is not None)),
        change_points=tuple(sorted({step for each in diagnoses for step in each.change_points})),
        slowdown=_slowdown(launches, diagnoses),
        notes=(_list_of(launches), *diagnoses[-1].notes),
        timings=_joined(standing),
        details={"launches": [launch.steps[[0, -1]].tolist() for launch in launches]},
    )


def of_launch(finding: Finding, number: int, launches: Sequence[Timings]) -> Finding:
    """Assign a finding to a launch. Only a finding of the last launch can still be going on."""
    if finding.recovered_step is None and number < len(launches):
        end = int(launches[number - 1].steps[-1]) + 1
        finding = replace(finding, recovered_step=end, ended_with_launch=True)
    return replace(finding, launch=number)


def _last_steps(parts: list[Timings]) -> list[Timings]:
    kept, room = [], _STEPS_TO_COMPARE_WITH
    for part in reversed(parts):
        kept.append(part.rows(slice(-room, None)))
        if (room := room - len(part.steps)) <= 0:
            break
    return kept[::-1]


def _joined(parts: list[Timings]) -> Timings:
    last = parts[-1]
    return replace(concatenate(parts), includes_waiting=last.includes_waiting, notes=last.notes)


def _slowdown(launches: Sequence[Timings], diagnoses: list[Diagnosis]) -> float | None:
    judged = [
        (float(np.nan_to_num(launch.seconds).max(axis=1).sum()), diagnosis.slowdown)
        for launch, diagnosis in zip(launches, diagnoses, strict=True)
        if diagnosis.slowdown
    ]
    ideal = sum(seconds / slowdown for seconds, slowdown in judged)
    return sum(seconds for seconds, _ in judged) / ideal if ideal else None


def _list_of(launches: Sequence[Timings]) -> str:
    spans = [
        f"launch {number} ran steps {launch.steps[0]} to {launch.steps[-1]}"
        for number, launch in enumerate(launches, 1)
    ]
    named = ["..."] * (len(spans) > _LAUNCHES_NAMED) + spans[-_LAUNCHES_NAMED:]
    return f"Restarts repeated some steps, so each launch is judged: {', '.join(named)}."
