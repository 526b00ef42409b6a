"""A trace's diagnosis: the detectors name the suspects, and replay says what each one costs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.causes import duration
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis, Finding
from paddle_qb.stragglers.detect.timings import PIPELINE, Layout, Timings
from paddle_qb.stragglers.plan.pipeline import GRADIENT_SYNC, PASSES, TRANSFERS, Kind
from paddle_qb.stragglers.trace.read import OPTYPES, read_trace
from paddle_qb.stragglers.trace.replay import Replay

_MOST_SUSPECTS = 64  # each costs a replay of the whole trace
_WORTH_SHARING = 1.01
_WORTH_NAMING = 1.03
_MISFIT = 0.05


def diagnose_trace(path: str | Path) -> Diagnosis:
    trace = read_trace(path)
    try:
        replay = Replay(trace)
    except ValueError as error:
        raise ValueError(f"{path}: cannot be replayed: {error}") from None
    found = analyse(_timings(replay))
    findings = [_with_cost(finding, replay) for finding in found.findings]
    return replace(
        found,
        findings=(*findings, *_slow_links(replay)),
        slowdown=replay.slowdown,
        notes=(*found.notes, *_notes(replay)),
        details=_details(replay),
    )


def _timings(replay: Replay) -> Timings:
    ranks = replay.trace.ranks
    order = np.argsort(ranks, axis=None)
    replica, stage = np.unravel_index(order, ranks.shape)
    passes, gc = (replay.per_worker(kinds)[replica, stage].T for kinds in (PASSES, [Kind.GC]))
    groups = {"dp": stage, PIPELINE: replica}
    layout = Layout(ranks[replica, stage], stage, (None,) * ranks.size, groups)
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
    for what, ops in suspects[:_MOST_SUSPECTS]:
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


def _notes(replay: Replay) -> Iterator[str]:
    if skipped := replay.trace.skipped_steps:
        yield f"Steps left out, as their operations differ from most steps': {skipped}."
    replayed, traced = replay.real_times.mean(), replay.traced_times.mean()
    if abs(replayed - traced) > _MISFIT * traced:
        yield (
            f"A step takes {duration(traced)} in the trace but {duration(replayed)} in replay, so "
            "the slowdown leaves something out: untraced work, or clocks that disagree."
        )


def _details(replay: Replay) -> dict[str, Any]:
    """A share is how much of the lost time a part causes by itself. Shares can overlap."""
    excess = np.maximum(replay.real - replay.ideal, 0).sum(axis=1)
    ranks, worker = np.unique(replay.rank, return_inverse=True)
    suspects = np.sort(ranks[np.argsort(-np.bincount(worker, excess))[:_MOST_SUSPECTS]])
    parts = {
        "rank": ((rank, replay.rank == rank) for rank in suspects),
        "stage": ((stage, replay.stage == stage) for stage in np.unique(replay.stage)),
        "operation": ((name, replay.kind == kind) for name, kind in OPTYPES.items()),
    }
    slowdowns = {
        by: {str(name): round(replay.slowdown_from(ops), 4) for name, ops in named if ops.any()}
        for by, named in parts.items()
    }
    lost = replay.slowdown - 1
    shares = {
        f"share_by_{by}": {
            name: round(min(max((slowdown - 1) / lost, 0.0), 1.0), 4)
            for name, slowdown in named.items()
            if replay.slowdown >= _WORTH_SHARING
        }
        for by, named in slowdowns.items()
    }
    return {**shares, "replay": {**_measurements(replay), "slowdown_by": slowdowns}}


def _measurements(replay: Replay) -> dict[str, Any]:
    """What the planners need to know besides the ranks' own times. Seconds are means."""
    replicas, stages = replay.trace.ranks.shape
    chunks = 1 + max(operation.chunk for operation in replay.trace.operations)
    forward, backward = (replay.real[replay.kind == kind] for kind in PASSES)
    transfers_each = 4 * len(forward) / (replicas * stages)  # two ends, in two directions
    transfers = replay.of_kinds(TRANSFERS) & (replay.link >= 0)
    by_link = np.zeros((replicas, stages))
    where = (replay.replica[transfers], replay.link[transfers])
    np.add.at(by_link, where, replay.real[transfers].mean(axis=1) / transfers_each)
    return {
        "traced_seconds": float(replay.traced_times.mean()),
        "replayed_seconds": float(replay.real_times.mean()),
        "ideal_seconds": replay.ideal_time,
        "micro_batches": len(forward) // (stages * chunks),
        "chunks": chunks,
        "forward_share": float(forward.sum() / (forward.sum() + backward.sum())),
        "link_delays": by_link.max(axis=0)[:-1].tolist(),
        "all_reduce_seconds": float(replay.per_worker(GRADIENT_SYNC).mean()),
    }
