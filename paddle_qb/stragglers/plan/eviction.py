"""Chooses whom to evict: every unsound rank, and those slow ones whose loss pays."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paddle_qb.stragglers.detect.findings import Cause, name_ranks
from paddle_qb.stragglers.plan.job import Job, even_split
from paddle_qb.stragglers.plan.options import Option, RuledOut, Verdicts
from paddle_qb.stragglers.plan.replan import as_it_is
from paddle_qb.stragglers.plan.situation import Situation

_MOST_CUTS = 8  # each costs a replay of every pipeline


def evicting(situation: Situation) -> Verdicts:
    job, corrupt = situation.job, situation.with_cause(Cause.CORRUPTION)
    blamed = [finding for finding in corrupt + situation.bad_nics if finding.bad_worker]
    unsound = {rank for finding in blamed for rank in finding.ranks}
    candidates = [sorted(unsound | slow) for slow in _slowest_first(job) if unsound | slow]
    options = [option for bad in candidates if (option := _without(situation, bad))]
    best = max(options, key=lambda option: option.saves, default=None)  # the fewest win a tie
    if corrupt:
        chosen = best if best and unsound else _awaiting_repair(situation, sorted(unsound))
        why = ", from a checkpoint older than the corruption, whatever it costs"
        yield replace(chosen, action=chosen.action + why, required=True)
    elif best:
        yield best
    elif candidates:
        yield RuledOut("evict", "no whole replica would be left, and there are too few --spares")
    else:
        yield RuledOut("evict", "no machine is at fault")


def _slowest_first(job: Job) -> Iterator[set[int]]:
    """Nobody, then ever more of the slow ranks: one that is a little slow may be worth keeping."""
    yield set()
    if job.slowness:
        levels = list(job.slowness.values())
        cuts = np.quantile(levels, np.linspace(0, 1, _MOST_CUTS), method="nearest")
        for cut in np.unique(cuts)[::-1]:
            yield {rank for rank, slowness in job.slowness.items() if slowness >= cut}


def _without(situation: Situation, bad: list[int]) -> Option | None:
    """None if no whole replica would be left."""
    job, spares = situation.job, situation.assumed.spares
    hosts = _hosts_to_exclude(job, bad)
    leaving = {*bad, *(rank for rank, host in job.hosts.items() if host in hosts)}
    replicas = job.replicas - math.ceil(_groups_lost(job, leaving, hosts, spares) / job.stages)
    if replicas == 0:
        return None
    shares = even_split(job.micro_batches, replicas)
    still_slow = {rank: its for rank, its in job.slowness.items() if rank not in leaving}
    after = replace(job, slowness=still_slow, micro_batches=max(shares) * job.replicas)
    saves = situation.pass_seconds - as_it_is(after).seconds + situation.nic_seconds
    left = "spares" if replicas == job.replicas else f"{replicas} of {job.replicas} replicas"
    settings = {
        "exclude_ranks": bad,
        "exclude_hosts": hosts,
        "replicas": replicas,
        "micro_batches": shares,
    }
    action = f"Evict {name_ranks(bad)} and restart with {left}"
    return Option("evict", action, saves, settings, restarts=True)


def _awaiting_repair(situation: Situation, unsound: list[int]) -> Option:
    """A corrupt job must stop even if nobody is to blame, or it cannot go on without them."""
    if unsound:
        action = f"Evict {name_ranks(unsound)}, wait for spares and restart"
    else:
        action = "Test the machines, as the evidence singles out none, and restart"
    hosts = _hosts_to_exclude(situation.job, unsound)
    settings = {"exclude_ranks": unsound, "exclude_hosts": hosts}
    return Option("evict", action, 0.0, settings, restarts=True)


def _hosts_to_exclude(job: Job, bad: list[int]) -> list[str]:
    """A job's only host stays."""
    if len(set(job.hosts.values())) == 1:
        return []
    return sorted({host for rank in bad if (host := job.hosts.get(rank)) is not None})


def _groups_lost(job: Job, leaving: set[int], hosts: list[str], spares: int) -> int:
    """Of tensor-parallel groups. A spare replaces a host, or where none is named, a group."""
    lost: Counter[str | int] = Counter()
    for group in job.ranks.reshape(-1, job.ranks.shape[2]).tolist():
        if gone := leaving.intersection(group):
            host = job.hosts.get(min(gone))
            lost[host if host is not None and host in hosts else group[0]] += 1
    return sum(groups for _, groups in lost.most_common()[spares:])
