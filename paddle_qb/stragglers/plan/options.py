"""Each remedy's settings for a situation, and the seconds that it would take off a step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.stragglers.detect.findings import Cause, name_ranks
from paddle_qb.stragglers.plan.job import even_split
from paddle_qb.stragglers.plan.replan import Plan, as_it_is, rearrange, redeal
from paddle_qb.stragglers.plan.reshape import plan_schedule
from paddle_qb.stragglers.plan.schedule import StageTimes, one_f_one_b, predict
from paddle_qb.stragglers.plan.situation import LINK_CAUSES, Situation

MODEL_ERROR = 0.01
"""A saving below this share of a step is not one that the model can vouch for."""


@dataclass(frozen=True)
class Option:
    remedy: str
    action: str
    saves: float
    """Seconds a step."""
    settings: dict[str, Any] = field(default_factory=dict)
    restarts: bool = False
    required: bool = False
    """The job is unsound without it, whatever it costs."""


class RuledOut(NamedTuple):
    remedy: str
    reason: str


Verdicts = Iterator[Option | RuledOut]


def replanning(situation: Situation) -> Verdicts:
    job, now = situation.job, situation.pass_seconds
    live, restarted = redeal(job), rearrange(job)
    moves = _moves(situation, restarted)
    if live.seconds < now * (1 - 1e-9):
        action = "Re-deal the micro-batches, live, with remedies.replan"
        yield Option("replan", action, now - live.seconds, {"micro_batches": live.micro_batches})
    elif not moves:
        yield RuledOut("replan", "no deal, split or placement that it may choose is quicker")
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


def reshaping(situation: Situation) -> Verdicts:
    job, assumed = situation.job, situation.assumed
    if job.stages == 1 or situation.interleaved:
        yield RuledOut("reshape", "the job has no pipeline, or an interleaved one")
        return
    pace = job.group_slowness(job.ranks)
    work = max(pace * job.stage_seconds, key=lambda seconds: (seconds.max(), seconds.sum()))
    forward, delays = work * job.forward_share, list(assumed.link_delays or [])
    times = StageTimes(forward.tolist(), (work - forward).tolist(), delays)
    now = predict(one_f_one_b(job.stages, job.even_share), times, overlap=False).seconds
    # No order lets a stage start before the first micro-batch arrives, or skip any of its work.
    bound = max(np.cumsum([0, *(work[:-1] + 2 * np.array(delays))]) + job.even_share * work)
    if now - bound < MODEL_ERROR * now:
        yield RuledOut(
            "reshape", f"1F1B is within {MODEL_ERROR:.0%} of any schedule on these links"
        )
        return
    limit: int | list[int] | None = assumed.max_in_flight
    if limit is None:
        assert job.memory is not None
        limit = [max(1, n) for n in job.memory.max_in_flight(job.layers, job.even_share)]
    for overlap in (True, False):
        schedule = plan_schedule(times, job.even_share, max_in_flight=limit, overlap=overlap)
        settings = {
            "forward": _rounded(times.forward),
            "backward": _rounded(times.backward),
            "link_delays": _rounded(delays),
            "max_in_flight": limit,
            "overlap": overlap,
        }
        where = "off" if overlap else "left on"
        action = (
            f"Warm up with {schedule.warm_ups} passes, transfers {where} the compute stream, "
            "with remedies.reshape_schedule"
        )
        yield Option("reshape", action, now - schedule.seconds, settings)


def _rounded(seconds: Any) -> list[float]:
    return [float(f"{one:.4g}") for one in seconds]


def reducing_around(situation: Situation) -> Verdicts:
    job, ring_seconds = situation.job, situation.assumed.all_reduce_seconds
    n = job.replicas
    pace = job.group_slowness(job.ranks).max(axis=1)
    if pace.max() == 1:
        yield RuledOut("straggler_all_reduce", "no replica arrives late")
    elif n < 4 or situation.assumed.host_trainer:
        yield RuledOut("straggler_all_reduce", "it needs four replicas or more, and your own loop")
    elif not ring_seconds:
        yield RuledOut(
            "straggler_all_reduce", "it needs the all-reduce's time: --all-reduce-seconds"
        )
    else:
        late = int(pace.argmax())
        others = replace(
            job, slowness={r: s for r, s in job.slowness.items() if r not in job.ranks[late]}
        )
        lateness = situation.pass_seconds - as_it_is(others).seconds
        # In units of the time to send the whole tensor once.
        unit = ring_seconds / (2 * (n - 1) / n)
        before, after = (n - 2) / (n - 1), (n - 2 + math.ceil(math.log2(n))) / (n - 1)
        seconds = max(0, before * unit - lateness) + after * unit
        slowest = max(job.ranks[late].ravel().tolist(), key=lambda r: job.slowness.get(r, 1))
        action = f"All-reduce around rank {slowest}, which arrives late"
        settings = {"late_rank": slowest, "late_replica": late}
        yield Option("straggler_all_reduce", action, ring_seconds - seconds, settings)


def evicting(situation: Situation) -> Verdicts:
    job, assumed = situation.job, situation.assumed
    corrupt = situation.with_cause(Cause.CORRUPTION)
    bad_nics = [one for one in situation.with_cause(*LINK_CAUSES) if one.bad_worker]
    bad = sorted({*job.slowness, *(rank for one in corrupt + bad_nics for rank in one.ranks)})
    if not bad:
        yield RuledOut("evict", "no machine is at fault")
        return
    groups = job.ranks.reshape(-1, job.ranks.shape[2]).tolist()
    all_hosts = set(job.hosts.values())
    hosts = sorted({host for rank in bad if (host := job.hosts[rank]) and len(all_hosts) > 1})
    lost = [group for group in groups if any(r in bad or job.hosts[r] in hosts for r in group)]
    replaced = assumed.spares >= (len(hosts) or len(lost))
    replicas = job.replicas if replaced else (len(groups) - len(lost)) // job.stages
    if replicas == 0 and not corrupt:
        yield RuledOut("evict", "no whole replica would be left, and there are too few --spares")
        return
    replicas = replicas or job.replicas
    healthy = replace(job, ranks=job.ranks[:replicas], slowness={})
    link_seconds = situation.step_seconds * (max([1, *(one.size or 1 for one in bad_nics)]) - 1)
    then = "spares" if replicas == job.replicas else f"{replicas} of {job.replicas} replicas"
    yield Option(
        "evict",
        f"Evict {name_ranks(bad)}{', for corruption,' * bool(corrupt)} and restart with {then}",
        situation.pass_seconds - as_it_is(healthy).seconds + link_seconds,
        {
            "exclude_ranks": bad,
            "exclude_hosts": hosts,
            "replicas": replicas,
            "micro_batches": even_split(job.micro_batches, replicas),
        },
        restarts=True,
        required=bool(corrupt),
    )
