"""Experts that move in two EP groups of two ranks, which share their optimizer's state."""

import copy
import functools
import json
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.moving import experts, mover, placer, slots_file, stage
from paddle_qb.telemetry import read_records
from tests.single_card.packing.moe import random_routes
from tests.support import placed_jobs as jobs
from tests.support import real_ep
from tests.support.checkpoints import contents
from tests.support.formers import RECOMPUTE
from tests.support.placed_jobs import PLACED, AtStep, fleet_model, formers_model, saving, shuffling
from tests.support.ranks import from_every_rank

DEEPSEEK, STACKED = formers_model("deepseek-deepep"), fleet_model(kind="deepep", stacked=True)
FLEX = jobs.in_format("flex_checkpoint")


@pytest.fixture
def run(trainer_arguments, shared_folder):
    return lambda *args, **kwargs: jobs.run(trainer_arguments, shared_folder, *args, **kwargs)


@pytest.fixture
def compare(trainer_arguments, shared_folder):
    return lambda build, **kwargs: jobs.assert_trains_as_the_stock_job(
        trainer_arguments, shared_folder, build, **kwargs
    )


MODELS = {
    "groups, balanced": (DEEPSEEK, {"balances": True}),
    "alltoall": (formers_model("qwen3-alltoall"), {}),
    "recompute": (formers_model("glm-unified-deepep", **RECOMPUTE), {}),
    # A CPU cannot take the gradient through a frozen matrix without tokens, so all must get some.
    "LoRA": (jobs.with_lora(formers_model("qwen3-deepep", num_experts_per_tok=14)), {}),
    "PaddleFleet's alltoall": (fleet_model(kind="alltoall", stacked=False), {}),
    "PaddleFleet's hybridep": (fleet_model(kind="hybridep", stacked=True), {"balances": True}),
    "its overlap scheduler": (fleet_model(kind="hybridep", stacked=False, overlap=True), {}),
    "tied stacks": (jobs.with_tied_layers(STACKED), {}),
    "tied lists": (jobs.with_tied_layers(fleet_model(kind="deepep", stacked=False)), {}),
}


@pytest.mark.parametrize("model", MODELS)
def test_it_changes_nothing_but_time(compare, model):
    build, options = MODELS[model]
    compare(build, **options)


def test_master_weights_move_too(compare):
    with jobs.master_weights():
        placed = compare(jobs.with_bfloat16_experts(DEEPSEEK))
    assert any(from_every_rank(bool(placed.trainer.optimizer._master_weights)))


def test_it_goes_with_sharding_overlap_and_an_offloaded_optimizer(compare):
    options = {"stage1_overlap": True, "sd_release_grads": True}
    with jobs.sharding_overlap(), jobs.offloading():
        compare(DEEPSEEK, tensorwise_offload_optimizer=True, **options)


def test_leaving_the_moments_behind_would_be_noticed(compare):
    with (
        mock.patch.object(experts.Experts, "states", lambda _: []),
        pytest.raises(AssertionError, match="Not equal to tolerance"),
    ):
        compare(STACKED)


def test_a_stock_job_resumes_its_flex_checkpoint(trainer_arguments, shared_folder):
    jobs.assert_a_stock_job_resumes(trainer_arguments, shared_folder, STACKED, "flex_checkpoint")


def test_each_ranks_own_files_are_the_stock_jobs(run, shared_folder):
    """PaddleFormers 1.2 loses float32 experts from these, so the stock job cannot resume either."""
    found = []
    for name, install in ("stock", None), ("placed", PLACED):
        options = saving(3, "sharding_io") | {"output_dir": str(shared_folder / name)}
        with shuffling():
            job = run(DEEPSEEK, install, **options)
        dist.barrier()
        tensors = {}
        for file in (shared_folder / name / "checkpoint-3").glob("*.shard??.pd*"):
            stored = paddle.load(str(file), return_numpy=True)
            tensors |= {(file.name, k): v for k, v in stored.items() if isinstance(v, np.ndarray)}
        found.append(tensors)
    assert job.moved and len(found[0]) > 500 and jobs.differences(*found) == []


def test_the_policy_evens_the_ranks_and_a_resume_has_its_placement_at_once(run, shared_folder):
    options = {"place": True, "observe": True, "log_every": 1, "place_every": 3}
    sizes = {"max_steps": 7, "gradient_accumulation_steps": 6}
    log = {"log_dir": shared_folder / "log"}
    placed = run(DEEPSEEK, options | log, **saving(6), **sizes)
    last = placed.trainer.history.logs[-1]
    assert last["moe_rank_peak"] < last["moe_unplaced_rank_peak"] - 0.05
    dist.barrier()
    (move,) = read_records(shared_folder / "log", "move")
    assert (move["step"], move["experts"]) == (5, placed.moved) and move["size"] > 0
    *_, balance = read_records(shared_folder / "log", "balance")
    assert max(balance["rank_peak"]) < max(balance["unplaced_rank_peak"])

    checkpoint = shared_folder / "checkpoint-6"
    resumed = run(DEEPSEEK, options, resume_from_checkpoint=str(checkpoint), **sizes | FLEX)
    assert resumed.trainer.history.logs[0]["moe_rank_peak"] == last["moe_rank_peak"]
    assert resumed.losses == placed.losses[-1:]
    tables = json.loads((checkpoint / slots_file.FILE_NAME).read_text())["slots"].values()
    assert all(
        each == [*tables]
        for each in from_every_rank([x.tolist() for x in resumed.callback.stats.slots])
    )


