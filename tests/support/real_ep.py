"""Tiny models with real expert parallelism (EP), in PaddleFormers' real Trainer.

Only the transport is a stand-in: see examples/stand_ins. A test's layout is the `trainer` of its
entry in test_configs.yaml, and the fixture `train` is this module's `train` in that layout.
"""

import copy
import importlib
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import parallel_helper

import paddle_qb as qb
from examples.stand_ins import transport
from examples.tiny_paddleformers import PAD, counting_data, training_settings
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.parallel.groups import stage
from tests.support import families, formers
from tests.support.ranks import from_every_rank

EXPERTS, TOP_K, SEQUENCE, MICRO_BATCHES, STEPS = 16, 4, 64, 2, 2


class Variant(NamedTuple):
    family: str  # of tests.support.families
    pipeline_class: str
    settings: dict

    @property
    def has_bias(self):
        return self.settings.get("topk_method") == "noaux_tc"


_BIASED = {"n_routed_experts": EXPERTS, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_GLM_PIPE, _QWEN_PIPE = "Glm4MoeForCausalLMPipeDeprecated", "Qwen3MoeForCausalLMPipeDeprecated"


def _modular(name, family, pipeline_class, settings):
    """PaddleFormers' ModularMoELayer has both dispatchers."""
    return {
        f"{name}-{kind}": Variant(
            family, pipeline_class, settings | {"moe_token_dispatcher_type": kind}
        )
        for kind in ("alltoall", "deepep")
    }


# Every EP layer that PaddleFormers 1.2 can build for these families without PaddleFleet.
VARIANTS = {
    "deepseek-deepep": Variant("deepseek", "DeepseekV3ForCausalLMPipe", _BIASED),
    "glm-deepep": Variant("glm", _GLM_PIPE, _BIASED | {"use_unified_moe": False}),
    **_modular("glm-unified", "glm", _GLM_PIPE, _BIASED | {"use_unified_moe": True}),
    **_modular("qwen3", "qwen3", _QWEN_PIPE, {"num_experts": EXPERTS}),
    **_modular("qwen3-next", "qwen3-next", "Qwen3NextForCausalLMPipe", {"num_experts": EXPERTS}),
}

_SETTINGS = {
    "use_expert_parallel": True,
    "sharding": "stage1",
    "split_param": True,  # EP needs it, and it needs the next two
    "amp_master_grad": True,
    "bf16": True,
    "fp16_opt_level": "O1",  # at which a CPU computes in float32
    "max_steps": STEPS,
    "gradient_accumulation_steps": MICRO_BATCHES,
    # With more sequences, PaddleFormers 1.2's alltoall layer sends tokens to the wrong experts.
    "per_device_train_batch_size": 1,
}
_CONFIG = {
    "num_experts_per_tok": TOP_K,
    "seq_length": SEQUENCE,
    "max_sequence_length": SEQUENCE,
    "seq_aux": False,
    "num_nextn_predict_layers": 0,
    "tensor_parallel_output": False,  # The CPU lacks the loss over a split vocabulary.
}
_SHARED_WITH_THE_MODEL = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "sequence_parallel",
)


def prepare():
    """Put the stand-ins in place, and import PaddleFormers, which takes seconds."""
    transport.provide()
    transport.allow_paddle_without_muon()
    importlib.import_module("paddleformers.trainer.trainer")
    # Otherwise each Trainer lists its hundreds of arguments.
    importlib.import_module("paddleformers.utils.log").logger.set_level("WARNING")


def start(layout):
    """The Trainer's arguments for a layout. Making them calls `fleet.init`, as it does in a job."""
    prepare()
    from paddleformers.trainer import TrainingArguments

    # They leave fleet alone if the ranks are connected already, as they are in a shared launch.
    with mock.patch.object(parallel_helper, "_is_parallel_ctx_initialized", lambda: False):
        return TrainingArguments(**training_settings("unused", **_SETTINGS | layout))


def build_model(variant, arguments, **changes):
    """`changes` are set on its config."""
    family, pipeline_class, settings = VARIANTS[variant]
    build = families.model_class(family)
    if arguments.pipeline_model_parallel_size > 1:
        build = getattr(importlib.import_module(build.__module__), pipeline_class)
    config = build.config_class(**families.TINY[family].settings)
    config.update({name: getattr(arguments, name) for name in _SHARED_WITH_THE_MODEL})
    config.update(_CONFIG | settings | changes)
    paddle.utils.unique_name.switch()  # As in a new process: checkpoints go by tensor names.
    paddle.seed(0)
    model = build(config)
    _seed_by_name(model)
    return model


