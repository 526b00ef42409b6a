"""Copies of experts in two EP groups of two ranks, which share their optimizer's state."""

import functools
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.amp.auto_cast import amp_global_state

import paddle_qb as qb
from paddle_qb.moving import copies, spare_slots
from tests.single_card.balance.test_callback import ON_A_GPU
from tests.support import placed_jobs as jobs
from tests.support import real_ep
from tests.support.formers import RECOMPUTE
from tests.support.placed_jobs import PLACED, AtStep, fleet_model, formers_model, shuffling

DEEPSEEK, ALLTOALL = formers_model("deepseek-deepep"), formers_model("qwen3-alltoall")
COPIED = PLACED | {"spare": 2}


@pytest.fixture
def run(trainer_arguments, shared_folder):
    return functools.partial(jobs.run, trainer_arguments, shared_folder)


@pytest.fixture
def compare(trainer_arguments, shared_folder):
    check = jobs.assert_trains_as_the_stock_job
    return functools.partial(check, trainer_arguments, shared_folder, spare=2)


MODELS = {
    "groups, balanced": (DEEPSEEK, {"balances": True}),
    "alltoall": (ALLTOALL, {}),
    "LoRA": (jobs.with_lora(formers_model("qwen3-deepep", num_experts_per_tok=14)), {}),
    "tied layers": (jobs.with_tied_layers(formers_model("qwen3-deepep")), {}),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_training_is_the_same(compare, model):
    build, options = MODELS[model]
    compare(build, **options)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_repeats_its_first_split_with_no_collective(compare, reentrant):
    build = formers_model("glm-unified-deepep", recompute_use_reentrant=reentrant, **RECOMPUTE)
    counting = jobs.Counting(jobs.STEPS, [(copies, "_gather"), (copies.Copies, "split")])
    compare(build, callbacks=[counting])
    passes = 2 * real_ep.MICRO_BATCHES
    assert counting.calls["split"] == 2 * passes
    assert counting.calls["_gather"] == passes


def test_it_goes_with_master_weights(compare):
    """Each copy rounds its own part of a gradient to bfloat16."""
    with jobs.master_weights():
        compare(jobs.with_bfloat16_experts(DEEPSEEK), rounding=2**-6)


def test_it_goes_with_sharding_overlap_and_an_offloaded_optimizer(compare):
    options = {"stage1_overlap": True, "sd_release_grads": True}
    with jobs.sharding_overlap(), jobs.offloading():
        compare(DEEPSEEK, tensorwise_offload_optimizer=True, **options)


def test_leaving_out_the_gradients_return_would_be_noticed(compare):
    def drop(self, _):
        self.hold_gradients = False

    with (
        mock.patch.object(copies.Copies, "return_gradients", drop),
        pytest.raises(AssertionError, match="Not equal to tolerance"),
    ):
        compare(DEEPSEEK)


def test_an_overflow_in_one_copy_skips_the_step_everywhere(run, monkeypatch):
    def scaler(real=paddle.amp.GradScaler, **options):
        with monkeypatch.context() as patch:  # Paddle turns a GradScaler off on the CPU.
            patch.setattr(paddle.amp.grad_scaler, "_dygraph_tracer", lambda: ON_A_GPU)
            return real(**options)

    def overflow(self, piece_bytes, real=copies.Copies.return_gradients):
        if dist.get_rank() == 1 and weights[0].trainer.state.global_step == 3:
            self._spares[-1].layer.parameters()[0].main_grad.fill_(np.inf)
        real(self, piece_bytes)

    monkeypatch.setattr(amp_global_state(), "amp_dtype", "float16")  # or it scales nothing
    monkeypatch.setattr(paddle.amp, "GradScaler", scaler)
    weights = [AtStep(step, jobs.weights_now) for step in (2, 3, 4)]
    with shuffling(), mock.patch.object(copies.Copies, "return_gradients", overflow):
        run(
            formers_model("qwen3-deepep"),
            COPIED,
            callbacks=weights,
            bf16=False,
            fp16=True,
            max_steps=4,
        )
    second, third, fourth = (jobs.of_all_ranks(each.result) for each in weights)
    assert jobs.differences(third, second) and not jobs.differences(fourth, third, rounding=0)


def test_a_checkpoint_has_no_copy_and_a_resume_has_them_at_once(run, shared_folder):
    with shuffling():
        placed = run(DEEPSEEK, COPIED, callbacks=[saved := AtStep(4, tables)], **jobs.saving(3))
    resume = {"resume_from_checkpoint": str(shared_folder / "checkpoint-3")}
    for install in (None, COPIED, PLACED):
        job = run(DEEPSEEK, install, **resume | jobs.in_format("flex_checkpoint"))
        np.testing.assert_allclose(job.losses, placed.losses[3:], rtol=2e-6)
        if install is COPIED:
            assert tables(job.trainer) == saved.result


def tables(trainer):
    callbacks = trainer.callback_handler.callbacks
    stats = next(x for x in callbacks if isinstance(x, qb.QuantileBalancingCallback)).stats
    return [each.tolist() for each in (*stats.slots, *stats.copies)]


def test_an_epoch_that_is_shorter_than_a_step_returns_its_gradients(compare):
    compare(DEEPSEEK, gradient_accumulation_steps=3, samples=8)


def test_a_loop_of_ones_own_must_return_the_gradients(trainer_arguments, shared_folder):
    loop = functools.partial(jobs.own_loop, trainer_arguments, folder=shared_folder)
    callbacks = [qb.QuantileBalancingCallback(place=True, place_every=1, spare=1) for _ in range(2)]
    with shuffling():
        np.testing.assert_allclose(loop(callbacks[0]), loop(), rtol=2e-6)
        callbacks[1].return_gradients = lambda: None
        with pytest.raises(ValueError, match=r"Call the callback's return_gradients\(\)"):
            loop(callbacks[1])


@pytest.mark.parametrize(
    ("cause", "build", "spare", "free"),
    [
        ("MoELayer cannot compute with copies", fleet_model(kind="deepep", stacked=True), 1, 1e9),
        ("fewer experts than 9 slots", DEEPSEEK, 9, 1e9),
        (r"they take 0\.\d+ MB on a rank that has 0\.001 MB free", DEEPSEEK, 4, 1e3),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(run, cause, build, spare, free):
    first_step = AtStep(1, lambda _: pytest.fail("it trained"))
    one_is_short = mock.patch.object(
        spare_slots, "_free_memory", lambda: free if dist.get_rank() else 1e9
    )
    with one_is_short, pytest.raises(ValueError, match=cause):
        run(build, PLACED | {"spare": spare}, callbacks=[first_step])
