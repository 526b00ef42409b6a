"""One job of tools/bench_install.py: a small DeepSeek-V3 in PaddleFormers' real Trainer.

Its gates are PaddleFormers' expert-parallel ones, since that framework's own bias rule
passes over the others. The experts behind them are a stand-in that runs in one process.
"""

from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from examples.tiny_paddleformers import stand_in_for_gpu_packages

LENGTH, BATCH = 64, 16
_HELD_OUT_PART = 5
_MOST_HELD_OUT = 256
_CONFIG = {
    "vocab_size": 257,  # the bytes, and a pad token that no text holds
    "pad_token_id": 256,
    "hidden_size": 48,
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "v_head_dim": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "max_position_embeddings": LENGTH,
    "rope_scaling": {"type": "yarn", "factor": 1.0},
    "fuse_rms_norm": False,
    "use_cache": False,
}


class OneRankMoE(paddle.nn.Layer):
    """PaddleFormers' `MoEGate`. All experts compute every token, and the gate's weights select."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        from paddleformers.transformers.deepseek_v3.modeling import MoEGate

        config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid", "seq_aux": False})
        hidden, experts = config.hidden_size, config.n_routed_experts
        self.gate = MoEGate(
            config,
            num_experts=experts,
            expert_hidden_size=hidden,
            top_k=config.num_experts_per_tok,
            topk_method="noaux_tc",
            n_group=config.n_group,
            topk_group=config.topk_group,
            norm_topk_prob=True,
            routed_scaling_factor=1.0,
        )
        self.up = paddle.nn.Linear(hidden, experts * config.moe_intermediate_size, bias_attr=False)
        self.down = paddle.nn.Linear(
            experts * config.moe_intermediate_size, hidden, bias_attr=False
        )
        self.max_vios: list[float] = []  # of each pass that trains

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        rows = hidden.reshape([-1, hidden.shape[-1]])
        weights, chosen, *_ = self.gate(rows)
        if self.training:
            load = chosen.numpy().sum(0)
            self.max_vios.append(float(load.max() / load.mean() - 1))
        inner = F.relu(self.up(rows)).reshape([*weights.shape, -1]) * weights.unsqueeze(-1)
        return self.down(inner.flatten(1)).reshape(hidden.shape)


def with_parallel_gates(model: paddle.nn.Layer) -> paddle.nn.Layer:
    for layer in model.model.layers:
        layer.mlp = OneRankMoE(model.config)
    return model


def new_model(seed: int) -> paddle.nn.Layer:
    stand_in_for_gpu_packages()
    from paddleformers.transformers.deepseek_v3.modeling import DeepseekV3ForCausalLM

    # As in a new process: a checkpoint goes by tensor names, and a Trainer leaves seeds behind.
    paddle.utils.unique_name.switch()
    get_rng_state_tracker().reset()
    paddle.seed(seed)
    return with_parallel_gates(DeepseekV3ForCausalLM(DeepseekV3ForCausalLM.config_class(**_CONFIG)))


def split(text: str) -> tuple[np.ndarray, np.ndarray]:
    """`[sequences, LENGTH + 1]` of bytes: those to train on, and the fifth that is held out."""
    tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int64)
    rows = tokens[: len(tokens) - len(tokens) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    held_out = rows[::_HELD_OUT_PART]
    every = -(-len(held_out) // _MOST_HELD_OUT)
    return np.delete(rows, slice(None, None, _HELD_OUT_PART), 0), held_out[::every]


def new_trainer(
    model: paddle.nn.Layer, rows: np.ndarray, folder: Path, *, rate: float, **settings: Any
) -> Any:
    """`rate` is that of the job's own bias rule, which the SFT workflow registers even at 0."""
    from paddleformers.trainer import MoECorrectionBiasAdjustCallback, Trainer, TrainingArguments

    arguments = {
        "output_dir": str(folder),
        "device": "cpu",
        "amp_master_grad": False,
        "sharding": "",
        "per_device_train_batch_size": BATCH,
        "lr_scheduler_type": "constant",
        "logging_steps": 1000,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return Trainer(
        model=model,
        args=TrainingArguments(**arguments | settings),
        train_dataset=[{"input_ids": row[:-1], "labels": row[1:]} for row in rows],
        callbacks=[MoECorrectionBiasAdjustCallback(lr=rate)],
    )


def max_vios(model: paddle.nn.Layer) -> np.ndarray:
    """Each step's MaxVio, as the mean of the layers."""
    return np.mean([layer.mlp.max_vios for layer in model.model.layers], 0)


def biases(model: paddle.nn.Layer) -> np.ndarray:
    return np.array([each.mlp.gate.e_score_correction_bias.numpy() for each in model.model.layers])


@paddle.no_grad()
def loss_on(model: paddle.nn.Layer, rows: np.ndarray) -> float:
    model.eval()
    tokens = paddle.to_tensor(rows)
    return float(model(input_ids=tokens[:, :-1], labels=tokens[:, 1:].contiguous())[0])
