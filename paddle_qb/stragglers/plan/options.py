"""Each remedy's settings for a situation, and the seconds that it would take off a step."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect.findings import Cause
from paddle_qb.stragglers.plan.job import Job, even_split
from paddle_qb.stragglers.plan.late_rank import rounds_after_arrival
from paddle_qb.stragglers.plan.replan import Plan, current_plan, rearrange, reassign
from paddle_qb.stragglers.plan.reshape import plan_schedule
from paddle_qb.stragglers.plan.schedule import one_f_one_b, predict
from paddle_qb.stragglers.plan.situation import Situation

MODEL_ERROR = 0.01
"""A saving below this share of a step is within the model's error."""
_MOST_PASSES = 16_384  # stages x micro-batches of a schedule that is planned in seconds
_MOST_CUTS = 8  # each costs a replay of every pipeline


@dataclass(frozen=True)
class Option:
    remedy: str
    action: str
    saves: float
    """Seconds a step."""
    settings: dict[str, Any] = field(default_factory=dict)
    restarts: bool = False
    required: bool = False
    """Whether the job's results are invalid without it, so that its cost does not matter."""


class RuledOut(NamedTuple):
    remedy: str
    reason: str


_Options = Iterator[Option | RuledOut]


def every_remedy(situation: Situation) -> _Options:
    if situation.timings.includes_waiting:
        for remedy in ("replan", "reshape", "all_reduce_around", "evict"):
            yield RuledOut(remedy, "step times cannot tell which rank or link is slow")
        return
    planners = (_replanning, _reshaping, _reducing_around, _evening_out, _evicting)
    for planner in tqdm(planners, "Planning", unit="remedy", disable=None, leave=False):
        yield from planner(situation)


def _replanning(situation: Situation) -> _Options:
    job, now = situation.job, situation.pass_seconds
    live, restarted = reassign(job), rearrange(job)
    moves = _moves(situation, restarted)
    if live.seconds < now * (1 - 1e-9) and not job.assigns_evenly:
        call = f"remedies.replan(seconds, micro_batches={job.micro_batches})"
        action = f"Reassign the micro-batches, live, with {call}"
        yield Option("replan", action, now - live.seconds, {"micro_batches": live.micro_batches})
    elif not moves and job.assigns_evenly and job.slowness:
        yield RuledOut(
            "replan", "a Trainer or an interleaved pipeline needs equal counts of micro-batches"
        )
    elif not moves:
        yield RuledOut("replan", "no assignment, split or placement that it may choose is quicker")
    if moves:
        settings = {**moves, "micro_batches": restarted.micro_batches}
        what = " and ".join(name for name in ("layers", "ranks") if name in moves)
        action = f"Restart with {what} moved"
        yield Option("replan", action, now - restarted.seconds, settings, restarts=True)


def _moves(situation: Situation, plan: Plan) -> dict[str, Any]:
    job = situation.job
    moves: dict[str, Any] = {}
    if plan.layers != list(job.layers):
        moves |= {"layers": plan.layers, "seg_method": plan.seg_method()}
    if (moved := plan.ranks != job.ranks).any():
        pairs = zip(plan.ranks[moved].tolist(), job.ranks[moved].tolist(), strict=True)
        moves["ranks"] = {str(old): new for old, new in sorted(pairs)}
    return moves


def _reshaping(situation: Situation) -> _Options:
    job = situation.job
    if job.stages == 1 or situation.interleaved:
        yield RuledOut("reshape", "the job has no pipeline, or an interleaved one")
        return
    if job.stages * job.even_share > _MOST_PASSES:
        yield RuledOut("reshape", f"it plans for at most {_MOST_PASSES:,} stages x micro-batches")
        return
    times, limit = situation.slowest_pipeline, _room_in_flight(situation)
    now = predict(one_f_one_b(job.stages, job.even_share), times, overlap=False).seconds
    if now - times.lower_bound(job.even_share) < MODEL_ERROR * now:
        yield RuledOut("reshape", f"no schedule can beat 1F1B by {MODEL_ERROR:.0%} on these links")
        return
    figures = {name: [float(f"{one:.4g}") for one in its] for name, its in vars(times).items()}
    for overlap, where in ((True, "off"), (False, "on")):
        schedule = plan_schedule(times, job.even_share, max_in_flight=limit, overlap=overlap)
        is_faster = now - schedule.seconds >= MODEL_ERROR * now
        if is_faster:
            action = (
                f"Reshape the schedule with remedies.reshape_schedule: warm-ups "
                f"{schedule.warm_ups}, transfers {where} the compute stream"
            )
            action += " (overlap=True, which can hang with DeepEP)" * overlap
            settings = {**figures, "max_in_flight": limit, "overlap": overlap}
            yield Option("reshape", action, now - schedule.seconds, settings)
        elif overlap:  # blocking transfers would do no better
            reason = f"no schedule within --max-in-flight beats 1F1B by {MODEL_ERROR:.0%}"
            yield RuledOut("reshape", reason)
            return


