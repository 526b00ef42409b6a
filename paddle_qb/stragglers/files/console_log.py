"""Step times from a trainer's console log. They include waiting, so they are equal on all ranks."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice

import numpy as np

from paddle_qb.stragglers.detect.episodes import LONGEST_TRANSIENT, SMALLEST
from paddle_qb.stragglers.detect.timings import RankLayout, Timings

_STEP, _NUMBER = r"(?P<step>\d{1,15})", r"\d{1,15}(?:\.\d+)?(?:e-\d+)?"
# For each format: a word that its step lines contain, and their fields in order. The fields are
# searched one by one, since a single pattern could take cubic time on a repetitive line.
_FIELDS = {
    # The Trainer of PaddleFormers and of PaddleFleet. An interval has `logging_steps` steps.
    "interval_runtime": (
        rf"\bglobal_step: {_STEP},",
        rf" interval_runtime: (?P<seconds>{_NUMBER}),",
        rf" interval_steps_per_second: (?P<rate>{_NUMBER})",
    ),
    # Megatron.
    "elapsed": (rf"\biteration {_STEP}/", rf" per iteration \(ms\): (?P<ms>{_NUMBER})(?= )"),
    # PaddleFleetX, and the other suites that follow Paddle's benchmark format.
    "avg_batch_cost": (
        rf"\bglobal[ _]step:? {_STEP}\b",
        rf" avg_batch_cost: (?P<seconds>{_NUMBER}) s",
    ),
}
_STEP_LINES = {word: list(map(re.compile, fields)) for word, fields in _FIELDS.items()}
_BATCH = re.compile(r" global batch size: (?P<batch>\d{1,15}) ")  # Megatron's may grow in a run.
_LINES_OUT_OF_ORDER = 2  # as where several ranks print to one file

Launch = dict[int, tuple[float, float]]
"""For each step: its seconds, and its batch size or NaN."""


def read_launches(lines: Iterable[str]) -> list[Launch]:
    """A new launch begins wherever the steps go back."""
    launches: list[Launch] = []
    for fields in _step_lines(lines):
        step, seconds = int(fields["step"]), fields.get("seconds", fields.get("ms", 0) / 1000)
        if not launches or _is_restart(launches[-1], step):
            launches.append({})
        # The rate has too few digits to give a long step's time, but enough to count the steps.
        count = max(round(seconds * fields.get("rate", 0)), 1)
        launches[-1][step] = (seconds / count or np.nan, fields.get("batch", np.nan))
    return launches


def _step_lines(lines: Iterable[str]) -> Iterator[dict[str, float]]:
    for line in lines:
        for word, patterns in _STEP_LINES.items():
            if word in line and (fields := _fields(_plain(line), patterns)):
                yield fields


def _plain(line: str) -> str:
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", line).split())


def _fields(line: str, patterns: list[re.Pattern[str]]) -> dict[str, float] | None:
    found: dict[str, str] = {}
    position = 0
    for pattern in patterns:
        if not (match := pattern.search(line, position)):
            return None
        found, position = found | match.groupdict(), match.end()
    if match := _BATCH.search(line, position):
        found |= match.groupdict()
    return {name: float(text) for name, text in found.items()}


def _is_restart(launch: Launch, step: int) -> bool:
    recent = list(islice(reversed(launch), _LINES_OUT_OF_ORDER + 1))
    return len(recent) > _LINES_OUT_OF_ORDER and step < min(recent)


def timings_of(files: Iterable[list[Launch]]) -> list[Timings]:
    """The launches of all files, sorted by the steps that each file's last launch ran."""
    known: list[Launch] = []
    own = []
    for launches in sorted(files, key=lambda launches: -sum(map(len, launches))):
        # Another rank's file only repeats known steps, but the file of a replaced host may not.
        if new := [each for each in launches if all(_differs(each, other) for other in known)]:
            known += new
            own.append(new)
    own.sort(key=lambda launches: (min(launches[-1]), max(launches[-1])))
    # A file may continue where another one ended. Then no step was repeated.
    joined: list[Launch] = []
    for launch in chain.from_iterable(own):
        if joined and min(launch) > max(joined[-1]):
            joined[-1] |= launch
        else:
            joined.append(dict(launch))
    return [_timings(launch) for launch in joined]


def _differs(launch: Launch, known: Launch) -> bool:
    """Whether its steps or times differ for long enough to hide a slowdown."""
    is_other = (
        step not in known or abs(seconds / known[step][0] - 1) > SMALLEST
        for step, (seconds, _) in launch.items()
    )
    return any(other and len(list(run)) > LONGEST_TRANSIENT for other, run in groupby(is_other))


def _timings(launch: Launch) -> Timings:
    numbers = np.array(sorted(launch))
    seconds, batch = np.array([launch[step] for step in numbers.tolist()]).T[:, :, None]
    notes = []
    if len(numbers) > 1 and (every := int(np.median(np.diff(numbers)))) > 1:
        notes.append(f"A line covers {every} steps, and a change is placed at the last of them.")
    job = RankLayout(np.zeros(1, np.int64), np.zeros(1, np.int64), (None,))
    return Timings(numbers, job, seconds, batch, includes_waiting=True, notes=tuple(notes))
