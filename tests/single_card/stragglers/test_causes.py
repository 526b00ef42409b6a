"""What the detectors make of all that the callback records."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_qb.stragglers import Cause
from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.communication import wait_roots
from paddle_qb.stragglers.detect.corruption import SdcCheck, find_corruption
from paddle_qb.stragglers.detect.monitor import FIRST_STEPS, RECENT_STEPS, Monitor
from paddle_qb.stragglers.detect.timings import own_work_and_waits
from tests.support.simulated_jobs import noisy, table

pytestmark = pytest.mark.filterwarnings("error")
STEPS, RANKS = 120, 16
RANK = np.arange(RANKS)


class Job:
    """Four hosts, each one tensor-parallel group of four. Change its arrays, then ask."""

    def __init__(self):
        self.compute = noisy(STEPS, RANKS, sigma=0.005)
        self.data, self.gc, self.unseen = np.zeros((3, STEPS, RANKS))
        self.clock, self.throttle = np.full((STEPS, RANKS), 1980.0), np.full((STEPS, RANKS), 4.0)
        self.groups = {"mp": RANK // 4, "dp": RANK % 4}
        self.link = {axis: 0.05 * noisy(STEPS, RANKS, seed=1) for axis in self.groups}
        self.hosts = [f"node{rank // 4}" for rank in RANK]

    def timings(self):
        seconds = self.compute + self.data + self.gc
        now, waits = seconds + self.unseen, {}
        for axis, labels in self.groups.items():
            together = labels[:, None] == labels
            latest, slowest = ((each[:, None] * together).max(2) for each in (now, self.link[axis]))
            waits[axis], now = latest + slowest - now, latest + slowest
        signals = {"data": self.data, "gc": self.gc, "waits": waits}
        gpu = {"gpu_clock": self.clock, "throttle": self.throttle}
        return table(seconds, hosts=self.hosts, groups=self.groups, **signals, **gpu)

    def only_finding(self):
        (finding,) = analyse(self.timings()).findings
        return finding


@pytest.fixture
def job():
    return Job()


def test_a_healthy_job_at_its_power_cap(job):
    assert analyse(job.timings()).findings == ()


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("data", Cause.DATA_LOADING),
        ("gc", Cause.GARBAGE_COLLECTION),
        ("compute", Cause.SLOW_COMPUTE),
    ],
)
@pytest.mark.parametrize("period", [1, 4])
def test_the_slow_part_gives_the_cause_and_those_who_wait_are_not_named(job, part, cause, period):
    getattr(job, part)[40::period, 6] += 0.5
    finding = job.only_finding()
    assert (finding.ranks, finding.cause, finding.first_step) == ((6,), cause, 40)
    assert "holds up ranks 0-5, 7-15" in finding.evidence


def test_throttling(job):
    job.compute[40:, 6] *= 1.3
    job.clock[40:, 6], job.throttle[40:, 6] = 1400, 0x44
    finding = job.only_finding()
    assert finding.cause is Cause.THROTTLING
    assert "1400 MHz against 1980 (power cap, hardware thermal slowdown)" in finding.evidence


def test_a_mix_of_causes_is_admitted(job):
    for part in (job.data, job.gc, job.compute):
        part[40:, 6] += 0.2
    assert job.only_finding().cause is Cause.UNKNOWN


def test_slow_storage_for_all(job):
    job.data[60:] += 0.4
    finding = job.only_finding()
    assert (finding.cause, finding.bad_worker) == (Cause.DATA_LOADING, False)


def test_rare_collector_pauses_on_one_rank(job):
    job.gc[10::25, 0] = 2
    finding = job.only_finding()
    assert (finding.cause, finding.ranks) == (Cause.GARBAGE_COLLECTION, (0,))
    assert finding.bad_worker


def test_collector_pauses_scattered_over_all_ranks_blame_none(job):
    for rank in RANK:
        job.gc[2 * rank :: 40, rank] = 0.5
    finding = job.only_finding()
    assert (finding.cause, finding.bad_worker) == (Cause.GARBAGE_COLLECTION, False)


def test_collecting_on_all_ranks_at_once_is_no_finding(job):
    job.gc[::20] = 0.5
    assert analyse(job.timings()).findings == ()


def test_a_rank_that_arrives_late_for_no_measured_reason(job):
    job.unseen[40:, 9] = 0.4
    finding = job.only_finding()
    assert (finding.ranks, finding.cause, finding.bad_worker) == ((9,), Cause.UNKNOWN, True)


def test_the_walk_follows_pipeline_links_to_the_root():
    """Two pipelines of four stages; rank 7, the second one's last stage, is slow."""
    stage = np.array([0, 1, 2, 3] * 2)
    bubble = 0.1 * (3 - stage)
    waits = {"pp": bubble + np.array([0, 0, 0, 0, 0.5, 0.5, 0.5, 0]), "dp": [0.5] * 4 + [0] * 4}
    waits = {axis: np.tile(row, (10, 1)) for axis, row in waits.items()}
    groups = {"pp": [0] * 4 + [1] * 4, "dp": stage}
    timings = table(np.ones((10, 8)), stage=stage, groups=groups, waits=waits)
    assert wait_roots(timings, np.arange(10)).tolist() == [7] * 8


