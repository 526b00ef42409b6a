"""Jobs whose experts move, beside the stock job, in PaddleFormers' real Trainer on real ranks."""

import copy
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

import paddle_qb as qb
from examples.tiny_paddleformers import counting_data
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.moving import placer, slots_file
from paddle_qb.placement.policy import Decision
from tests.support import families, formers, real_ep
from tests.support.fleet.moe.moe_layer import MoELayer, mark_as_an_experts
from tests.support.ranks import from_every_rank
from tests.support.real_ep import EXPERTS, SEQUENCE, TOP_K

STEPS = 5  # With a refit in every step, the experts move after the second and the third.
PLACED = {"place": True, "place_every": 1, "observe": True}


def formers_model(variant, **config):
    return lambda arguments: real_ep.build_model(variant, arguments, **config)


def fleet_model(**block):
    """A Qwen3 whose MoE blocks are the stand-ins for PaddleFleet's."""

    def build(arguments):
        model = real_ep.build_model("qwen3-deepep", arguments)
        for layer in model.model.layers:
            layer.mlp = MoELayer(model.config.hidden_size, EXPERTS, TOP_K, **block)
        return seeded(model)

    return build


def ernie_model(arguments):
    """Its EP group is the TP group."""
    build = families.model_class("ernie")
    config = build.config_class(**families.TINY["ernie"].settings)
    config.update({"moe_group": "mp", "moe_multimodal_dispatch_use_allgather": "v2-alltoall-unpad"})
    config.update({"tensor_model_parallel_size": 2, "sequence_parallel": True})
    config.update({"tensor_parallel_output": False, "max_sequence_length": SEQUENCE})
    config.update({"moe_num_experts": EXPERTS, "moe_k": TOP_K, "router_aux_loss_coef": 0.1})
    config.tensor_parallel_rank = fleet.get_hybrid_communicate_group().get_model_parallel_rank()
    paddle.utils.unique_name.switch()
    return seeded(build(config))


def seeded(model):
    """By name, and a stack by its rank too, so that no two experts are equal."""
    rank = fleet.get_hybrid_communicate_group().get_expert_parallel_rank()
    for name, weight in model.named_parameters():
        if not weight.stop_gradient and ("experts" in name or weight.ndim > 1):
            rng = np.random.default_rng([zlib.crc32(name.encode()), rank * (weight.ndim == 3)])
            values = rng.standard_normal(weight.shape)
            weight.set_value((values + 1 if "embed" in name else values / 6).astype(np.float32))
    return model


def with_tied_layers(build):
    """As PaddleFleet ties an MTP layer: the second block gets the first one's parameters."""

    def tie(arguments):
        model = build(arguments)
        first, second = (layer.mlp for layer in model.model.layers)
        modules = dict(second.named_sublayers())
        for name, weight in first.named_parameters():
            path, _, leaf = name.rpartition(".")
            modules[path].add_parameter(leaf, weight)
        return model

    return tie


def with_lora(build, marked=True):
    """`marked`: the adapters are marked as experts' weights, which PaddleFormers leaves undone."""

    def adapt(arguments):
        from paddleformers.peft import LoRAConfig, LoRAModel

        config = LoRAConfig(target_modules=[r".*\.experts\..*_proj"], r=2)
        model = LoRAModel(build(arguments), config)
        model.mark_only_lora_as_trainable()
        for name, weight in model.named_parameters() if marked else ():
            if "lora_" in name:
                mark_as_an_experts(weight)
        return seeded(model)

    return adapt


class _WideningLinear(paddle.nn.Linear):
    """A CPU has no bfloat16 matmul."""

    def forward(self, rows):
        return rows @ self.weight.astype("float32")


def with_bfloat16_experts(build):
    def narrow(arguments):
        model = build(arguments)
        for block in real_ep.moe_layers(model) if not paddle.is_compiled_with_cuda() else ():
            for layer in block.experts.to(dtype="bfloat16").sublayers():
                if isinstance(layer, paddle.nn.Linear):
                    layer.__class__ = _WideningLinear
        return model

    return narrow


@contextmanager
def master_weights():
    """Nor has it a bfloat16 AdamW, so this steps the master weight and rounds that."""
    real, init = paddle._C_ops.adamw_, paddle.optimizer.AdamW.__init__

    def adamw(weight, *rest):
        *rest, master = *rest, rest[7]
        if master is None:
            return real(weight, *rest)
        rest[7], rest[-3] = None, False
        result = real(master, *rest)
        weight.copy_(master.astype(weight.dtype), False)
        return result

    def with_masters(self, **options):
        init(self, **options | {"multi_precision": True})

    with (
        mock.patch.object(paddle._C_ops, "adamw_", adamw),
        mock.patch.object(paddle.optimizer.AdamW, "__init__", with_masters),
    ):
        yield


