"""Step times from what a trainer prints. They include waiting, so all ranks print the same."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from paddle_qb.stragglers.detect.episodes import LONGEST_TRANSIENT
from paddle_qb.stragglers.detect.timings import RankLayout, Timings

_STEP, _NUMBER = r"(?P<step>\d{1,15})", r"\d{1,15}(?:\.\d+)?(?:e-\d+)?"
_STEP_LINES = {
    # The Trainer of PaddleFormers and of PaddleFleet. An interval has `logging_steps` steps.
    "interval_runtime": re.compile(
        rf"\bglobal_step: {_STEP},.*? interval_runtime: (?P<seconds>{_NUMBER}),"
        rf".*? interval_steps_per_second: (?P<rate>{_NUMBER})"
    ),
    # Megatron. Its batch may grow during a run.
    "elapsed": re.compile(
        rf"\biteration {_STEP}/.*? per iteration \(ms\): (?P<ms>{_NUMBER}) "
        rf"(?:.*? global batch size: (?P<batch>\d{{1,15}}) )?"
    ),
    # PaddleFleetX, and the other suites that follow Paddle's benchmark format.
    "avg_batch_cost": re.compile(
        rf"\bglobal[ _]step:? {_STEP}\b.*? avg_batch_cost: (?P<seconds>{_NUMBER}) s"
    ),
}


_LINES_TO_COMPARE_WITH = 128

_Steps = dict[int, tuple[float, float]]  # in order: a step's seconds, and its batch size or NaN


class StepLog(NamedTuple):
    steps: _Steps
    restarts: list[int]
    replaced: list[tuple[int, _Steps]]
    """For each restart that dropped enough lines to hold a slowdown: its step, and those lines
    after some that came before them."""


def read_steps(lines: Iterable[str]) -> StepLog:
    """After a restart, the new attempt replaces the old from its own first step on."""
    log = StepLog({}, [], [])
    for line in lines:
        for word, pattern in _STEP_LINES.items():
            if word in line and (match := pattern.search(_plain(line))):
                _add(log, {name: float(text) for name, text in match.groupdict().items() if text})
    return log


def _plain(line: str) -> str:
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", line).split())


def _add(log: StepLog, fields: dict[str, float]) -> None:
    step, seconds = int(fields["step"]), fields.get("seconds", fields.get("ms", 0) / 1000)
    if step < next(reversed(log.steps), 0):
        log.restarts.append(step)
        dropped = []
        while next(reversed(log.steps), -1) >= step:
            dropped.append(log.steps.popitem())
        if len(dropped) > LONGEST_TRANSIENT:
            before = islice(reversed(log.steps.items()), _LINES_TO_COMPARE_WITH)
            log.replaced.append((step, dict(reversed([*dropped, *before]))))
    # The rate has too few digits to give a long step's time, but enough to count the steps.
    count = max(round(seconds * fields.get("rate", 0)), 1)
    log.steps[step] = (seconds / count or np.nan, fields.get("batch", np.nan))


def timings_of(logs: Iterable[StepLog]) -> Timings | None:
    """Where several ranks logged a step, the log that reaches the highest step wins."""
    steps: _Steps = {}
    for log in sorted(logs, key=lambda log: max(log.steps, default=0)):
        steps |= log.steps
        restarts = ", ".join(map(str, log.restarts[-8:]))
    if not steps:
        return None
    numbers = np.array(sorted(steps))
    seconds, batch = np.array([steps[step] for step in numbers.tolist()]).T[:, :, None]
    notes = [f"The job restarted at step {restarts}; later steps replace earlier."] * bool(restarts)
    if len(numbers) > 1 and (every := int(np.median(np.diff(numbers)))) > 1:
        notes.append(f"A line covers {every} steps, and a change is placed at the last of them.")
    job = RankLayout(np.zeros(1, np.int64), np.zeros(1, np.int64), (None,))
    return Timings(numbers, job, seconds, batch, includes_waiting=True, notes=tuple(notes))