@pytest.mark.parametrize(
    ("build", "by_name"),
    [(DEEPSEEK, jobs.of_all_ranks), (STACKED, dict)],
    ids=["listed", "stacked"],
)
def test_what_is_read_while_experts_are_away_is_the_stock_jobs(
    trainer_arguments, shared_folder, build, by_name
):
    jobs.assert_reads_as_the_stock_job(trainer_arguments, shared_folder, build, by_name)


def test_an_export_for_the_hub_is_the_stock_jobs(run, shared_folder):
    from safetensors.numpy import load_file

    for name, install in ("stock", None), ("placed", PLACED):
        export = AtStep(
            3, lambda job, name=name: job.model.save_pretrained(str(shared_folder / name))
        )
        with shuffling():
            run(formers_model("qwen3-deepep"), install, callbacks=[export])
    dist.barrier()
    stock, placed = (
        {
            k: v.astype("f4")
            for x in (shared_folder / name).glob("*.safetensors")
            for k, v in load_file(x).items()
        }
        for name in ("stock", "placed")
    )
    assert len(stock) > 100 and jobs.differences(placed, stock) == []


def test_a_ranks_own_state_dict_from_before_a_move_is_refused(run):
    before = AtStep(1, lambda job: copy.deepcopy(jobs.weights_now(job)))
    load = AtStep(3, lambda job: job.model.set_state_dict(before.result))
    with shuffling(), pytest.raises(ValueError, match="holds other experts"):
        run(DEEPSEEK, PLACED, callbacks=[before, load])


def test_a_move_that_is_cut_short_spoils_no_checkpoint(run, shared_folder):
    def cut_short(*args, real=mover._unpack):
        real(*args)
        raise KeyboardInterrupt

    kept = AtStep(2, lambda job: dist.barrier() or contents(shared_folder / "checkpoint-1"))
    with (
        shuffling(),
        mock.patch.object(mover, "_unpack", cut_short),
        pytest.raises(KeyboardInterrupt),
    ):
        run(STACKED, PLACED, callbacks=[kept], **saving(1))
    dist.barrier()
    for save in (kept.trainer.save_model, kept.trainer.model.state_dict):
        with pytest.raises(ValueError, match="cut short"):
            save()
    assert [each.name for each in shared_folder.glob("checkpoint-*")] == ["checkpoint-1"]
    checkpoint = str(shared_folder / "checkpoint-1")
    resumed = run(STACKED, resume_from_checkpoint=checkpoint, max_steps=2, **FLEX)
    assert len(resumed.losses) == 1


def test_a_rank_that_alone_asks_for_moved_stacks_is_told_so(run):
    def ask(trainer):
        if dist.get_rank() == 0:
            impatient = mock.patch.object(stage, "_WAIT_FOR_PEERS_S", 0.05)
            with impatient, pytest.raises(ValueError, match="must all ask"):
                trainer.model.state_dict()
        dist.barrier()

    with shuffling():
        assert run(STACKED, PLACED, callbacks=[AtStep(3, ask)]).moved


def test_generation_and_replay_are_the_stock_jobs(run):
    def generate_and_replay(trainer):
        model, prompt = trainer.model, paddle.to_tensor([[1, 2, 3, 4]])
        model.eval()
        with paddle.no_grad(), qb.record_routes(model) as recording:
            tokens = model.generate(prompt, max_new_tokens=3, use_cache=False)[0]
        routes = random_routes(4, 2, real_ep.EXPERTS, real_ep.TOP_K, dist.get_rank())
        with paddle.no_grad(), qb.replay_routes(model, [routes], allow_unrelated=True):
            logits = model(prompt)[0]
        model.train()
        return tokens.tolist(), recording.micro_batches[0].numpy().tolist(), logits.numpy()

    found = []
    for install in ({"observe": True}, PLACED):
        with shuffling():
            run(
                formers_model("glm-deepep"),
                install,
                callbacks=[at := AtStep(3, generate_and_replay)],
            )
        found.append(at.result)
    stock, placed = found
    assert placed[:2] == stock[:2]
    np.testing.assert_allclose(placed[2], stock[2], atol=1e-5)


def test_a_loop_of_ones_own_places_and_saves_what_a_stock_loop_resumes(
    trainer_arguments, shared_folder
):
    loop = functools.partial(jobs.own_loop, trainer_arguments, folder=shared_folder)
    stock = loop()
    callback = qb.QuantileBalancingCallback(place=True, place_every=1)
    with shuffling():
        placed = loop(callback)
    assert all((slots != np.arange(real_ep.EXPERTS)).any() for slots in callback.stats.slots)
    callback.close()
    np.testing.assert_allclose([*placed, *loop(steps=range(4, 6))], stock + stock[3:], rtol=2e-6)


