"""A trace's diagnosis: the detectors name the suspects, and replay says what each one costs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis, Finding, duration
from paddle_qb.stragglers.detect.timings import PIPELINE, RankLayout, Timings
from paddle_qb.stragglers.pipeline import GRADIENT_SYNC, PASSES, TRANSFERS, Kind
from paddle_qb.stragglers.trace.read import read_trace
from paddle_qb.stragglers.trace.what_if import MOST_SUSPECTS, TraceReplay, summarise

_WORTH_NAMING = 1.03
_WORTH_EXPLAINING = 1.1
_REPLAY_TOLERANCE = 0.05
_LEAST_CORRELATION = 0.9  # the paper's correlation of passes, from which it blames sequence lengths


def diagnose_trace(stream: BinaryIO) -> Diagnosis:
    replay = TraceReplay(read_trace(stream))
    found, details = analyse(_timings(replay)), summarise(replay)
    uneven, durations = _uneven_tokens(replay, found.slow_ranks)
    details["replay"]["evened_seconds"] = replay.slowdown_with(durations) * replay.ideal_time
    findings = []
    for finding in found.findings:
        its_own = np.where(np.isin(replay.rank, finding.ranks)[:, None], durations, replay.ideal)
        findings.append(_with_cost(finding, replay, replay.slowdown_with(its_own)))
    findings += [*uneven, *_slow_links(replay)]
    findings.sort(key=lambda finding: (not finding.bad_worker, -(finding.share or 0)))
    if not findings and replay.slowdown >= _WORTH_EXPLAINING:
        evidence = "No worker, stage or link is slow for long enough to be named."
        findings = [_of_all(replay, cause=Cause.UNKNOWN, size=replay.slowdown, evidence=evidence)]
    return replace(found, findings=tuple(findings), slowdown=replay.slowdown, details=details)


def _timings(replay: TraceReplay) -> Timings:
    ranks = replay.trace.ranks
    order = np.argsort(ranks, axis=None)
    replica, stage = np.unravel_index(order, ranks.shape)
    passes, gc = (replay.per_worker(kinds)[replica, stage].T for kinds in (PASSES, [Kind.GC]))
    counts = replay.micro_batches
    passes *= counts.mean() / counts[replica]
    groups = {"dp": stage, PIPELINE: replica}
    layout = RankLayout(ranks[replica, stage], stage, (None,) * ranks.size, groups)
    return Timings(replay.trace.steps, layout, seconds=passes + gc, gc=gc, notes=(*_notes(replay),))


def _with_cost(finding: Finding, replay: TraceReplay, slowdown: float) -> Finding:
    share = replay.share_of(slowdown)
    cost = f"Replayed with all else normal, it alone slows the job {slowdown:.2f}x"
    cost += "" if share is None else f": {share:.0%} of the lost time"
    return replace(finding, evidence=f"{finding.evidence} {cost}.", share=share)


def _uneven_tokens(replay: TraceReplay, slow_ranks: list[int]) -> tuple[list[Finding], np.ndarray]:
    """Return the finding, if there is one, and the durations with that unevenness removed."""
    if (correlation := _correlation_of_passes(replay)) < _LEAST_CORRELATION:
        return [], replay.real
    passes, slow = replay.of_kinds(PASSES), np.isin(replay.rank, slow_ranks)
    worker = np.where(slow, replay.rank, -1)  # A slow worker keeps its own pace.
    even = replay.evened_out(passes, replay.kind, replay.stage, replay.chunk, worker)
    unevenness = np.divide(replay.real, even, out=np.ones_like(even), where=even > 0)
    if (slowdown := replay.slowdown_with(replay.ideal * unevenness)) < _WORTH_NAMING:
        return [], replay.real
    evidence = (
        "Micro-batches differ in their work: a slow forward pass has a slow backward pass "
        f"(r = {correlation:.2f})."
    )
    finding = _of_all(replay, cause=Cause.UNEVEN_TOKENS, size=slowdown, evidence=evidence)
    return [_with_cost(finding, replay, slowdown)], even


def _slow_links(replay: TraceReplay) -> Iterator[Finding]:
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
        finding = Finding(
            cause=Cause.SLOW_LINK if steady else Cause.LINK_JITTER,
            ranks=tuple(np.unique(replay.rank[ops]).tolist()),
            bad_worker=False,
            first_step=int(replay.trace.steps[first]),
            size=float(real[:, first:].mean() / usual) if usual else None,
            evidence=f"Their {what} take {duration(real[:, first:].mean())} each, where others "
            f"take {duration(usual)}. The evidence cannot tell which end is at fault.",
        )
        yield _with_cost(finding, replay, slowdown)


def _links(replay: TraceReplay) -> Iterator[tuple[str, np.ndarray]]:
    replicas, stages = replay.trace.ranks.shape
    transfers, sync = replay.of_kinds(TRANSFERS), replay.of_kinds(GRADIENT_SYNC)
    for stage in range(stages):
        yield "data-parallel collectives", sync & (replay.stage == stage)
        crossing = transfers & (replay.link == stage)
        for replica in range(replicas):
            yield "pipeline transfers", crossing & (replay.replica == replica)


def _of_all(replay: TraceReplay, **fields: Any) -> Finding:
    ranks, first_step = tuple(np.unique(replay.rank).tolist()), int(replay.trace.steps[0])
    return Finding(ranks=ranks, bad_worker=False, first_step=first_step, **fields)


def _correlation_of_passes(replay: TraceReplay) -> float:
    """The correlation of a micro-batch's two passes, without its worker's and step's pace."""
    pace = replay.evened_out(replay.of_kinds(PASSES), replay.kind, replay.rank, replay.chunk)
    relative = np.divide(replay.real, pace, out=np.ones_like(pace), where=pace > 0) - 1
    order = np.lexsort([replay.chunk, replay.rank])
    forward, backward = (relative[order[replay.kind[order] == kind]] for kind in PASSES)
    if forward.shape != backward.shape or (spread := forward.std() * backward.std()) < 1e-12:
        return 0.0
    return float((forward * backward).mean() / spread)


def _notes(replay: TraceReplay) -> Iterator[str]:
    if skipped := replay.trace.skipped_steps:
        yield f"Steps left out, as their operations differ from most steps': {skipped}."
    if np.ptp(replay.micro_batches):
        yield "Replicas have different counts of micro-batches, and are compared as if even."
    replayed, traced = replay.real_times.mean(), replay.traced_times.mean()
    if abs(replayed - traced) > _REPLAY_TOLERANCE * traced:
        yield (
            f"A step takes {duration(traced)} in the trace but {duration(replayed)} in replay, so "
            "the slowdown leaves something out: untraced work, or clocks that disagree."
        )