def _room_in_flight(situation: Situation) -> int | list[int]:
    job = situation.job
    if job.memory is None or situation.assumed.max_in_flight:
        return situation.assumed.max_in_flight or job.stages
    return [max(1, room) for room in job.memory.max_in_flight(job.layers, job.even_share)]


def _reducing_around(situation: Situation) -> _Options:
    job, ring_seconds = situation.job, situation.assumed.all_reduce_seconds
    remedy = "all_reduce_around"
    if not job.slowness:
        yield RuledOut(remedy, "no replica arrives late")
    elif job.replicas < 4 or situation.assumed.host_trainer:
        yield RuledOut(remedy, "it needs four replicas or more, and your own loop")
    elif not ring_seconds:
        yield RuledOut(remedy, "the all-reduce's time is unknown: give --all-reduce-seconds")
    else:
        late_rank = max(job.slowness, key=job.slowness.__getitem__)
        replica = int(np.argwhere(job.ranks == late_rank)[0, 0])
        others = replace(job, ranks=np.delete(job.ranks, replica, axis=0))
        others = replace(others, micro_batches=job.even_share * others.replicas)
        lateness = situation.pass_seconds - current_plan(others).seconds
        saves = ring_seconds - _seconds_after_arrival(job.replicas, ring_seconds, lateness)
        action = f"All-reduce around rank {late_rank}, live, with remedies.all_reduce_around"
        # Each rank of the late replica is in a different group, and each group names its own.
        members = sorted(job.ranks[replica].ravel().tolist())
        settings: dict[str, Any] = (
            {"late_rank_by_group": members} if len(members) > 1 else {"late_rank": late_rank}
        )
        yield Option(remedy, action, saves, settings)


def _seconds_after_arrival(ranks: int, ring_seconds: float, lateness: float) -> float:
    """The time left after the late rank arrives.

    A ring sends 2(n - 1) chunks of 1/n. StragglAR's chunks are 1/(n - 1), and some go in advance.
    """
    chunk_seconds = ring_seconds / (2 * (ranks - 1) / ranks) / (ranks - 1)
    before = ranks - 2
    # Counting the rounds is slow for many ranks, where the paper's formula comes close enough.
    after = rounds_after_arrival(ranks) if ranks <= 256 else before + math.ceil(math.log2(ranks))
    return max(0, before * chunk_seconds - lateness) + after * chunk_seconds


def _evening_out(situation: Situation) -> _Options:
    if tokens := situation.uneven.get(Cause.UNEVEN_TOKENS):
        action = "Restart with sequences packed so that all micro-batches hold the same work"
        yield Option("even_tokens", action, tokens.now - tokens.at_best, restarts=True)
    if not (experts := situation.uneven.get(Cause.UNEVEN_EXPERTS)):
        return
    action = "Place the experts with paddle-qb place and renumber, and restart"
    saves, placed = experts.now - experts.at_best, experts.predicted
    if isinstance(placed, str):
        action += f". This is the saving if all ranks came out even: {placed}"
        yield Option("place", action, saves, restarts=True)
    elif placed.worthwhile:
        peaks = {"rank_peak": placed.overall_now, "placed_rank_peak": placed.overall_placed}
        settings = {"ranks": placed.ranks} | {name: round(peak, 3) for name, peak in peaks.items()}
        yield Option("place", f"{action}. {placed.summary()}", saves, settings, restarts=True)
    else:
        yield RuledOut("place", placed.summary().removesuffix("."))


