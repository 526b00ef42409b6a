"""The pipeline model, and the planners against brute force."""

from dataclasses import replace
from graphlib import CycleError

import numpy as np
import pytest

from paddle_qb.stragglers.pipeline import Kind, Operation, step_graph
from paddle_qb.stragglers.plan.job import Job, Memory
from paddle_qb.stragglers.plan.replan import (
    current_plan,
    one_f_one_b_seconds,
    pipeline_seconds,
    rearrange,
    reassign,
)
from paddle_qb.stragglers.plan.reshape import ScheduleSearch, plan_schedule
from paddle_qb.stragglers.plan.schedule import (
    StageTimes,
    alternating,
    graph_of,
    one_f_one_b,
    predict,
)
from tests.single_card.stragglers import brute_force


def even(stages, delay=0.0):
    return StageTimes([1] * stages, [2] * stages, [delay] * (stages - 1))


def job_of(shape, slowness, *, host_size=8, **changes):
    replicas, stages, _ = shape
    ranks = np.arange(np.prod(shape))
    job = Job(
        ranks=ranks.reshape(shape),
        slowness=slowness,
        hosts={rank: str(rank // host_size) for rank in ranks.tolist()},
        stage_seconds=np.ones(stages),
        layers=[6] * stages,
        micro_batches=16 * replicas,
    )
    return replace(job, **changes)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(("stages", "count"), [(1, 3), (4, 2), (4, 9)])
def test_1f1b_has_its_textbook_bubble(stages, count, overlap):
    schedule = predict(one_f_one_b(stages, count), even(stages), overlap=overlap)
    assert schedule.seconds == 3 * (count + stages - 1)
    assert schedule.in_flight == [min(count, stages - stage) for stage in range(stages)]


def test_blocking_transfers_cost_every_micro_batch_and_overlapped_ones_need_not():
    times = even(2, delay=1.5)
    assert predict(one_f_one_b(2, 8), times, overlap=False).seconds == 27 + 16 * 1.5
    assert predict(alternating([2, 0], 8), times, overlap=True).seconds == 27 + 2 * 1.5
    with pytest.raises(CycleError):
        predict(alternating([2, 0], 8), times, overlap=False)


def test_many_scenarios_at_once_equal_each_alone():
    _, graph = graph_of(one_f_one_b(3, 5), overlap=True)
    durations = np.random.default_rng(0).random((graph.size, 4))
    assert graph.step_times(durations).tolist() == [max(graph.ends(one)) for one in durations.T]


def test_an_interleaved_micro_batch_visits_each_stage_twice():
    operations = []
    for way, parts in (("FORWARD", range(4)), ("BACKWARD", range(3, -1, -1))):
        for part in parts:
            names = [f"{way}_RECV"] * (part != parts[0]) + [way]
            names += [f"{way}_SEND"] * (part != parts[-1])
            operations += [Operation(Kind[name], part % 2, chunk=part // 2) for name in names]
    assert max(step_graph(operations).ends([1] * len(operations))) == 8 + 6


def test_interpolated_counts_stay_close_to_the_model():
    stage_seconds = np.random.default_rng(0).uniform(1, 2, (50, 8))
    table = pipeline_seconds(stage_seconds, 40, 1 / 3)
    for count in (5, 10, 14, 25, 40):
        np.testing.assert_allclose(
            table[:, count - 1], one_f_one_b_seconds(stage_seconds, count, 1 / 3), rtol=0.02
        )


def assert_is_a_plan_for(job, plan):
    assert sorted(plan.ranks.ravel()) == sorted(job.ranks.ravel())
    groups = plan.ranks.reshape(-1, plan.ranks.shape[2]).tolist()
    assert all(len({job.hosts[rank] for rank in group}) == 1 for group in groups)
    assert (sum(plan.layers), sum(plan.micro_batches)) == (sum(job.layers), job.micro_batches)
    assert min(plan.layers + plan.micro_batches) >= 1
    assert job.memory is None or (plan.layers <= job.memory.max_layers(job.stages)).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(42))
def test_replan_is_within_2_percent_of_brute_force(seed):
    job = brute_force.small_job(seed)
    plan = rearrange(job)
    assert_is_a_plan_for(job, plan)
    rows = job.group_slowness(plan.ranks) * job.seconds_with(np.array(plan.layers))
    pairs = zip(rows, plan.micro_batches, strict=True)
    seconds = max(
        one_f_one_b_seconds(row[None], count, job.forward_share)[0] for row, count in pairs
    )
    assert 1 - 1e-9 < seconds / brute_force.best_plan_seconds(job) < 1.02
    assert plan.seconds == pytest.approx(seconds, rel=0.01)


@pytest.mark.slow
def test_a_plan_for_1024_ranks():
    job = job_of((16, 8, 8), {rank: 1.5 + rank % 3 for rank in range(5, 1024, 97)})
    plan = rearrange(job)
    assert_is_a_plan_for(job, plan)
    assert plan.seconds < reassign(job).seconds < current_plan(job).seconds


def test_slow_ranks_of_a_host_are_grouped_together():
    plan = rearrange(job_of((4, 1, 2), {0: 2.0, 2: 2.0}, host_size=4))
    assert sorted(plan.ranks[:, 0].tolist()) == [[0, 2], [1, 3], [4, 5], [6, 7]]


def test_a_healthy_job_is_left_alone():
    job = job_of((2, 2, 2), {})
    plan = rearrange(job)
    assert (plan.layers, plan.micro_batches) == ([6, 6], [16, 16])
    assert (plan.ranks == job.ranks).all()


def test_memory_limits_the_split():
    job = job_of((1, 2, 1), {}, stage_seconds=np.array([1.0, 2.0]))
    assert rearrange(job).layers == [9, 3]
    plan = rearrange(replace(job, memory=Memory(limit=14, layer=1, activations=0.5)))
    assert (plan.layers, plan.seg_method(leading=1)) == ([7, 5], [0, 8])
    with pytest.raises(ValueError, match=r"12 layers do not fit .* room for \[4, 6\]"):
        rearrange(replace(job, memory=Memory(limit=9, layer=1, activations=0.5)))


def test_a_very_slow_replica_keeps_one_micro_batch():
    assert reassign(job_of((3, 1, 1), {1: 1000.0})).micro_batches == [24, 1, 23]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_schedule_is_within_2_percent_of_brute_force(seed, overlap):
    times, count, limit = brute_force.small_pipeline(seed)
    schedule = plan_schedule(times, count, max_in_flight=limit, overlap=overlap)
    assert max(schedule.in_flight) <= limit
    best = brute_force.best_schedule_seconds(times, count, limit, overlap)
    assert 1 - 1e-9 < schedule.seconds / best < 1.02


@pytest.mark.parametrize(("stages", "count"), [(2, 3), (3, 2)])
def test_pruning_loses_no_blocking_schedule(stages, count):
    rng = np.random.default_rng(0)
    times = StageTimes(*(rng.uniform(0.1, 3, size) for size in (stages, stages, stages - 1)))
    schedule = plan_schedule(times, count, max_in_flight=count, overlap=False)
    best = brute_force.best_blocking(times, count, count, prune=False)
    assert schedule.seconds == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_schedule_keeps_its_limits_and_is_never_slower_than_1f1b(seed, overlap, short_search):
    rng = np.random.default_rng(seed)
    stages, count = int(rng.integers(1, 6)), int(rng.integers(1, 10))
    times = StageTimes(*(rng.uniform(0.1, 3, size) for size in (stages, stages, stages - 1)))
    limits = [stages - stage + int(rng.integers(3)) for stage in range(stages)]
    schedule = plan_schedule(times, count, max_in_flight=limits, overlap=overlap)
    assert (np.array(schedule.in_flight) <= limits).all()
    assert schedule.seconds == predict(schedule.orders, times, overlap=overlap).seconds
    usual = predict(one_f_one_b(stages, count), times, overlap=overlap)
    assert times.lower_bound(count) - 1e-9 <= schedule.seconds <= usual.seconds


@pytest.mark.parametrize("overlap", [True, False])
def test_the_search_times_a_schedule_as_the_pipeline_model_does(overlap):
    rng = np.random.default_rng(0)
    for stages in (1, 2, 3, 5):
        times = StageTimes(*(rng.uniform(0.1, 1, n).tolist() for n in (stages, stages, stages - 1)))
        search = ScheduleSearch(times, 6, [4] * stages, overlap)
        ops = search._feasible(rng.permutation([*range(len(search.ops))] * 6).tolist())
        found = search._predict(ops)
        assert found.seconds == pytest.approx(predict(found.orders, times, overlap=overlap).seconds)


@pytest.mark.parametrize("overlap", [True, False])
def test_a_long_schedule_is_planned_with_few_replays(monkeypatch, short_search, overlap):
    graphs = []
    monkeypatch.setattr(
        "paddle_qb.stragglers.plan.schedule.step_graph",
        lambda *given, **named: graphs.append(1) or step_graph(*given, **named),
    )
    times = StageTimes([1] * 4, [2] * 4, [9, 0, 0])
    plan_schedule(times, 200, max_in_flight=1000, overlap=overlap)
    assert 0 < len(graphs) <= 3
