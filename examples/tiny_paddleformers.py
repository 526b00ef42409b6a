"""A tiny DeepSeek-V3, and what PaddleFormers 1.2 needs to run it on a CPU.

Nothing here concerns balancing. A real job has its own model, data and arguments.
"""

import importlib.util
import sys
import types
from pathlib import Path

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


def tiny_model():
    """Two MoE layers, in which each token takes 2 of 8 experts from 2 of 4 groups."""
    stand_in_for_gpu_packages()
    from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

    paddle.seed(0)
    config = AutoConfig.from_pretrained(str(Path(__file__).parent / "from_yaml" / "model"))
    return AutoModelForCausalLM.from_config(config)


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
