"""A tiny model of each MoE family in PaddleFormers: its real class, on the CPU.

Each has two MoE layers, in which a token takes 2 of 8 experts.
"""

import importlib
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from examples.tiny_paddleformers import PAD, VOCABULARY, counting_data, stand_in_for_gpu_packages
from tests.support import cpu_ops

EXPERTS, TOP_K, LAYERS = 8, 2, 2

_TEXT = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "fuse_rms_norm": False,
    "use_cache": False,
}
_GLM = _TEXT | {
    "first_k_dense_replace": 0,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": TOP_K,
    "n_group": 4,
    "topk_group": 2,
}
_DEEPSEEK = _GLM | {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "v_head_dim": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "rope_scaling": {"type": "yarn", "factor": 1.0},
}
_QWEN = _TEXT | {
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "shared_expert_intermediate_size": 16,
    "head_dim": 16,
}
_QWEN3_NEXT = _QWEN | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_GPT_OSS = _TEXT | {
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 32,
    "head_dim": 16,
}
_ERNIE = _TEXT | {
    "moe_num_experts": EXPERTS,
    "moe_k": TOP_K,
    "moe_use_aux_free": True,
    "moe_capacity": [EXPERTS] * 3,  # room for every token
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 0,
    "moe_layer_interval": 1,
    "moe_group": "dummy",
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
}
_ERNIE_PRETRAIN = _ERNIE | {"moe_gate": "top2_fused", "use_flash_attn": False, "seqlen": 32}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
_ERNIE_VL = _ERNIE | {
    "moe_num_experts": [EXPERTS, EXPERTS],
    "moe_intermediate_size": [16, 8],
    "moe_capacity": [2 * EXPERTS] * 3,
    "moe_multimodal_dispatch_use_allgather": "v2-unpad",
    "vision_config": _VISION | {"embed_dim": 16},
    "pixel_hidden_size": 16,
    "im_patch_id": VOCABULARY,
    "max_text_id": VOCABULARY,
    "freq_allocation": 2,
}


def _with_vision(text, rope, **vision):
    vision |= {"intermediate_size": 16, "out_hidden_size": 32}
    return {"text_config": text | rope, "vision_config": _VISION | vision, "pad_token_id": PAD}


class Tiny(NamedTuple):
    module: str  # below `paddleformers`
    class_name: str
    settings: dict


