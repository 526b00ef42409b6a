"""Faults injected into data-parallel training on four real ranks."""

import time

import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.stragglers import Cause, diagnose
from tests.support.ranks import from_every_rank
from tests.support.sleeping_model import (
    WORK,
    SleepingModel,
    collect_for,
    flip_a_bit,
    in_three_tries,
    no_chance_collections,
    train,
)

STEPS, ONSET, DELAY = 24, 12, 3 * WORK


@pytest.fixture(autouse=True)
def _quiet_collector():
    with no_chance_collections():
        yield


def run(fault, *, rank, model=None, buckets="one", **options):
    """`fault(model)` runs on `rank` before each step from the onset on."""
    model = model or SleepingModel()
    megabytes = 25 if buckets == "one" else 1e-5
    replica = paddle.DataParallel(
        model, comm_buffer_size=megabytes, last_comm_buffer_size=megabytes
    )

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


@in_three_tries
def test_a_clean_run_names_no_rank():
    diagnosis = run(lambda model: None, rank=0, check_every=8)
    # Other programs on the machine may well slow all four down, and that is a true finding.
    assert [one for one in diagnosis.findings if one.size is None or len(one.ranks) < 4] == []
    assert diagnosis.slow_ranks == []
    assert diagnosis.speed == {0: 1, 1: 1, 2: 1, 3: 1}


@pytest.mark.parametrize("buckets", ["one", "many"])
@in_three_tries
def test_s1_a_slow_loader_is_named_and_not_the_peers_that_wait_in_backward(buckets, shared_folder):
    diagnosis = run(lambda model: time.sleep(DELAY), rank=2, buckets=buckets, log_dir=shared_folder)
    assert_blames(diagnosis, 2, Cause.DATA_LOADING)
    assert "holds up ranks 0-1, 3" in diagnosis.findings[0].evidence
    assert diagnose(shared_folder).slow_ranks == [2]


@pytest.mark.parametrize("part", ["forward_seconds", "backward_seconds"])
@in_three_tries
def test_slow_compute(part):
    diagnosis = run(lambda model: setattr(model, part, WORK + DELAY), rank=1)
    assert_blames(diagnosis, 1, Cause.SLOW_COMPUTE)


@in_three_tries
def test_slow_compute_shows_through_a_collective_in_the_forward_pass():
    model = SleepingModel()
    model.in_forward = lambda hidden: dist.all_reduce(hidden.clone())
    diagnosis = run(
        lambda model: setattr(model, "forward_seconds", WORK + DELAY), rank=0, model=model
    )
    assert_blames(diagnosis, 0, Cause.SLOW_COMPUTE)


@in_three_tries
def test_collector_pauses():
    assert_blames(run(lambda model: collect_for(DELAY), rank=3), 3, Cause.GARBAGE_COLLECTION)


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


@in_three_tries
def test_a_rank_with_busier_experts_is_not_blamed():
    """Rank r holds expert r, and its time grows with that expert's load."""
    model, balancing = SleepingModel(), qb.QuantileBalancingCallback()
    model.balancer = qb.Balancer(4, 1)
    model.balancer.frozen = True
    replica = paddle.DataParallel(model)

    def route_and_work(hidden):
        choices = [0, 1, 2, 3] + [3] * 3
        model.balancer(paddle.nn.functional.one_hot(paddle.to_tensor(choices), 4))
        time.sleep(WORK * choices.count(dist.get_rank()))
        balancing.step(model)

    model.in_forward = route_and_work
    callback = qb.StragglerCallback(balancing=balancing, local_experts=[dist.get_rank()])
    diagnosis = train(replica, callback, 18)
    assert diagnosis.slow_ranks == []
    assert (Cause.UNEVEN_EXPERTS, (3,)) in [(one.cause, one.ranks) for one in diagnosis.findings]
