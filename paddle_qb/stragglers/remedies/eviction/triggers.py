"""Decides whether a job must end: for a lasting slowdown, for corruption, or for a hang."""

import faulthandler
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_qb.log import name_ranks, warn_once
from paddle_qb.stragglers.detect.episodes import LONGEST_TRANSIENT
from paddle_qb.stragglers.detect.findings import Cause, Diagnosis
from paddle_qb.stragglers.detect.timings import RankLayout
from paddle_qb.stragglers.probes.layout import LOCKSTEP_AXES, members_on
from paddle_qb.stragglers.probes.stopwatch import Stopwatch
from paddle_qb.stragglers.remedies.eviction.progress import SideWork
from paddle_qb.stragglers.remedies.eviction.rendezvous import FileRendezvous

SLOWDOWN, CORRUPTION, HEARTBEAT = "slowdown", "corruption", "heartbeat"

# The detectors need this many steps to see that a slowdown is over.
_STEPS_TO_CONFIRM = LONGEST_TRANSIENT + 1
_MAY_BE_WAITING = (Cause.SLOW_COMPUTE, Cause.UNKNOWN)
_SMALLEST_UNKNOWN_GROUP = 4

_FEWEST_POLLS = 10
_LONGEST_POLL = 15.0
_TIMEOUTS_UNTIL_FORCED_EXIT = 3
_SECONDS_TO_CONCLUDE = 600.0
_STDERR = 2


class Trigger(NamedTuple):
    reason: str
    evidence: list[str]
    suspects: frozenset[int] = frozenset()


def with_corruption(diagnosis: Diagnosis, slow: Trigger | None) -> Trigger | None:
    """Add any corruption to the trigger. It becomes the reason, but slow ranks stay suspects."""
    findings = [one for one in diagnosis.findings if one.cause is Cause.CORRUPTION]
    if not findings:
        return slow
    _, evidence, suspects = slow or Trigger(CORRUPTION, [])
    blamed = (rank for one in findings if one.bad_worker for rank in one.ranks)
    return Trigger(CORRUPTION, [*map(str, findings), *evidence], suspects.union(blamed))


@dataclass
class _Period:
    since: float
    lasted_at_step: int | None = None


class SlowRanks:
    """How long each rank has been at least `slowdown` times slower than it should be."""

    def __init__(self, layout: RankLayout, slowdown: float, lasting: float) -> None:
        self._layout = layout
        self._slowdown = slowdown
        self._lasting = lasting
        self._periods: dict[int, _Period] = {}

    def update(self, step: int, now: float, diagnosis: Diagnosis) -> Trigger | None:
        """Update from one gather. If a rank is not slow in it, its time starts again."""
        # Eviction does not help against garbage collection, which would pause on any other host
        # too.
        findings = [
            one
            for one in diagnosis.findings
            if one.bad_worker and one.cause is not Cause.GARBAGE_COLLECTION
        ]
        named = {rank for one in findings for rank in one.ranks}
        explained = {r for one in findings if one.cause not in _MAY_BE_WAITING for r in one.ranks}
        slow = {rank for rank in named if (diagnosis.speed.get(rank) or 1) * self._slowdown <= 1}
        if slow and (unsure := slow & _slow_together(named, self._layout) - explained):
            warn_once(
                "slow together",
                f"evict spares {name_ranks(unsure)}: they are slow together, on several hosts, "
                "and may only wait for one rank in a collective that cannot be timed.",
            )
            slow -= unsure
        self._periods = {rank: self._periods.get(rank) or _Period(now) for rank in slow}
        confirmed = set()
        for rank, period in self._periods.items():
            if period.lasted_at_step is None:
                period.lasted_at_step = step if now - period.since >= self._lasting else None
            elif step - period.lasted_at_step >= _STEPS_TO_CONFIRM:
                confirmed.add(rank)
        evidence = [str(one) for one in findings if confirmed.intersection(one.ranks)]
        return Trigger(SLOWDOWN, evidence, frozenset(confirmed)) if confirmed else None


def _slow_together(ranks: set[int], layout: RankLayout) -> set[int]:
    """The members of the groups that span hosts and are mostly slow.

    Waiting in a collective that bypasses Python, as DeepEP's do, counts as compute. So one slow
    GPU makes its whole group look slow.
    """
    hosts = np.array(layout.hosts, str)
    is_slow = np.isin(layout.ranks, list(ranks))
    groups = members_on(layout, LOCKSTEP_AXES)
    if "ep" not in layout.groups:  # The model may have made its own EP group of whole hosts.
        whole = [host for host in set(hosts[is_slow]) if is_slow[hosts == host].mean() > 0.5]
        if len(group := np.flatnonzero(np.isin(hosts, whole))) >= _SMALLEST_UNKNOWN_GROUP:
            groups.append(group)
    together = (one for one in groups if is_slow[one].mean() > 0.5 and len(set(hosts[one])) > 1)
    return {rank for group in together for rank in group.tolist()}


class Watchdog(threading.Thread):
    """One on each rank. It calls `on_hang` once no rank has moved for `timeout` seconds."""

    def __init__(
        self,
        stopwatch: Stopwatch,
        rendezvous: FileRendezvous,
        timeout: float,
        on_hang: Callable[[], None],
    ) -> None:
        super().__init__(name="paddle_qb watchdog", daemon=True)
        self.stopping = threading.Event()
        self._stopwatch = stopwatch
        self._side_work = SideWork()  # The training thread makes the watchdog.
        self._rendezvous = rendezvous
        self._timeout = timeout
        self._on_hang = on_hang

    def stop(self) -> None:
        """Wait for the thread. If it is ending a hung job, this never returns."""
        self.stopping.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        try:
            if self._wait_for_hang():
                self._rendezvous.post("alarm", "raised")
                _force_exit_after(_SECONDS_TO_CONCLUDE)
                self._on_hang()
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _wait_for_hang(self) -> bool:
        """False if it was stopped first."""
        poll = min(self._timeout / _FEWEST_POLLS, _LONGEST_POLL)
        ticks, beat = None, ""
        silence = 0.0  # counted in polls, to leave out any time in which the job is suspended
        while True:
            _force_exit_after(_TIMEOUTS_UNTIL_FORCED_EXIT * self._timeout)
            if self.stopping.wait(poll):
                return False
            last_ticks, ticks = ticks, self._stopwatch.ticks
            last_beat, beat = beat, self._rendezvous.read("heartbeat")
            has_moved = ticks != last_ticks or self._side_work.has_moved()
            # Any rank's heartbeat counts, since the others may wait while one evaluates or saves.
            if has_moved and beat == last_beat:
                self._rendezvous.post("heartbeat", beat := uuid.uuid4().hex)
            silence = 0.0 if has_moved or beat != last_beat else silence + poll
            if silence >= self._timeout or self._rendezvous.read("alarm"):
                return True


def _force_exit_after(seconds: float) -> None:
    """Print every stack and exit with code 1 after `seconds`, unless this is called again.

    `Tensor.item` holds the GIL while it waits for a GPU, so a hang can stop the watchdog as well.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
