"""The real PaddleFormers Trainer. It is slow to import, so nothing here does so until called."""

import numpy as np
import paddle

from examples.tiny_paddleformers import counting_data, stand_in_for_gpu_packages, training_settings
from paddle_qb.callbacks.hooks import TrainerHooks

FAMILIES = ("deepseek", "glm")
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


class History(TrainerHooks):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.logs.append(dict(logs))

    def __getitem__(self, name):
        return [logs[name] for logs in self.logs]


def make_trainer(model, folder, *, callbacks=(), arguments=None, data=None, **settings):
    """Its `history` attribute keeps what it logs."""
    stand_in_for_gpu_packages()
    from paddleformers.trainer import Trainer, TrainingArguments

    history, data = History(), data or counting_data()
    trainer = Trainer(
        model=model,
        args=arguments or TrainingArguments(**training_settings(folder, **settings)),
        train_dataset=data,
        eval_dataset=data[:8],
        callbacks=[history, *callbacks],
    )
    trainer.history = history
    return trainer


def sign_rule(rate):
    from paddleformers.trainer import MoECorrectionBiasAdjustCallback

    return MoECorrectionBiasAdjustCallback(lr=rate)


def gates(model):
    return [each for each in model.sublayers() if hasattr(each, "get_topk_indices")]


def biases(model):
    return np.array([gate.e_score_correction_bias.numpy() for gate in gates(model)])


def unbalance(model):
    """Give the embeddings a common direction, as trained ones have, and the gates some spread."""
    rng = np.random.default_rng(0)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight.set_value((rng.standard_normal(weight.shape) + 1).astype(np.float32))
        elif name.endswith(("mlp.gate.weight", "mlp.gate.weight_1", "router.weight")):
            weight.set_value((rng.standard_normal(weight.shape) / 6).astype(np.float32))
    return model


def token_ids(samples=16):
    return paddle.to_tensor(np.stack([each["input_ids"] for each in counting_data(samples)]))


def chosen_experts(model, **inputs):
    """`[gates, tokens, top_k]` in one forward pass, each token's experts sorted."""
    chosen = []
    hooks = [
        gate.register_forward_post_hook(lambda _, __, out: chosen.append(np.sort(out[0].numpy())))
        for gate in gates(model)
    ]
    model(**inputs or {"input_ids": token_ids()})
    for hook in hooks:
        hook.remove()
    return np.array(chosen)
