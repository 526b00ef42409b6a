"""Faults injected into data-parallel training on four real ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.stragglers import Cause, diagnose
from paddle_qb.stragglers.probes import sdc, stopwatch
from tests.support.controlled_clock import controlled_clock
from tests.support.ranks import from_every_rank
from tests.support.sleeping_model import (
    WORK,
    SleepingModel,
    collect_for,
    flip_a_bit,
    no_chance_collections,
    train,
)

STEPS, ONSET, DELAY = 24, 12, 3 * WORK


@pytest.fixture
def clock():
    with controlled_clock() as clock:
        yield clock


def run(clock, fault, *, rank, model=None, buckets="one", **options):
    """`fault(model)` runs on `rank` before each step from the onset on."""
    model = model or SleepingModel(sleep=clock.sleep)
    megabytes = 25 if buckets == "one" else 1e-5
    replica = paddle.DataParallel(
        model, comm_buffer_size=megabytes, last_comm_buffer_size=megabytes
    )
    clock.wait_in_buckets([model.first.weight] if buckets == "one" else model.parameters())

    def before_step(step):
        if step >= ONSET and dist.get_rank() == rank:
            fault(model)

    return train(replica, qb.StragglerCallback(every=8, **options), STEPS, before_step)


def assert_blames(diagnosis, rank, cause):
    assert from_every_rank(diagnosis) == [diagnosis] * 4
    blamed = [finding for finding in diagnosis.findings if finding.bad_worker]
    assert [(finding.ranks, finding.cause) for finding in blamed] == [((rank,), cause)], blamed
    assert abs(blamed[0].first_step - ONSET) <= 2
    assert diagnosis.speed[rank] < 0.75
    assert [speed for other, speed in diagnosis.speed.items() if other != rank] == [1, 1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_a_clean_run_has_no_finding(seed):
    with controlled_clock(seed) as clock:
        diagnosis = run(clock, lambda model: None, rank=0, check_every=8)
    assert diagnosis.findings == ()
    assert diagnosis.speed == {0: 1, 1: 1, 2: 1, 3: 1}


@pytest.mark.parametrize("buckets", ["one", "many"])
def test_a_slow_loader_is_named_and_not_the_peers_that_wait(clock, buckets, shared_folder):
    options = {"rank": 2, "buckets": buckets, "log_dir": shared_folder}
    diagnosis = run(clock, lambda model: clock.sleep(DELAY), **options)
    assert_blames(diagnosis, 2, Cause.DATA_LOADING)
    assert "holds up ranks 0-1, 3" in diagnosis.findings[0].evidence
    assert diagnose(shared_folder).slow_ranks == [2]


@pytest.mark.parametrize("part", ["forward_seconds", "backward_seconds"])
def test_slow_compute(clock, part):
    diagnosis = run(clock, lambda model: setattr(model, part, WORK + DELAY), rank=1)
    assert_blames(diagnosis, 1, Cause.SLOW_COMPUTE)


def test_slow_compute_shows_through_a_collective_in_the_forward_pass(clock):
    model = SleepingModel(sleep=clock.sleep)
    model.in_forward = lambda hidden: dist.all_reduce(hidden.clone())
    diagnosis = run(
        clock, lambda model: setattr(model, "forward_seconds", WORK + DELAY), rank=0, model=model
    )
    assert_blames(diagnosis, 0, Cause.SLOW_COMPUTE)


def test_collector_pauses(clock):
    diagnosis = run(clock, lambda model: collect_for(DELAY, clock.sleep), rank=3)
    assert_blames(diagnosis, 3, Cause.GARBAGE_COLLECTION)


def test_in_real_time_the_wait_in_dataparallel_is_not_taken_for_work(shared_folder):
    """One rank's backward takes 300 ms where the others' takes 20. The machine may add 100."""
    model = SleepingModel()
    model.backward_seconds = 0.3 if dist.get_rank() == 2 else WORK
    callback = qb.StragglerCallback(log_dir=shared_folder)
    with no_chance_collections():
        diagnosis = train(paddle.DataParallel(model), callback, 17)
    assert min(diagnosis.speed, key=diagnosis.speed.get) == 2
    timings = diagnose(shared_folder).timings
    assert (np.median(timings.seconds, axis=0) > 0.17).tolist() == [False, False, True, False]
    assert (np.median(timings.waits["dp"], axis=0)[[0, 1, 3]] > 0.15).all()


def test_a_rank_whose_probes_all_fail_still_joins_every_gather(monkeypatch, shared_folder):
    if dist.get_rank() == 1:
        monkeypatch.setattr(stopwatch.CpuClock, "now", lambda _: 1 / 0)
        for name in ("checksum", "computes_right"):
            monkeypatch.setattr(sdc, name, lambda *_: 1 / 0)
    callback = qb.StragglerCallback(check_every=2, log_dir=shared_folder)
    assert train(paddle.DataParallel(SleepingModel(work=0)), callback, 6).findings == ()
    unknown = np.isnan(diagnose(shared_folder).timings.seconds)
    assert unknown.tolist() == [[False, True, False, False]] * 5


def test_a_flipped_bit_is_found_at_the_next_check(shared_folder):
    model = SleepingModel(work=0)

    def before_step(step):
        if step == 5 and dist.get_rank() == 1:
            flip_a_bit(model.last.weight)

    callback = qb.StragglerCallback(check_every=4, log_dir=shared_folder)
    (finding,) = train(paddle.DataParallel(model), callback, 12, before_step).findings
    assert (finding.cause, finding.ranks, finding.first_step) == (Cause.CORRUPTION, (1,), 8)
    assert diagnose(shared_folder).findings[0] == finding


def test_a_wrong_product_names_its_rank(monkeypatch):
    if dist.get_rank() == 2:
        right = paddle.matmul
        monkeypatch.setattr(paddle, "matmul", lambda *factors: right(*factors) + 1)
    model = paddle.DataParallel(SleepingModel(work=0))
    (finding,) = train(model, qb.StragglerCallback(check_every=2), 4).findings
    assert (finding.cause, finding.ranks) == (Cause.CORRUPTION, (2,))


def test_a_rank_with_busier_experts_is_not_blamed(clock):
    """Rank r holds expert r, and its time grows with that expert's load."""
    model, balancing = SleepingModel(sleep=clock.sleep), qb.QuantileBalancingCallback()
    model.balancer = qb.Balancer(4, 1)
    model.balancer.frozen = True
    replica = paddle.DataParallel(model)
    clock.wait_in_buckets([model.first.weight])

    def route_and_work(hidden):
        choices = [0, 1, 2, 3] + [3] * 3
        model.balancer(paddle.nn.functional.one_hot(paddle.to_tensor(choices), 4))
        clock.sleep(WORK * choices.count(dist.get_rank()))
        balancing.step(model)

    model.in_forward = route_and_work
    callback = qb.StragglerCallback(balancing=balancing, local_experts=[dist.get_rank()])
    diagnosis = train(replica, callback, 18)
    assert diagnosis.slow_ranks == []
    assert (Cause.UNEVEN_EXPERTS, (3,)) in [(one.cause, one.ranks) for one in diagnosis.findings]
