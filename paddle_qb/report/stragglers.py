"""The report's stragglers: their part of the verdict, a rank x step map, and the findings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.log import name_ranks
from paddle_qb.report import cards
from paddle_qb.report.cards import TIMES, Axis, Card, Columns, Scale
from paddle_qb.report.run import Run
from paddle_qb.report.statements import (
    Level,
    News,
    Number,
    Statement,
    Topic,
    command,
    counted,
    multiple,
    step_range,
)
from paddle_qb.report.thinning import last_of, max_of, mean_of
from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis, Finding
from paddle_qb.stragglers.detect.peers import Comparison
from paddle_qb.stragglers.detect.timings import Timings
from paddle_qb.stragglers.sources import diagnose_run

_MOST_ROWS, _MOST_COLUMNS = 128, 300
_MOST_STATEMENTS, _MOST_FINDINGS, _MOST_OUTLINES = 3, 50, 200
_LABEL = "Stragglers"
_FAR_SLOWER = 1.5
_UNEVEN_WORK = (Cause.UNEVEN_TOKENS, Cause.UNEVEN_EXPERTS)
# Causes that `plan` can act on, though no worker is bad.
_NOBODYS_FAULT = (Cause.HEAVY_STAGE, Cause.CORRUPTION, Cause.SLOW_LINK, Cause.LINK_JITTER)
_SCALE = Scale("heat", (1, 1.04, 1.1, 1.25, 1.5, 2, 4, 8, 16), TIMES)


class Stragglers(NamedTuple):
    topic: Topic = Topic()
    cards: Sequence[Card] = ()


def stragglers(run: Run) -> Stragglers:
    """Empty if the run has no straggler log."""
    try:
        diagnosis = diagnose_run(run.folder)
    except ValueError as error:
        if not run.layers:
            raise
        return Stragglers(Topic(details=[Statement("warn", f"Stragglers are left out: {error}.")]))
    if diagnosis is None:
        return Stragglers()
    findings = sorted(diagnosis.findings, key=lambda one: one.recovered_step is not None)
    shown = []
    if diagnosis.timings and diagnosis.timings.seconds.size:
        shown.append(_map(run.name, diagnosis.timings, _on_the_map(diagnosis)))
    if findings:
        shown.append(_table(run.name, findings))
    return Stragglers(_topic(run, diagnosis, findings), shown)


def _topic(run: Run, diagnosis: Diagnosis, findings: list[Finding]) -> Topic:
    details = [*_past(diagnosis, findings), *(Statement("note", note) for note in diagnosis.notes)]
    if lasting := [one for one in findings if one.recovered_step is None]:
        news = [_news(run, one) for one in lasting]
        worst = max(news, key=lambda each: (each.statement.level == "bad", each.cost))
        one = lasting[news.index(worst)]
        value = "corrupt" if one.size is None else f"{multiple(one.size)} slower"
        number = Number(worst.statement.level, _LABEL, value, one.subject)
        shown = [worst, *(each for each in news if each is not worst)][:_MOST_STATEMENTS]
        return Topic(shown, [number], details)
    if not diagnosis.timings or (diagnosis.slowdown is None and not findings):
        news = [News(Statement("note", "Stragglers: too little to compare."))]
        return Topic(news, [Number("note", _LABEL, "unknown", "too little to compare")], details)
    first, last = diagnosis.timings.steps[[0, -1]]
    level: Level = "note" if diagnosis.notes else "good"
    when = step_range(first, last)
    text = "No stragglers now." if findings else f"No stragglers in {when}."
    note = f"{counted(len(findings), 'finding')} earlier" if findings else when
    return Topic([News(Statement(level, text))], [Number(level, _LABEL, "none", note)], details)


def _news(run: Run, finding: Finding) -> News:
    cost = math.inf if finding.size is None else finding.size
    level: Level = "bad" if finding.bad_worker or cost >= _FAR_SLOWER else "warn"
    has_remedy = finding.bad_worker or finding.cause in (*_UNEVEN_WORK, *_NOBODYS_FAULT)
    advice = Statement(
        level,
        "see which remedy is worth its cost.",
        [finding.evidence],
        command("plan", run.folder),
    )
    if not has_remedy:
        step = finding.episodes[-1][0]
        text = f"find what changed by step {step:,}, such as the data, storage or network."
        advice = Statement(level, text, [finding.evidence])
    return News(Statement(level, _sentence(finding)), cost, advice)


def _past(diagnosis: Diagnosis, findings: list[Finding]) -> Iterator[Statement]:
    over = [one for one in findings if one.recovered_step is not None]
    yield from (Statement("note", _sentence(one)) for one in over[:_MOST_STATEMENTS])
    if findings:
        count = f"There are {len(findings):,} findings in all. " * (len(findings) > 1)
        yield Statement("note", count + diagnosis.verdict)


def _sentence(finding: Finding) -> str:
    return f"{finding.headline[:1].upper()}{finding.headline[1:]}."


def _table(run: str, findings: list[Finding]) -> Card:
    rows = [
        [
            one.subject,
            f"{one.first_step:,}" + f" of launch {one.launch}" * bool(one.launch),
            _end_of(one),
            "" if one.size is None else multiple(one.size),
            str(one.cause),
            one.evidence,
        ]
        for one in findings[:_MOST_FINDINGS]
    ]
    header = ("Who", "From step", "Recovered", "Size", "Likely cause", "Evidence")
    cut = f" These are {len(rows)} of {len(findings):,}." * (len(rows) < len(findings))
    caption = f"Of the whole run, and first those that last.{cut}"
    return cards.table(run, "Findings", caption, header, rows) | {"wide": True}


def _end_of(finding: Finding) -> str:
    if finding.ended_with_launch:
        return "not in that launch"
    return "no" if finding.recovered_step is None else f"step {finding.recovered_step:,}"


def _on_the_map(diagnosis: Diagnosis) -> list[Finding]:
    """The findings without the steps that a later launch repeated.

    The map shows only the last run of each step.
    """
    starts = [first for first, _ in diagnosis.details.get("launches", ())]
    shown = []
    for one in diagnosis.findings:
        end = min(starts[one.launch :], default=None) if one.launch else None
        if end is None:
            shown.append(one)
        elif spans := [(a, min(b or end, end)) for a, b in one.episodes if a < end]:
            breaks = tuple((stop, start) for (_, stop), (start, _) in pairwise(spans))
            shown.append(replace(one, recovered_step=spans[-1][1], breaks=breaks))
    return shown


def _map(run: str, timings: Timings, findings: list[Finding]) -> Card:
    steps, ranks = timings.steps, timings.ranks
    step_starts = np.arange(0, len(steps), -(-len(steps) // _MOST_COLUMNS))
    rank_starts = np.arange(0, len(ranks), -(-len(ranks) // _MOST_ROWS))
    # We take the mean, since a median would hide a rank that pauses every few steps. A fast step
    # counts as 1, since it does not win back the time that the job lost in a slow one.
    by_rank = mean_of(np.exp(np.maximum(_excess(timings, findings), 0)), step_starts, axis=0)
    names = [name_ranks(some.tolist()) for some in np.split(ranks, rank_starts[1:])]
    pooled = " A cell of several ranks shows the slowest." * (len(rank_starts) < len(ranks))
    outlines = [box for one in findings for box in _outlines(one, timings, rank_starts)]
    return cards.heat_map(
        run,
        "Time against healthy ranks",
        "A rank's own work, without waiting, over that of its stage's healthy ranks, or over their "
        f"usual time while none is healthy; the mean of a cell's steps.{pooled} Outlines mark the "
        "findings; time lost on a link has no colour.",
        cards.rounded_multiples(max_of(by_rank, rank_starts).T),
        Axis("rank", names, [str(rank) for rank in ranks[rank_starts]]),
        Columns(steps[step_starts].tolist(), last_of(steps, step_starts).tolist()),
        _SCALE,
        outlines=outlines[:_MOST_OUTLINES],
        wide=True,
    )


def _excess(timings: Timings, findings: list[Finding]) -> np.ndarray:
    """[steps, ranks]: the logarithm of each time over what it would be without the findings."""
    causes = {one.cause for one in findings}
    cost = Comparison(timings).cost  # the time that the usual work would have taken
    work = robust.log_of_positive(timings.seconds) - cost
    healthy = np.where(_is_slow(timings, findings), np.nan, cost)
    excess, usual = np.empty_like(cost), np.empty(len(timings.ranks))
    stages = list(timings.layout.stages().values())
    for columns in stages:
        pace = robust.median(healthy[:, columns], axis=1)
        usual[columns] = robust.typical(pace if np.isfinite(pace).any() else cost[:, columns])
        pace[np.isnan(pace)] = usual[columns[0]]
        excess[:, columns] = cost[:, columns] - pace[:, None]
        if causes.intersection(_UNEVEN_WORK):
            extra = work[:, columns] - robust.median(work[:, columns], axis=1)[:, None]
            excess[:, columns] += np.maximum(extra, 0)
    if Cause.HEAVY_STAGE in causes:
        mean_stage = np.log(np.nanmean([np.exp(usual[columns[0]]) for columns in stages]))
        excess += np.maximum(usual - mean_stage, 0)
    return excess


def _is_slow(timings: Timings, findings: list[Finding]) -> np.ndarray:
    """[steps, ranks]: the cells to leave out of the medians. More work is not slowness."""
    is_slow = np.zeros(timings.seconds.shape, bool)
    for one in findings:
        if one.cause not in (*_UNEVEN_WORK, Cause.HEAVY_STAGE, Cause.CORRUPTION):
            for first, last in _spans(one, timings):
                during = (timings.steps >= first) & (timings.steps <= last)
                is_slow[np.ix_(during, np.isin(timings.ranks, one.ranks))] = True
    return is_slow


def _spans(finding: Finding, timings: Timings) -> list[tuple[int, int]]:
    end = int(timings.steps[-1]) + 1
    return [(first, (end if stop is None else stop) - 1) for first, stop in finding.episodes]


def _outlines(finding: Finding, timings: Timings, rank_starts: np.ndarray) -> list[dict[str, Any]]:
    is_named = np.isin(timings.ranks, finding.ranks)
    rows = np.flatnonzero(np.logical_or.reduceat(is_named, rank_starts))
    blocks = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if rows.size else []
    return [
        {"steps": span, "rows": block[[0, -1]].tolist(), "is_at_fault": finding.bad_worker}
        for span in _spans(finding, timings)
        for block in blocks
    ]
