"""A model in PaddleFormers, counted by the same adapters as in a training job."""

from pathlib import Path

import numpy as np
import paddle

from paddle_qb.balance.discovery import routed_layers
from paddle_qb.balance.stats import StepStats
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.checkpoints import loading
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import CONFIG_NAME
from paddle_qb.integrations.attachment import attach
from paddle_qb.integrations.describing import record_of


class InPaddleFormers:
    def __init__(self, folder: Path, config: ModelConfig, ranks: int, trust_code: bool) -> None:
        loaded = loading.in_paddleformers(folder, folder / CONFIG_NAME, exact=False)
        self._model = loaded.for_routing()
        self.tokenizer = loading.tokenizer_in_paddleformers(folder, trust_code=trust_code)
        if config.model_type == "gpt_oss":
            self._model.train()  # In eval(), it gives its tokens each other's routing weights.
        attach(self._model, observe=True)
        record = record_of(self._model, routed_layers(self._model), "")
        self.routers, self.hash_layers = record.routers, record.hash_layers
        self._callback = QuantileBalancingCallback(log_every=1, expert_parallel=ranks)

    def step(self, token_ids: np.ndarray) -> StepStats:
        with paddle.no_grad():
            self._model(input_ids=paddle.to_tensor(token_ids))
        return self._callback.step(self._model)