def _evicting(situation: Situation) -> _Options:
    job, corrupt = situation.job, situation.with_cause(Cause.CORRUPTION)
    blamed = [finding for finding in corrupt + situation.bad_nics if finding.bad_worker]
    faulty = {rank for finding in blamed for rank in finding.ranks}
    candidates = [sorted(faulty | slow) for slow in _slowest_first(job) if faulty | slow]
    options = [option for bad in candidates if (option := _without(situation, bad))]
    # On a tie, evict the fewest ranks.
    best = max(options, key=lambda option: option.saves, default=None)
    if corrupt:
        chosen = best if best and faulty else _awaiting_repair(situation, sorted(faulty))
        why = ", from a checkpoint older than the corruption, whatever it costs"
        yield replace(chosen, action=chosen.action + why, required=True)
    elif best:
        yield best
    elif candidates:
        yield RuledOut("evict", "no whole replica would be left, and there are too few --spares")
    else:
        yield RuledOut("evict", "no machine is at fault")


def _slowest_first(job: Job) -> Iterator[set[int]]:
    """Growing sets of the slowest ranks, from none on.

    A slightly slow rank may be worth keeping.
    """
    yield set()
    if job.slowness:
        levels = list(job.slowness.values())
        cuts = np.quantile(levels, np.linspace(0, 1, _MOST_CUTS), method="nearest")
        for cut in np.unique(cuts)[::-1]:
            yield {rank for rank, slowness in job.slowness.items() if slowness >= cut}


def _without(situation: Situation, bad: list[int]) -> Option | None:
    """The option of evicting the `bad` ranks. None if no whole replica would be left."""
    job, spares = situation.job, situation.assumed.spares
    hosts = _hosts_to_exclude(job, bad)
    leaving = {*bad, *(rank for rank, host in job.hosts.items() if host in hosts)}
    replicas = job.replicas - math.ceil(_groups_lost(job, leaving, hosts, spares) / job.stages)
    if replicas == 0:
        return None
    shares = even_split(job.micro_batches, replicas)
    still_slow = {rank: its for rank, its in job.slowness.items() if rank not in leaving}
    after = replace(job, slowness=still_slow, micro_batches=max(shares) * job.replicas)
    saves = situation.pass_seconds - current_plan(after).seconds + situation.nic_seconds
    left = "spares" if replicas == job.replicas else f"{replicas} of {job.replicas} replicas"
    settings = {
        "exclude_ranks": bad,
        "exclude_hosts": hosts,
        "replicas": replicas,
        "micro_batches": shares,
    }
    action = f"Evict {name_ranks(bad)} and restart with {left}"
    return Option("evict", action, saves, settings, restarts=True)


def _awaiting_repair(situation: Situation, faulty: list[int]) -> Option:
    """Stop a corrupt job, even if no rank is to blame or it cannot run without the bad ranks."""
    if faulty:
        action = f"Evict {name_ranks(faulty)}, wait for spares and restart"
    else:
        action = "Test the machines, as the evidence singles out none, and restart"
    hosts = _hosts_to_exclude(situation.job, faulty)
    settings = {"exclude_ranks": faulty, "exclude_hosts": hosts}
    return Option("evict", action, 0.0, settings, restarts=True)


def _hosts_to_exclude(job: Job, bad: list[int]) -> list[str]:
    """The hosts of the `bad` ranks. If the job has only one host, it is never excluded."""
    if len(set(job.hosts.values())) == 1:
        return []
    return sorted({host for rank in bad if (host := job.hosts.get(rank)) is not None})


def _groups_lost(job: Job, leaving: set[int], hosts: list[str], spares: int) -> int:
    """Count the TP groups that no spare replaces.

    A spare is a host, or a group if no host is known.
    """
    lost: Counter[str | int] = Counter()
    for group in job.ranks.reshape(-1, job.ranks.shape[2]).tolist():
        if gone := leaving.intersection(group):
            host = job.hosts.get(min(gone))
            lost[host if host is not None and host in hosts else group[0]] += 1
    return sum(groups for _, groups in lost.most_common()[spares:])