@contextmanager
def offloading():
    """PaddleFormers patches Paddle for good, so this puts the originals back."""
    from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer

    patched = [(paddle.optimizer.Optimizer, "_add_accumulator"), (paddle._C_ops, "adamw_")]
    patched += [(paddle._C_ops, "adam_"), (HybridParallelOptimizer, "_insert_sync")]
    with ExitStack() as stack:
        for owner, name in patched:
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        yield


@contextmanager
def sharding_overlap():
    """What `stage1_overlap` and `sd_release_grads` set when the job starts."""
    sharding = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    before = copy.copy(sharding)
    sharding.comm_overlap = sharding.release_gradients = True
    sharding.accumulate_steps = real_ep.MICRO_BATCHES
    try:
        yield
    finally:
        sharding.CopyFrom(before)


@contextmanager
def pipeline_sharding_overlap():
    """What `sharding_comm_overlap` sets when the job starts."""
    pipeline = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
    pipeline.sharding_comm_overlap = True
    try:
        yield
    finally:
        pipeline.sharding_comm_overlap = False


def shuffling():
    """In place of the policy: every refit sends the experts anywhere, and copies any."""

    def decide(loads, slots, shape, horizon, rows_a_move, copies=None, rows_a_copy=0):
        rng = np.random.default_rng(slots)
        new = rng.permutation(slots)
        if copies is not None:
            others = [np.setdiff1d(slots, own) for own in new.reshape(len(copies), -1)]
            copies = np.array([rng.permutation(each)[: copies.shape[1]] for each in others])
            copies[0, 1:] = -1
        return Decision(new, shape.moves(slots, new), 1.0, 1.0, copies)

    return mock.patch.object(placer, "decide", decide)


class AtStep(TrainerHooks):
    """Calls `action(trainer)` at the end of a step, and keeps its result."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.result = self.action(self.trainer)


class Counting(TrainerHooks):
    """Counts one step's calls of each `(owner, name)`."""

    def __init__(self, step, watched):
        self.calls, self._step, self._watched, self._stack = Counter(), step, watched, ExitStack()

    def on_step_begin(self, args, state, control, **_):
        for owner, name in self._watched if state.global_step + 1 == self._step else ():
            counted = self._counted(name, getattr(owner, name))
            self._stack.enter_context(mock.patch.object(owner, name, counted))

    def on_step_end(self, *_, **__):
        self._stack.close()

    def _counted(self, name, real):
        return lambda *args, **kwargs: self.calls.update([name]) or real(*args, **kwargs)


def values_of(tensors):
    return {name: np.array(each.astype("float32")) for name, each in tensors.items()}


def of_all_ranks(by_name):
    return {name: each for values in from_every_rank(by_name) for name, each in values.items()}


class Job(NamedTuple):
    trainer: object
    callback: object

    @property
    def losses(self):
        return self.trainer.history["loss"]

    @property
    def moved(self):
        return sum(logs.get("moe_moved_experts", 0) for logs in self.trainer.history.logs)

    @property
    def tensors(self):
        """This rank's weights and optimizer state. The moments hold each step's gradients."""
        state = self.trainer.optimizer.state_dict()
        state.pop("LR_Scheduler", None)
        masters = state.pop("master_weights", {})
        return values_of(self.trainer.model.state_dict() | state | masters)


def run(arguments, folder, build, install=None, *, callbacks=(), samples=256, **changes):
    arguments = copy.copy(arguments)
    vars(arguments).update({"max_steps": STEPS, "output_dir": str(folder)} | changes)
    trainer = formers.make_trainer(
        build(arguments),
        None,
        arguments=arguments,
        data=counting_data(samples, SEQUENCE),
        callbacks=[formers.sign_rule(0.001), *callbacks],
    )
    for each in callbacks:
        each.trainer = trainer
    callback = None if install is None else qb.install(trainer, **install)
    dist.barrier()
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    return Job(trainer, callback)