def test_a_loop_may_save_before_its_backward_pass_and_train_in_eval_mode(
    trainer_arguments, shared_folder
):
    def disturb(model, step):
        model.state_dict()
        if step == 3:  # The loop saves after this step, so the next pass finds the experts at home.
            model.eval()

    loop = functools.partial(
        jobs.own_loop, trainer_arguments, folder=shared_folder, disturb=disturb
    )
    with shuffling():
        placed = loop(qb.QuantileBalancingCallback(place=True, place_every=1))
    np.testing.assert_allclose(placed, loop(), rtol=2e-6)


def test_another_optimizer_is_refused(trainer_arguments):
    model, callback = DEEPSEEK(trainer_arguments), qb.QuantileBalancingCallback(place=True)
    qb.attach(model, observe=True)
    first, second = (paddle.optimizer.AdamW(parameters=model.parameters()) for _ in range(2))
    callback.step(model, optimizer=first)
    with pytest.raises(ValueError, match="before you change to another"):
        callback.step(model, optimizer=second)


def test_close_ends_a_trainers_placement(run):
    def close(trainer):
        callbacks = trainer.callback_handler.callbacks
        next(x for x in callbacks if isinstance(x, qb.QuantileBalancingCallback)).close()

    with shuffling():
        job = run(DEEPSEEK, PLACED, callbacks=[AtStep(2, close)])
    assert job.moved and job.callback.stats.slots == [None, None]


def test_a_fit_that_fails_on_one_rank_stops_all(run):
    failing = mock.patch.object(placer, "decide", side_effect=MemoryError)
    with failing, pytest.raises(RuntimeError, match="failed on some rank: MemoryError"):
        run(DEEPSEEK, PLACED)


def test_between_refits_it_adds_one_lookup_a_layer_and_no_collective_or_read(run):
    watched = [(dist, name) for name in ("all_reduce", "all_gather_object", "alltoall_single")]
    watched += [(paddle.Tensor, name) for name in ("numpy", "tolist", "item", "index_select")]
    calls = []
    for install in ({"observe": True}, PLACED | {"place_every": 4}):
        counting = jobs.Counting(7, watched)
        with shuffling():
            run(DEEPSEEK, install, callbacks=[counting], max_steps=7, logging_steps=6)
        calls.append(counting.calls)
    assert calls[0]["numpy"] and not calls[0] - calls[1]
    assert calls[1] - calls[0] == {"index_select": 2 * real_ep.MICRO_BATCHES}


def test_a_move_takes_under_a_twentieth_of_the_experts_memory(run):
    def send(received, sent, *args, real=dist.alltoall_single, **kwargs):
        sizes.append((received.size + sent.size) * sent.element_size())
        return real(received, sent, *args, **kwargs)

    sizes, no_floor = [], mock.patch.object(stage, "_PIECE_BYTES", (1, 1 << 30))
    with shuffling(), no_floor, mock.patch.object(dist, "alltoall_single", send):
        placed = run(DEEPSEEK, PLACED, max_steps=4)
    held = [each for name, each in placed.trainer.model.named_parameters() if ".experts." in name]
    weights_and_half_the_moments = sum(each.size for each in held) * (4 + 8 / 2)
    assert 0 < max(sizes) < 0.05 * weights_and_half_the_moments


def one_frozen_expert(arguments):
    model = DEEPSEEK(arguments)
    for name, weight in model.named_parameters():
        weight.stop_gradient |= ".experts.15." in name
    return model


REFUSED = {
    "under zcc_save_ema_coef": (DEEPSEEK, {"zcc_save_ema_coef": 0.9}),
    "under fp8": (fleet_model(kind="deepep", stacked=True, fp8="e4m3"), {}),
    "the moonep dispatcher": (fleet_model(kind="moonep", stacked=True), {}),
    "in how they are trained": (one_frozen_expert, {}),
    "that all EP ranks share": (jobs.with_lora(DEEPSEEK, marked=False), {}),
    "several sequences": (formers_model("qwen3-alltoall"), {"per_device_train_batch_size": 2}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_proved_is_refused_on_every_rank(run, cause, monkeypatch):
    if not paddle.is_compiled_with_cuda():
        monkeypatch.setenv("FLAGS_selected_gpus", "0")  # PaddleFormers' EMA reads it.
    build, changes = REFUSED[cause]
    first_step = AtStep(1, lambda _: pytest.fail("it trained"))
    with pytest.raises(ValueError, match=cause):
        run(build, PLACED, callbacks=[first_step], **changes)


def test_an_optimizer_with_other_state_is_refused(run):
    from paddleformers.trainer.trainer_utils import OptimizerNames

    with pytest.raises(ValueError, match="the state that AdamWMini keeps"):
        run(DEEPSEEK, PLACED, optim=OptimizerNames.ADAMW_MINI)