TINY = {
    "deepseek": Tiny("transformers.deepseek_v3.modeling", "DeepseekV3ForCausalLM", _DEEPSEEK),
    "glm": Tiny("transformers.glm4_moe.modeling", "Glm4MoeForCausalLMDeprecated", _GLM),
    "glm-v": Tiny(
        "transformers.glm4v_moe.modeling",
        "Glm4vMoeForConditionalGeneration",
        _with_vision(
            _GLM,
            {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            image_size=4,
        ),
    ),
    "ernie": Tiny("transformers.ernie4_5_moe.modeling", "Ernie4_5_MoeForCausalLM", _ERNIE),
    "ernie-vl": Tiny(
        "transformers.ernie4_5_moe_vl.modeling", "Ernie4_5_VLMoeForConditionalGeneration", _ERNIE_VL
    ),
    "ernie-pretrain": Tiny(
        "cli.train.ernie_pretrain.models.ernie.modeling_moe",
        "ErnieMoEForCausalLM",
        _ERNIE_PRETRAIN,
    ),
    "qwen2": Tiny("transformers.qwen2_moe.modeling", "Qwen2MoeForCausalLMDeprecated", _QWEN),
    "qwen3": Tiny("transformers.qwen3_moe.modeling", "Qwen3MoeForCausalLMDeprecated", _QWEN),
    "qwen3-next": Tiny("transformers.qwen3_next.modeling", "Qwen3NextForCausalLM", _QWEN3_NEXT),
    "qwen3-vl": Tiny(
        "transformers.qwen3_vl_moe.modeling",
        "Qwen3VLMoeForConditionalGenerationDeprecated",
        _with_vision(
            _QWEN,
            {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
            num_position_embeddings=4,
            deepstack_visual_indexes=[],
        ),
    ),
    "gpt-oss": Tiny("transformers.gpt_oss.modeling", "GptOssForCausalLM", _GPT_OSS),
}


# Imported beside a model class, and not called by it as configured here.
_GPU_ONLY = {
    "paddle.incubate.fp8": {"deep_gemm": None},
    "paddleformers.transformers.qwen3_vl.modeling_fleet": {
        "Qwen3VLModelDist": None,
        "Qwen3VLProvider": None,
    },
}


def model_class(family):
    stand_in_for_gpu_packages()
    if not paddle.is_compiled_with_cuda():
        cpu_ops.provide()
        for name, contents in _GPU_ONLY.items():
            vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
    tiny = TINY[family]
    module = importlib.import_module(f"paddleformers.{tiny.module}")
    _allow_one_process(family, module)
    return getattr(module, tiny.class_name)


def _allow_one_process(family, module):
    """Without fleet's groups, ERNIE reads two names before anything has set them."""
    if family == "ernie":
        vars(sys.modules["paddleformers.nn.moe.utils"]).setdefault("async_loader", None)
    if family == "ernie-pretrain":
        module.MOELayer.config = SimpleNamespace(offline_quant_expert_weight=False)


def tiny_model(family="deepseek", **changes):
    """`changes` are set on the config of the language model."""
    build = model_class(family)
    # As in a new process: a checkpoint goes by tensor names, and a Trainer leaves seeds behind.
    paddle.utils.unique_name.switch()
    get_rng_state_tracker().reset()
    paddle.seed(0)
    config = build.config_class(**TINY[family].settings)
    getattr(config, "text_config", config).update(changes)
    return build(config)


def in_sub_batches(model):
    """Each MoE block runs on 8 tokens of every sequence at a time, and is recomputed by itself.

    In that mode PaddleFormers 1.2.0 gives `post_process` one argument too many, and fails there.
    """
    for layer in model.sublayers():
        if hasattr(layer, "subbatch_recompute_forward"):
            layer.config.moe_subbatch_token_num_before_dispatch = 8
            layer.config.recompute_granularity, layer.config.recompute_modules = (
                "selective",
                ["mlp"],
            )
            layer.post_process = lambda hidden, residual, *_: hidden + residual
    return model


_PIPELINE_MODULES = {
    "ernie-pretrain": "paddleformers.cli.train.ernie_pretrain.models.ernie.modeling_pp",
    "ernie-vl": "paddleformers.transformers.ernie4_5_moe_vl.model.modeling_moe_vl_pp",
}


def tiny_pipeline(family, **changes):
    """This rank's stage of the family's pipeline class. It needs `fleet.init`."""
    whole = model_class(family)
    module = importlib.import_module(_PIPELINE_MODULES.get(family, whole.__module__))
    name = whole.__name__.removesuffix("Deprecated")
    name = whole.__name__.replace(name, f"{name}Pipe")
    paddle.seed(0)
    config = whole.config_class(**TINY[family].settings)
    config.update({"tie_word_embeddings": False} | changes)
    return getattr(module, name)(config)


@contextmanager
def watching_choices(family):
    """Yields a list that gets each `[tokens, top_k]` by which the model sends tokens to experts."""
    seen = []
    top_k, dispatch = paddle._C_ops.topk, cpu_ops.dispatch

    def see_top_k(scores, *args, **kwargs):
        values, indices = top_k(scores, *args, **kwargs)
        if scores.shape[1:] == [EXPERTS]:
            seen.append(indices.numpy())
        return values, indices

    def see_dispatch(x, weights, ids, *args):
        seen.append(ids.numpy())
        return dispatch(x, weights, ids, *args)

    if family.startswith("ernie"):  # whose auxiliary loss has a top-k of its own
        spy = mock.patch.object(cpu_ops, "dispatch", see_dispatch)
    else:
        spy = mock.patch.object(paddle._C_ops, "topk", see_top_k)
    with spy:
        yield seen


def tiny_data(family, samples=256, *, images=True):
    """Rows for a Trainer. In ERNIE-VL's, 8 of each row's 32 tokens are of the vision type."""
    rows = counting_data(samples)
    if family == "ernie-vl":
        kinds = np.zeros(33, np.int64)
        kinds[4:12] = images
        places = np.arange(32).repeat(3).reshape(32, 3)
        rows = [row | {"token_type_ids": kinds, "position_ids": places} for row in rows]
    return rows


def tiny_batch(family, samples=16, **options):
    """A model's keyword arguments."""
    rows = tiny_data(family, samples, **options)
    return {name: paddle.to_tensor(np.stack([row[name] for row in rows])) for name in rows[0]}


def expert_parallel_block():
    """The block that Qwen3 builds under EP. On one rank it computes all its experts itself."""
    config = tiny_model("qwen3").config
    from paddleformers.transformers.qwen3_moe import modeling

    return modeling.QuickAccessMoEFactory.create_from_model_name(
        config, modeling.Qwen3MoeMLP, "softmax", "silu", "greedy", "greedy", False
    )


def expert_parallel_gate(kind, topk_method="noaux_tc"):
    """By itself: the layers around it need an all-to-all, which the CPU build lacks."""
    config = tiny_model(topk_method=topk_method, scoring_func="sigmoid", seq_aux=False).config
    sizes = {"num_experts": 8, "expert_hidden_size": 32, "n_group": 4, "topk_group": 2}
    sizes |= {"topk_method": topk_method, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
    if kind == "MoEGate":
        from paddleformers.transformers.deepseek_v3.modeling import MoEGate

        return MoEGate(config, top_k=2, **sizes)
    if kind == "Glm4MoeTopkFlexRouter":
        from paddleformers.transformers.glm4_moe.modeling import Glm4MoeTopkFlexRouter

        return Glm4MoeTopkFlexRouter(config, top_k=2, **sizes)
    from paddleformers.nn.moe_deepep.moe_gate import StandardMoEGate

    return StandardMoEGate(
        **sizes,
        num_experts_per_tok=2,
        moe_config={"gate_activation": "sigmoid", "seq_aux": False},
        seq_length=512,
        drop_tokens=False,
        moe_subbatch_token_num_before_dispatch=0,
        tensor_model_parallel_size=1,
        sequence_parallel=False,
        moe_expert_capacity_factor=0.0,
        moe_token_drop_policy="probs",
        transpose_gate_weight=False,
    )
