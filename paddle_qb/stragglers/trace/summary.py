"""A replay's figures for JSON: each part's share of the slowdown, and what the planners need."""

from typing import Any

import numpy as np

from paddle_qb.stragglers.plan.pipeline import GRADIENT_SYNC, PASSES, TRANSFERS
from paddle_qb.stragglers.trace.read import OPTYPES
from paddle_qb.stragglers.trace.replay import Replay

MOST_SUSPECTS = 64  # each costs a replay of the whole trace
_WORTH_SHARING = 1.01


def summarise(replay: Replay) -> dict[str, Any]:
    """A share is how much of the lost time a part causes by itself. Shares can overlap."""
    excess = np.maximum(replay.real - replay.ideal, 0).sum(axis=1)
    ranks, worker = np.unique(replay.rank, return_inverse=True)
    suspects = np.sort(ranks[np.argsort(-np.bincount(worker, excess))[:MOST_SUSPECTS]])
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
        "micro_batches": int(replay.micro_batches.sum()),
        "chunks": 1 + int(replay.chunk.max()),
        "forward_share": float(forward.sum() / (forward.sum() + backward.sum())),
        "link_delays": by_link.max(axis=0)[:-1].tolist(),
        "all_reduce_seconds": float(replay.per_worker(GRADIENT_SYNC).mean()),
    }
