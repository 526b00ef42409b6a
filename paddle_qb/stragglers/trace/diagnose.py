"""A trace's diagnosis: the detectors name the suspects, and replay says what each one costs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis, Finding, duration
from paddle_qb.stragglers.detect.timings import PIPELINE, RankLayout, Timings
from paddle_qb.stragglers.pipeline import GRADIENT_SYNC, PASSES, TRANSFERS, Kind
from paddle_qb.stragglers.trace.read import read_trace
from paddle_qb.stragglers.trace.replay import MOST_SUSPECTS, Replay, summarise

_WORTH_NAMING = 1.03
_WORTH_EXPLAINING = 1.1
_MISFIT = 0.05
_IN_STEP = 0.9  # the paper's correlation of passes, from which it blames sequence lengths


def diagnose_trace(path: str | Path) -> Diagnosis:
    trace = read_trace(path)
    try:
        replay = Replay(trace)
    except ValueError as error:
        raise ValueError(f"{path}: cannot be replayed: {error}") from None
    found = analyse(_timings(replay))
    findings = [_with_cost(finding, replay) for finding in found.findings]
    findings += _slow_links(replay)
    if not findings and replay.slowdown >= _WORTH_EXPLAINING:
        findings.append(_nobody_in_particular(replay))
    return replace(
        found,
        findings=tuple(findings),
        slowdown=replay.slowdown,
        notes=(*found.notes, *_notes(replay)),
        details=summarise(replay),
    )


def _timings(replay: Replay) -> Timings:
    ranks = replay.trace.ranks
    order = np.argsort(ranks, axis=None)
    replica, stage = np.unravel_index(order, ranks.shape)
    passes, gc = (replay.per_worker(kinds)[replica, stage].T for kinds in (PASSES, [Kind.GC]))
    counts = replay.micro_batches
    passes *= counts.mean() / counts[replica]
    groups = {"dp": stage, PIPELINE: replica}
    layout = RankLayout(ranks[replica, stage], stage, (None,) * ranks.size, groups)
    return Timings(replay.trace.steps, layout, seconds=passes + gc, gc=gc)


def _with_cost(finding: Finding, replay: Replay) -> Finding:
    slowdown = replay.slowdown_from(np.isin(replay.rank, finding.ranks))
    cost = f"Replayed with all else ordinary, it alone slows the job {slowdown:.2f}x."
    return replace(finding, evidence=f"{finding.evidence} {cost}")


def _slow_links(replay: Replay) -> Iterator[Finding]:
    """Links that take at least twice the usual time, and by themselves hold the job up."""
    suspects = [
        (what, np.flatnonzero(chosen))
        for what, chosen in _links(replay)
        if replay.real[chosen].sum() > 2 * replay.ideal[chosen].sum()
    ]
    suspects.sort(key=lambda suspect: -replay.real[suspect[1]].mean())
    for what, ops in suspects[:MOST_SUSPECTS]:
        slowdown = replay.slowdown_from(np.isin(np.arange(replay.graph.size), ops))
        if slowdown < _WORTH_NAMING:
            continue
        real, usual = replay.real[ops], float(replay.ideal[ops].mean())
        first = int(np.argmax(real.mean(axis=0) > 2 * usual))
        steady = np.quantile(real[:, first:], 0.25) > real[:, first:].mean() / 2
        yield Finding(
            cause=Cause.SLOW_LINK if steady else Cause.LINK_JITTER,
            ranks=tuple(np.unique(replay.rank[ops]).tolist()),
            bad_worker=False,
            first_step=int(replay.trace.steps[first]),
            size=float(real[:, first:].mean() / usual) if usual else None,
            evidence=f"Their {what} take {duration(real[:, first:].mean())} each, where others "
            f"take {duration(usual)}. Replayed with all else ordinary, they alone slow the job "
            f"{slowdown:.2f}x. The evidence cannot tell which end is at fault.",
        )


def _links(replay: Replay) -> Iterator[tuple[str, np.ndarray]]:
    replicas, stages = replay.trace.ranks.shape
    transfers, sync = replay.of_kinds(TRANSFERS), replay.of_kinds(GRADIENT_SYNC)
    for stage in range(stages):
        yield "data-parallel collectives", sync & (replay.stage == stage)
        crossing = transfers & (replay.link == stage)
        for replica in range(replicas):
            yield "pipeline transfers", crossing & (replay.replica == replica)


def _nobody_in_particular(replay: Replay) -> Finding:
    """Time is lost, but no worker, stage or link is slow step after step."""
    cause, evidence = Cause.UNKNOWN, "No worker, stage or link is slow for long enough to be named."
    if (correlation := _correlation_of_passes(replay)) >= _IN_STEP:
        cause = Cause.UNEVEN_TOKENS
        evidence += f" A slow forward pass has a slow backward pass (r = {correlation:.2f})."
    return Finding(
        cause=cause,
        ranks=tuple(np.unique(replay.rank).tolist()),
        bad_worker=False,
        first_step=int(replay.trace.steps[0]),
        size=replay.slowdown,
        evidence=evidence,
    )


def _correlation_of_passes(replay: Replay) -> float:
    """Between each micro-batch's two passes, once the pace of its worker and step is taken out."""
    order = np.lexsort([replay.chunk, replay.rank])
    counts = np.unique(replay.rank[replay.kind == Kind.FORWARD], return_counts=True)[1]
    forward, backward = (replay.real[order[replay.kind[order] == kind]] for kind in PASSES)
    if forward.shape != backward.shape:
        return 0.0
    for seconds in (forward, backward):
        for worker in np.split(seconds, np.cumsum(counts)[:-1]):
            worker -= worker.mean(axis=0)
    spread = forward.std() * backward.std()
    return float((forward * backward).mean() / spread) if spread > 1e-12 else 0.0


def _notes(replay: Replay) -> Iterator[str]:
    if skipped := replay.trace.skipped_steps:
        yield f"Steps left out, as their operations differ from most steps': {skipped}."
    if np.ptp(replay.micro_batches):
        yield "Replicas have different counts of micro-batches, and are compared as if even."
    replayed, traced = replay.real_times.mean(), replay.traced_times.mean()
    if abs(replayed - traced) > _MISFIT * traced:
        yield (
            f"A step takes {duration(traced)} in the trace but {duration(replayed)} in replay, so "
            "the slowdown leaves something out: untraced work, or clocks that disagree."
        )
