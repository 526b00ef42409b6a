"""One EP group of four ranks, in which pairs of ranks share their samples by TP."""

import numpy as np
import pytest

from paddle_qb.balance.ep_loads import rank_peak
from tests.support import placed_jobs
from tests.support.families import in_sub_batches
from tests.support.real_ep import MICRO_BATCHES, padded_data
from tests.support.real_ep_checks import (
    assert_counts_what_the_experts_computed,
    assert_every_rank_has_one_bias,
    assert_observes_and_balances,
)
from tests.support.real_ep_replay import assert_the_experts_compute_the_replayed_routes


@pytest.mark.parametrize("variant", ["deepseek-deepep", "glm-unified-deepep", "qwen3-alltoall"])
def test_sequence_parallel_ranks_each_count_their_slice(train, variant):
    assert_observes_and_balances(train, variant)


def test_ranks_that_route_the_same_tokens_count_them_once(train):
    run = train("glm-deepep", {"log_every": 1}, sequence_parallel=False)
    assert_counts_what_the_experts_computed(run, passes=2)
    assert_every_rank_has_one_bias(run)


def test_padding_is_left_out_of_each_ranks_slice(train):
    """The real tokens end within a slice, and what fills the rest must not matter."""
    options = {"max_steps": 1, "per_device_train_batch_size": 3}
    one, other = (
        train("deepseek-deepep", {}, data=padded_data(40, filler), **options) for filler in (0, 7)
    )
    assert (one.rows != other.rows).any()
    np.testing.assert_array_equal(one.stats[0].load, other.stats[0].load)
    assert one.stats[0].tokens.tolist() == [2 * MICRO_BATCHES * 3 * 40] * 2


def test_the_experts_compute_the_replayed_routes_of_each_ranks_slice(train):
    assert_the_experts_compute_the_replayed_routes(train, "glm-deepep")


def test_padding_is_left_out_of_each_ranks_sub_batches(train):
    options = {"max_steps": 1, "per_device_train_batch_size": 3, "data": padded_data(40)}
    whole = train("deepseek-deepep", {}, **options)
    cut = train("deepseek-deepep", {}, before=lambda job: in_sub_batches(job.model), **options)
    assert cut.rows.shape[4] > whole.rows.shape[4]
    np.testing.assert_array_equal(cut.stats[0].load, whole.stats[0].load)


@pytest.mark.parametrize(
    "build",
    [placed_jobs.formers_model("glm-unified-deepep"), placed_jobs.ernie_model],
    ids=["four EP ranks", "ERNIE, whose EP group is the TP group"],
)
def test_moving_experts_changes_nothing_but_time(trainer_arguments, shared_folder, build):
    placed_jobs.assert_trains_as_the_stock_job(trainer_arguments, shared_folder, build)


def test_copies_change_nothing_but_time(trainer_arguments, shared_folder):
    build = placed_jobs.formers_model("glm-deepep")
    placed_jobs.assert_trains_as_the_stock_job(trainer_arguments, shared_folder, build, spare=1)


@pytest.mark.parametrize("variant", ["deepseek-deepep", "glm-unified-alltoall"])
def test_with_copies_rank_peak_is_that_of_the_rows_that_were_computed(train, variant):
    with placed_jobs.shuffling():
        run = train(variant, placed_jobs.PLACED | {"spare": 2, "log_every": 1}, max_steps=4)
    np.testing.assert_allclose([stats.rank_peak for stats in run.stats], run.rank_peak)
    last = run.stats[-1]
    without = [
        rank_peak(x, 4, slots) for x, slots in zip(last.micro_batches, last.slots, strict=True)
    ]
    assert last.rank_peak.sum() < sum(without)