def differences(one, other, rounding=1e-3):
    """The names whose values differ by more than rounding does, on any rank."""
    assert one.keys() == other.keys()
    differing = [
        name
        for name in one
        if not np.abs(one[name] - other[name]).max() <= rounding * np.abs(other[name]).max() + 1e-12
    ]
    return [name for names in from_every_rank(differing) for name in names]


def assert_trains_as_the_stock_job(
    arguments, folder, build, *, balances=False, spare=0, rounding=1e-3, **changes
):
    """`balances`: both jobs balance, and only one of them places."""
    stock = run(arguments, folder, build, {} if balances else None, **changes)
    options = PLACED | {"observe": not balances, "spare": spare}
    with shuffling():
        placed = run(arguments, folder, build, options, **changes)
    assert placed.moved >= EXPERTS // 2
    np.testing.assert_allclose(placed.losses, stock.losses, rtol=2e-6)
    norms = (job.trainer.history["global_norm"] for job in (placed, stock))
    np.testing.assert_allclose(*norms, rtol=1e-4)
    assert differences(placed.tensors, stock.tensors, rounding) == []
    return placed


def weights_now(trainer):
    return values_of(trainer.model.state_dict())


def assert_reads_as_the_stock_job(arguments, folder, build, by_name=of_all_ranks):
    """An evaluation and both state dicts while experts are away, and the steps after them."""

    def read(trainer):
        loss = trainer.evaluate().get("eval_loss", 0)
        weights = weights_now(trainer)
        state = Job(trainer, None).tensors.items()
        return loss, weights, {name: each for name, each in state if name not in weights}

    found = []
    for install in (None, PLACED):
        with shuffling():
            job = run(arguments, folder, build, install, callbacks=[reading := AtStep(3, read)])
        found.append((job.losses, *reading.result))
    (losses, loss, weights, state), placed = found
    np.testing.assert_allclose([*placed[0], placed[1]], [*losses, loss], rtol=2e-6)
    assert differences(by_name(placed[2]), by_name(weights)) == []
    assert differences(placed[3], state) == []


def saving(step, form="flex_checkpoint"):
    from paddleformers.trainer import IntervalStrategy

    return {"save_strategy": IntervalStrategy.STEPS, "save_steps": step} | in_format(form)


def in_format(form):
    options = {"save_checkpoint_format": form, "load_checkpoint_format": form}
    options |= {"save_to_hf": False, "convert_from_hf": False}
    options["unified_checkpoint_config"] = ["ignore_merge_optimizer"]  # as split_param needs
    return options | {"load_sharded_model": form == "sharding_io"}


def assert_a_stock_job_resumes(arguments, folder, build, form):
    """And so does a job that places."""
    with shuffling():
        placed = run(arguments, folder, build, PLACED, **saving(3, form))
    resume = {"resume_from_checkpoint": str(folder / "checkpoint-3")} | in_format(form)
    stock, ours = (run(arguments, folder, build, install, **resume) for install in (None, PLACED))
    assert placed.moved and len(stock.losses) == 2
    np.testing.assert_allclose(stock.losses, placed.losses[3:], rtol=2e-6)
    assert differences(ours.tensors, stock.tensors) == []
    saved = slots_file.SavedTables.read(folder / "checkpoint-3").slots.values()
    assert all(slots.tolist() in saved for slots in ours.callback.stats.slots)


def own_loop(arguments, callback=None, steps=range(1, 6), folder=None, disturb=None):
    """Plain AdamW, and each rank's own files. It saves after step 3, or resumes from there.

    `disturb(model, step)` is called between each forward pass and its backward pass.
    """
    model = formers_model("qwen3-deepep")(arguments)
    MixPrecisionLayer(model, "bfloat16")
    optimizer = MixPrecisionOptimizer(paddle.optimizer.AdamW(1e-2, parameters=model.parameters()))
    file, losses = str(folder / f"rank{dist.get_rank()}.pdparams"), []
    if callback:
        qb.attach(model, observe=True)
    if steps[0] > 1:
        weights, state = paddle.load(file)
        model.set_state_dict(weights)
        optimizer.set_state_dict(state)
    for step in steps:
        row = counting_data(32, SEQUENCE)[4 * step + dist.get_rank()]
        loss = model(**{name: paddle.to_tensor(ids[None]) for name, ids in row.items()})[0]
        if disturb:
            disturb(model, step)
        loss.backward()
        if callback:
            callback.return_gradients()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
        if callback:
            callback.step(model, step=step, optimizer=optimizer)
        if step == 3:
            paddle.save([model.state_dict(), optimizer.state_dict()], file)
    return losses