def _seed_by_name(model):
    """With one seed every rank would hold equal experts, which hides a token that goes astray.

    The embeddings get a common direction, as trained ones have, so the loads start uneven.
    """
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(weight.shape)
            weight.set_value((values + 1 if "embed" in name else values / 6).astype(np.float32))


def padded_data(real_tokens, filler=PAD):
    """Each sequence ends in padding, which its attention mask hides."""
    is_real = np.arange(SEQUENCE) < real_tokens
    return [
        {
            "input_ids": np.where(is_real, row["input_ids"], filler),
            "labels": np.where(is_real, row["labels"], -100),
            "attention_mask": is_real.astype(np.int64),
        }
        for row in counting_data(256, SEQUENCE)
    ]


def moe_layers(model):
    return [each for each in model.sublayers() if getattr(each, "token_dispatcher", None)]


class ComputedRows(TrainerHooks):
    """Counts the rows that enter each expert's `forward` in training, without paddle_qb's help."""

    def __init__(self, model):
        self._layers = moe_layers(model)
        self._steps = []
        for index, layer in enumerate(self._layers):
            layer.gate.register_forward_pre_hook(lambda *_, index=index: self._begin_pass(index))
            for number, expert in enumerate(layer.experts):
                if expert is not None:
                    self.watch(expert, index, number)

    def watch(self, expert, layer, number):
        def count(_, inputs):
            if expert.training:
                self._steps[-1][layer][-1][number] += inputs[0].shape[0]

        expert.register_forward_pre_hook(count)

    def on_step_begin(self, *_, **__):
        self._steps.append([[] for _ in self._layers])

    def gather(self):
        """`[EP groups, EP ranks, steps, layers, passes, experts]` of this stage, ours first."""
        ours = tuple(self._layers[0].moe_group.ranks)
        groups = {ours: []}
        for group, steps in from_this_stage((ours, self._steps)):
            groups.setdefault(group, []).append(steps)
        return np.array(list(groups.values()))

    def _begin_pass(self, layer):
        if self._layers[layer].training:
            self._steps[-1][layer].append(np.zeros(EXPERTS, np.int64))


class _KeepStats(TrainerHooks):
    def __init__(self, callback):
        self.callback, self.stats = callback, []

    def on_step_end(self, *_, **__):
        if self.callback:
            self.stats.append(copy.copy(self.callback.stats))


class Run(NamedTuple):
    trainer: object  # its `history` has what it logged
    rows: np.ndarray  # see ComputedRows.gather
    stats: list  # paddle_qb's, for each step

    @property
    def losses(self):
        return self.trainer.history["loss"]

    @property
    def rank_peak(self):
        """`[steps, layers]`: the rows of the busiest rank over the mean's, in this EP group."""
        by_rank = self.rows[0].sum(-1)
        return by_rank.max(0).sum(-1) / by_rank.mean(0).sum(-1)

    @property
    def biases(self):
        gates = [layer.gate for layer in moe_layers(self.trainer.model)]
        return np.array([gate.e_score_correction_bias.numpy() for gate in gates])


def train(
    arguments, folder, variant, install=None, *, config=None, data=None, before=None, **changes
):
    """Train a new model with the framework's own bias rule, as its YAML workflow does.

    Args:
        install: the options of `qb.install`. None gives the stock job.
        config: changes to the model's config.
        before: called with the Trainer just before it trains.
        **changes: to the Trainer's arguments. They cannot change the layout.
    """
    arguments = copy.copy(arguments)
    vars(arguments).update(changes, output_dir=str(folder))
    model = build_model(variant, arguments, **config or {})
    rows = ComputedRows(model)
    callbacks = [rows, formers.sign_rule(0.001)]
    data = data or counting_data(256, SEQUENCE)
    trainer = formers.make_trainer(model, None, arguments=arguments, data=data, callbacks=callbacks)
    kept = _KeepStats(None if install is None else qb.install(trainer, **install))
    trainer.add_callback(kept)
    if before:
        before(trainer)
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    return Run(trainer, rows.gather(), kept.stats)


def from_this_stage(value):
    """The values of the ranks that hold the same layers as this one. Every rank must call it."""
    return [each for its_stage, each in from_every_rank((stage(), value)) if its_stage == stage()]
