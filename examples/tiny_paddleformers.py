"""Tiny DeepSeek-V3 and GLM-4-MoE models, and what PaddleFormers 1.2 needs to run them on a CPU.

Nothing here concerns balancing. A real job has its own model, data and arguments.
"""

import importlib.util
import sys
import types

import numpy as np
import paddle

VOCABULARY = 64
PAD = 0


def stand_in_for_gpu_packages():
    """PaddleFormers imports PaddleFleet's GPU operators even for models that do not use them."""
    if not paddle.is_compiled_with_cuda():
        paddle.device.synchronize = lambda *_: None
        paddle.Tensor.cuda = lambda tensor, *_, **__: tensor
    if "paddlefleet_ops" in sys.modules or importlib.util.find_spec("paddlefleet_ops"):
        return
    operators = types.ModuleType("paddlefleet_ops")
    operators.is_deep_ep_available = lambda: False
    provider = types.ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = type("GPTModelProvider", (), {"transform_rules": {}})
    sys.modules.update({module.__name__: module for module in (operators, provider)})


def model_class(family):
    stand_in_for_gpu_packages()
    if family == "deepseek":
        from paddleformers.transformers.deepseek_v3.modeling import DeepseekV3ForCausalLM

        return DeepseekV3ForCausalLM
    from paddleformers.transformers.glm4_moe.modeling import Glm4MoeForCausalLMDeprecated

    return Glm4MoeForCausalLMDeprecated


def tiny_model(family="deepseek", **changes):
    """Two MoE layers, in which each token takes 2 of 8 experts from 2 of 4 groups."""
    settings = {
        "vocab_size": VOCABULARY,
        "pad_token_id": PAD,
        "hidden_size": 32,
        "intermediate_size": 32,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "fuse_rms_norm": False,
        "use_cache": False,
    }
    if family == "deepseek":
        settings |= {"q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
        settings |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
        settings |= {"rope_scaling": {"type": "yarn", "factor": 1.0}}
    paddle.seed(0)
    model = model_class(family)
    paddle.utils.unique_name.switch()  # as in a new process: a checkpoint goes by tensor names
    config = model.config_class(**settings)
    config.update(changes)
    return model(config)


def counting_data(samples=256, length=32):
    """Sequences that count upwards, so that there is something to learn."""
    starts = np.random.default_rng(0).integers(VOCABULARY, size=(samples, 1))
    tokens = 1 + (starts + np.arange(length + 1)) % (VOCABULARY - 1)
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]


def training_settings(output_dir, **changes):
    return {
        "output_dir": str(output_dir),
        "device": paddle.get_device().partition(":")[0],
        "amp_master_grad": False,
        "sharding": "",
        "max_steps": 12,
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes
