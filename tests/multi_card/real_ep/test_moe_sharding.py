"""Two EP groups of two ranks each, which hold the same experts and read different samples."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import VOCABULARY
from tests.support.formers import RECOMPUTE
from tests.support.real_ep import (
    EXPERTS,
    SEQUENCE,
    VARIANTS,
    ComputedRows,
    build_model,
    from_this_stage,
    padded_data,
)
from tests.support.real_ep_checks import (
    assert_counts_what_the_experts_computed,
    assert_every_rank_has_one_bias,
    assert_observes_and_balances,
)
from tests.support.real_ep_placement import assert_a_placed_job_goes_on_with_a_lighter_busiest_rank
from tests.support.real_ep_replay import assert_the_experts_compute_the_replayed_routes


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_observes_and_balances(train, variant):
    assert_observes_and_balances(train, variant)


def test_a_recomputed_layer_counts_once(train):
    options = {"config": RECOMPUTE, "per_device_train_batch_size": 2}
    run = train("deepseek-deepep", {"log_every": 1}, **options)
    assert_counts_what_the_experts_computed(run, passes=2)
    assert_every_rank_has_one_bias(run)


@pytest.mark.parametrize("variant", ["deepseek-deepep", "qwen3-alltoall"])
def test_rank_peak_includes_the_padding_that_the_experts_compute(train, variant):
    options = {"log_every": 1, "observe": not VARIANTS[variant].has_bias}
    run = train(variant, options, data=padded_data(24))
    np.testing.assert_allclose([stats.rank_peak for stats in run.stats], run.rank_peak, rtol=1e-12)
    assert run.stats[-1].tokens.tolist() == [4 * 2 * 24] * 2


def test_a_resumed_job_goes_on_bit_for_bit(train, shared_folder):
    from paddleformers.trainer import IntervalStrategy

    saving = {"save_strategy": IntervalStrategy.STEPS, "save_steps": 2}
    whole = train("deepseek-deepep", {}, max_steps=3, **saving)
    checkpoint = str(shared_folder / "checkpoint-2")
    resumed = train("deepseek-deepep", {}, max_steps=3, resume_from_checkpoint=checkpoint)
    assert resumed.losses == whole.losses[2:]
    np.testing.assert_array_equal(resumed.biases, whole.biases)


@pytest.mark.parametrize("variant", ["deepseek-deepep", "qwen3-alltoall"])
def test_the_experts_compute_the_routes_that_an_observed_model_replays(trainer_arguments, variant):
    model = build_model(variant, trainer_arguments)
    qb.attach(model, observe=True)
    rows = ComputedRows(model)
    rows.on_step_begin()
    ids = np.random.default_rng(dist.get_rank()).integers(1, VOCABULARY, (1, SEQUENCE))
    with qb.record_routes(model) as recording:
        model(paddle.to_tensor(ids))
    recorded = recording.routes.numpy()  # [tokens, layers, k]
    others = (recorded + 5) % EXPERTS
    with qb.replay_routes(model, others, allow_unrelated=True):
        model(paddle.to_tensor(ids))

    computed = rows.gather().sum((0, 1, 2))  # [layers, passes, experts]
    for number, routes in enumerate([recorded, others]):
        chosen = np.array(from_this_stage(routes))[..., None] == np.arange(EXPERTS)
        np.testing.assert_array_equal(computed[:, number], chosen.sum((0, 1, 3)))


def test_the_counts_hold_where_the_alltoall_layer_misroutes(train):
    options = {"log_every": 1, "observe": True}
    run = train("qwen3-alltoall", options, per_device_train_batch_size=2)
    assert_counts_what_the_experts_computed(run)


def test_routes_are_refused_where_the_alltoall_layer_would_misroute(train):
    with pytest.raises(ValueError, match="given several sequences"):
        assert_the_experts_compute_the_replayed_routes(
            train, "qwen3-alltoall", per_device_train_batch_size=2
        )


@pytest.mark.parametrize("variant", ["deepseek-deepep", "qwen3-alltoall"])
def test_a_renumbered_checkpoint_resumes(train, shared_folder, variant):
    assert_a_placed_job_goes_on_with_a_lighter_busiest_rank(train, shared_folder, variant)