def test_one_slow_group_cannot_be_pinned_on_a_rank(job):
    job.link["dp"][50:, 5] += 0.3
    finding = job.only_finding()
    assert (finding.cause, finding.ranks) == (Cause.SLOW_LINK, (1, 5, 9, 13))
    assert (finding.bad_worker, finding.first_step) == (False, 50)
    assert "cannot tell" in finding.evidence


def test_a_slow_nic_lies_where_the_slow_groups_cross(job):
    for link in job.link.values():
        link[50:, 5] += 0.3
    finding = job.only_finding()
    assert (finding.cause, finding.ranks, finding.bad_worker) == (Cause.SLOW_LINK, (5,), True)


def test_a_network_that_slows_for_all(job):
    job.link["dp"][50:] += 0.4
    finding = job.only_finding()
    assert (finding.cause, len(finding.ranks), finding.bad_worker) == (Cause.SLOW_LINK, 16, False)


@pytest.mark.parametrize("share", [0.3, 1])
def test_link_jitter(job, share):
    rng = np.random.default_rng(0)
    job.link["dp"][:, 5] += (rng.random(STEPS) < share) * rng.exponential(0.5, STEPS)
    assert job.only_finding().cause is Cause.LINK_JITTER


def test_a_group_that_spans_more_hosts_than_its_siblings(job):
    job.hosts[15] = "node4"
    job.link["mp"][:, 15] += 0.3
    finding = job.only_finding()
    assert (finding.cause, finding.ranks) == (Cause.ASYMMETRIC_TOPOLOGY, (12, 13, 14, 15))


def test_waiting_that_no_probe_saw_is_taken_out_but_slow_compute_is_not():
    layout = table(np.ones((2, 4)), groups={"dp": [0] * 4}).layout
    phases = dict.fromkeys(["gc", "update", "dp"], np.zeros((2, 4))) | {
        "data": np.array([[3.0, 0, 0, 0], [3, 0, 0, 0]]),
        "forward": np.ones((2, 4)),
        "backward": np.array([[1.0, 4, 4, 4], [1, 1, 4, 1]]),
    }
    own, waits = own_work_and_waits(phases, layout)
    assert own.tolist() == [[5, 2, 2, 2], [5, 2, 5, 2]]
    assert waits["dp"].tolist() == [[0, 3, 3, 3], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("checksums", "ranks", "blamed"),
    [([7, 7, 8, 7], (2,), True), ([7, 8], (0, 1), True), ([7, 8, 9], (0, 1, 2), False)],
)
def test_the_odd_replica_out(checksums, ranks, blamed):
    checks = {rank: SdcCheck({"stage 0": one}, True, True) for rank, one in enumerate(checksums)}
    checks[9] = SdcCheck({"stage 1": 1}, True, True)
    (finding,) = find_corruption(50, checks)
    assert (finding.ranks, finding.bad_worker, finding.first_step) == (ranks, blamed, 50)


@pytest.mark.parametrize(("wrong", "blamed"), [((1,), True), ((0, 1, 2), False)])
def test_a_wrong_all_reduce(wrong, blamed):
    checks = {rank: SdcCheck({}, True, rank not in wrong) for rank in range(3)}
    (finding,) = find_corruption(50, checks)
    assert (finding.ranks, finding.bad_worker) == (wrong, blamed)


def test_online_findings_keep_their_onset_and_end_on_recovery():
    seconds = noisy(700, 4)
    seconds[200:500, 1] *= 1.5
    seconds[600:604, 2] *= 3
    timings, monitor, seen = table(seconds), Monitor(), {}
    for stop in range(10, 701, 10):
        seen[stop] = monitor.update(timings.rows(slice(stop - 10, stop)))
    assert [stop for stop in seen if seen[stop].findings] == list(range(210, 501, 10))
    assert seen[500].findings[0].first_step == 200
    assert seen[500].speed[1] == pytest.approx(1 / 1.5, rel=0.02)
    assert (seen[10].speed[1], seen[700].speed[1]) == (None, 1)
    assert len(monitor._window.steps) == FIRST_STEPS + RECENT_STEPS


def test_online_a_relapse_begins_at_its_own_step():
    seconds = noisy(120, 4)
    seconds[30:60, 1] *= 1.5
    seconds[90:, 1] *= 1.5
    (finding,) = Monitor().update(table(seconds)).findings
    assert finding.episodes == ((90, None),)


def test_online_a_signal_may_come_late():
    timings, monitor = table(noisy(40, 4)), Monitor()
    monitor.update(timings.rows(slice(20)))
    with_tokens = replace(timings, tokens=np.full((40, 4), 8.0))
    assert monitor.update(with_tokens.rows(slice(20, 40))).slowdown == 1
