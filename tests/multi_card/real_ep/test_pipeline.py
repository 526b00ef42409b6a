"""Two pipeline stages, each an EP group of two ranks."""

import paddle
import pytest

from paddle_qb.parallel.groups import stage
from tests.support import placed_jobs
from tests.support.formers import RECOMPUTE
from tests.support.real_ep_checks import assert_observes_and_balances
from tests.support.real_ep_placement import assert_a_placed_job_goes_on_with_a_lighter_busiest_rank
from tests.support.real_ep_replay import assert_the_experts_compute_the_replayed_routes


@pytest.mark.parametrize(
    "variant", ["deepseek-deepep", "glm-unified-alltoall", "qwen3-deepep", "qwen3-next-alltoall"]
)
def test_it_observes_and_balances(train, variant):
    assert_observes_and_balances(train, variant)


def test_the_experts_compute_the_replayed_routes(train):
    assert_the_experts_compute_the_replayed_routes(train, "qwen3-alltoall")


@pytest.mark.parametrize("variant", ["deepseek-deepep", "glm-unified-alltoall"])
def test_all_stages_suit_a_model_that_one_of_them_can_tell_is_trained(train, variant):
    def load_trained_norms(trainer):  # after `install`, as a Trainer loads a checkpoint
        for name, weight in trainer.model.named_parameters():
            if "layernorm" in name and stage() == 1:
                weight.set_value(paddle.linspace(0.9, 1.1, weight.shape[0]))

    stock, ours = (train(variant, each, before=load_trained_norms) for each in (None, {}))
    if variant == "deepseek-deepep":
        assert stock.biases.any() and all(each.updated.all() for each in ours.stats)
        assert max(each.bias_change.max() for each in ours.stats) < 0.002
    else:  # The framework's rule passes over this layer's gate.
        assert not stock.biases.any() and not ours.biases.any()
        assert ours.losses == stock.losses and ours.stats[-1].observed.all()


def test_a_renumbered_checkpoint_resumes(train, shared_folder):
    assert_a_placed_job_goes_on_with_a_lighter_busiest_rank(train, shared_folder, "glm-deepep")


@pytest.mark.parametrize(
    ("variant", "balances"), [("deepseek-deepep", True), ("qwen3-alltoall", False)]
)
def test_moving_experts_changes_nothing_but_time(
    trainer_arguments, shared_folder, variant, balances
):
    build = placed_jobs.formers_model(variant)
    placed_jobs.assert_trains_as_the_stock_job(
        trainer_arguments, shared_folder, build, balances=balances
    )


def test_a_stage_names_its_moved_experts_as_the_stock_job_does(trainer_arguments, shared_folder):
    build = placed_jobs.formers_model("glm-deepep")
    placed_jobs.assert_reads_as_the_stock_job(trainer_arguments, shared_folder, build)


@pytest.mark.parametrize("form", ["flex_checkpoint", "unified_checkpoint"])
def test_a_stock_job_resumes_a_placed_one(trainer_arguments, shared_folder, form):
    build = placed_jobs.formers_model("qwen3-deepep")
    placed_jobs.assert_a_stock_job_resumes(trainer_arguments, shared_folder, build, form)


def test_copies_change_nothing_but_time(trainer_arguments, shared_folder):
    build = placed_jobs.formers_model("deepseek-deepep", **RECOMPUTE)
    placed_jobs.assert_trains_as_the_stock_job(trainer_arguments, shared_folder, build, spare=1)


def test_a_pipelines_own_sharding_overlap_is_refused(trainer_arguments, shared_folder):
    build = placed_jobs.formers_model("deepseek-deepep")
    with placed_jobs.pipeline_sharding_overlap(), pytest.raises(ValueError, match="pp_sharding"):
        placed_jobs.run(trainer_arguments, shared_folder, build, placed_jobs.PLACED)


def test_a_stages_state_dict_from_before_a_move_is_refused(trainer_arguments, shared_folder):
    def load(trainer):
        with pytest.raises(ValueError, match="holds other experts"):
            trainer.model.set_state_dict(before.result)

    before, build = (
        placed_jobs.AtStep(1, placed_jobs.weights_now),
        placed_jobs.formers_model("glm-deepep"),
    )
    callbacks = [before, placed_jobs.AtStep(3, load)]
    with placed_jobs.shuffling():
        placed_jobs.run(
            trainer_arguments, shared_folder, build, placed_jobs.PLACED, callbacks=callbacks
        )
