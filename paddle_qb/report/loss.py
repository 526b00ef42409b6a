"""The loss now, and whether it has risen or stopped being a number."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from paddle_qb.report.now import Series
from paddle_qb.report.run import Run
from paddle_qb.report.statements import Level, News, Number, Statement, Topic, counted, step_range

_RISEN, _JUMPED, _FAR = 1.25, 1.5, 2.0  # times the loss before
_STEPS_OF_A_LOW = 10  # A few easy batches must not count as the lowest level.
# Of the steps. A loss keeps falling too slowly for its noise to show a change of level.
_LAST_SHARE = 0.1
# A loss that has fallen almost to zero can double without harm.
_LEAST_RISE = 0.02  # of the first loss


def losses_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != "loss", "loss" not in name.lower()))


def loss(run: Run) -> Topic:
    """The first loss is judged by its level, and the others only by being finite."""
    names = [name for name in losses_first(run.metrics) if "loss" in name.lower()]
    if not names:
        return Topic()
    broken = {name: step for name in names if (step := _not_finite_since(run, name)) is not None}
    news = [
        _news("bad", f"{_subject(name)} has not been finite since step {step:,}.", step)
        for name, step in broken.items()
    ]
    details = list(_passing_faults(run, [name for name in names if name not in broken]))
    label = "Loss" if names[0] == "loss" else names[0]
    if names[0] in broken:
        return Topic(news, [Number("bad", label, "not finite")], details)
    rise, number = _level(run, names[0], label)
    return Topic([*news, *filter(None, [rise])], [number], details)


def _level(run: Run, name: str, label: str) -> tuple[News | None, Number]:
    series = Series(*run.metrics[name])
    first_step, last_step = series.steps[[0, -1]]
    now = series.now(last_step - max(int(_LAST_SHARE * (last_step - first_step)), _STEPS_OF_A_LOW))
    last, least_rise = series.values[-1], _LEAST_RISE * abs(series.values[0])
    before, value, when = series.lowest(_STEPS_OF_A_LOW), now.figure, step_range(*now[:2])
    # Losses near zero or below it, as in reinforcement learning, have no ratio to judge.
    is_positive = series.values.min() > 0
    if is_positive and now.figure > max(_RISEN * before, before + least_rise):
        since = Series(*run.metrics[name], limit=_RISEN * before).now().since
        if series.values[-3:].argmax() == 2 and last > _RISEN * value:  # It is still climbing.
            value, when = last, step_range(now.last, now.last)
        change = f"has risen from {before:#.3g} to {value:#.3g} since step {since:,}"
    elif is_positive and (jump := series.jump(now, _JUMPED)) and jump.figure > value + least_rise:
        earlier = series.before(jump.step)
        assert earlier is not None
        since, value, before = *jump, earlier.figure
        when = step_range(since, now.last)
        change = f"jumped from {before:#.3g} to {value:#.3g} at step {since:,}"
    else:
        return None, Number("note", label, f"{value:#.4g}", when)
    level: Level = "bad" if value >= _FAR * before else "warn"
    news = _news(level, f"{_subject(name)} {change}.", since)
    return news, Number(level, label, f"{value:#.4g}", when)


def _news(level: Level, text: str, step: int) -> News:
    advice = Statement(
        level,
        f"find what changed by step {step:,}, such as the data or the learning rate.",
        ["If that was not meant, resume from an earlier checkpoint."],
    )
    return News(Statement(level, text), math.inf, advice)


def _subject(name: str) -> str:
    return "The loss" if name == "loss" else name


def _not_finite_since(run: Run, name: str) -> int | None:
    steps, values = run.metrics[name]
    finite = np.flatnonzero(np.isfinite(values))
    return None if np.isfinite(values[-1]) else int(steps[finite[-1] + 1 if finite.size else 0])


def _passing_faults(run: Run, names: list[str]) -> Iterator[Statement]:
    for name in names:
        steps, values = run.metrics[name]
        if (faulty := steps[~np.isfinite(values)]).size:
            times = f"{counted(faulty.size, 'step')}, first in step {faulty[0]:,}"
            yield Statement("warn", f"{_subject(name)} was not finite in {times}.")
