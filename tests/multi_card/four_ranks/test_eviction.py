"""Evictions between two steps, on real ranks. They raise SystemExit, so the launch goes on."""

import json
import socket
import time
from contextlib import nullcontext

import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.stragglers.remedies import evict
from tests.support.controlled_clock import controlled_clock
from tests.support.ranks import from_every_rank
from tests.support.sleeping_model import SleepingModel, flip_a_bit, train

WORK, DELAY = 0.01, 0.08


@pytest.fixture
def clock():
    with controlled_clock() as clock:
        yield clock


class Job:
    def __init__(self, clock, folder, *, check_every=500, **options):
        self.folder, self.model = folder, SleepingModel(WORK, clock.sleep)
        clock.wait_in_buckets([self.model.first.weight])
        self.saves, self.hooked, self.named = [], [], set()
        self.stragglers = qb.StragglerCallback(every=2, check_every=check_every)
        self.stragglers.subscribe(lambda _, diagnosis: self.named.update(diagnosis.slow_ranks))
        defaults = {"save": self.save, "hook": self.hook, "slowdown": 2, "lasting": 0}
        evict(self.stragglers, folder, **defaults | options)

    def save(self, step):
        dist.barrier()  # A real one may be a collective.
        self.saves.append(step)
        return self.folder / f"step-{step}"

    def hook(self, verdict):
        self.hooked.append(verdict == self.verdict)

    @property
    def verdict(self):
        return json.loads((self.folder / "verdict.json").read_text())

    def run(self, before_step, *, steps=100, evicts=True):
        with pytest.raises(SystemExit) if evicts else nullcontext() as end:
            train(paddle.DataParallel(self.model), self.stragglers, steps, before_step)
        assert not evicts or end.value.code == 75


def slow(clock, rank, steps=range(1000)):
    return lambda step: clock.sleep(DELAY * (dist.get_rank() == rank and step in steps))


def test_a_lasting_slowdown_saves_tests_writes_calls_and_exits(clock, shared_folder):
    job = Job(clock, shared_folder, lasting=0.3)
    job.run(slow(clock, 0))
    verdict, (step,) = job.verdict, job.saves
    assert (verdict["format"], verdict["reason"], verdict["step"]) == (1, "slowdown", step)
    assert (verdict["exclude_ranks"], verdict["exclude_hosts"]) == ([0], [socket.gethostname()])
    assert verdict["checkpoint"] == {"step": step, "path": str(shared_folder / f"step-{step}")}
    assert [one["answer"]["self_test"]["passed"] for one in verdict["ranks"]] == [True] * 4
    assert from_every_rank(job.hooked) == [[], [True], [], []]  # once, and not on the bad rank


def test_a_hiccup_is_noticed_but_never_evicts(clock, shared_folder):
    job = Job(clock, shared_folder, lasting=20)
    job.run(slow(clock, 2, range(10, 22)), steps=40, evicts=False)
    assert 2 in job.named
    assert job.saves == job.hooked == list(shared_folder.glob("*.json")) == []


def test_ranks_may_wait_longer_than_the_timeout_for_one_that_evaluates(clock, shared_folder):
    job = Job(clock, shared_folder, heartbeat_timeout=2)

    def evaluate(step):
        until = time.monotonic() + 3 * (step == 4 and dist.get_rank() == 0)
        while time.monotonic() < until:
            with paddle.no_grad():
                job.model(paddle.ones([2, 8]))
            time.sleep(0.05)

    job.run(evaluate, steps=5, evicts=False)
    assert list(shared_folder.glob("*.json")) == []


def test_ranks_that_have_saved_wait_for_one_that_is_still_writing(clock, shared_folder):
    def save(step):
        until = time.monotonic() + 8 * (dist.get_rank() == 3)  # The others' patience is 7 s.
        while time.monotonic() < until:
            (shared_folder / "weights").write_bytes(bytes(1 << 18))
            time.sleep(0.02)
        return shared_folder / "weights"

    job = Job(clock, shared_folder, save=save, heartbeat_timeout=2)
    job.run(slow(clock, 1))
    assert (job.verdict["exclude_ranks"], job.verdict["why_no_checkpoint"]) == ([1], None)


def test_corruption_is_never_saved(clock, shared_folder):
    job = Job(clock, shared_folder, check_every=4)
    job.run(lambda step: (step, dist.get_rank()) == (5, 1) and flip_a_bit(job.model.last.weight))
    verdict = job.verdict
    assert (verdict["reason"], verdict["step"], verdict["exclude_ranks"]) == ("corruption", 8, [1])
    assert (verdict["checkpoint"], job.saves) == (None, [])
    assert from_every_rank(job.hooked) == [[True], [], [], []]


def test_a_slow_job_is_checked_for_corruption_before_it_is_saved(clock, shared_folder):
    job = Job(clock, shared_folder)
    if dist.get_rank() == 3:
        job.stragglers.subscribe(lambda step, _: step == 3 and flip_a_bit(job.model.last.bias))
    job.run(slow(clock, 1))
    assert (job.verdict["reason"], job.verdict["exclude_ranks"]) == ("corruption", [1, 3])
    assert job.saves == []


def test_a_failed_save_and_a_failed_hook_still_end_in_a_verdict(clock, shared_folder, caplog):
    def save(step):
        if dist.get_rank() == 3:
            raise OSError("the disk is full")

    job = Job(clock, shared_folder, save=save, hook=lambda verdict: 1 / 0)
    job.run(slow(clock, 2))
    assert (job.verdict["exclude_ranks"], job.verdict["checkpoint"]) == ([2], None)
    assert job.verdict["why_no_checkpoint"] == "Not saved on rank 3: OSError('the disk is full')."
    assert "The hook raised ZeroDivisionError" in caplog.text


def test_a_folder_that_is_not_shared_is_refused_on_every_rank(clock, tmp_path):
    job = Job(clock, tmp_path / str(dist.get_rank()))
    with pytest.raises(ValueError, match="cannot be seen by ranks 1-3"):
        job.run(lambda step: None, evicts=False)
