"""A model in PaddleFormers, counted by the same adapters as in a training job."""

import importlib.util
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import paddle

from paddle_qb.balance.discovery import routed_layers
from paddle_qb.balance.stats import StepStats
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.integrations.attachment import attach
from paddle_qb.integrations.describing import record_of

_KINDS_OF_PARALLELISM = ("tensor_model", "pipeline_model", "expert_model", "context")


class InPaddleFormers:
    def __init__(self, folder: Path, config: ModelConfig, ranks: int, trust_code: bool) -> None:
        # PaddleFormers writes into the folder that it loads, which may be the hub's cache.
        with tempfile.TemporaryDirectory() as links, _only_errors_logged():
            for file in folder.iterdir():
                Path(links, file.name).symlink_to(file)
            transformers = _imported()
            self._model = _loaded(transformers, links)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                str(folder), trust_remote_code=trust_code
            )
        # In eval(), PaddleFormers' GPT-OSS gives its tokens each other's routing weights.
        self._model.train() if config.model_type == "gpt_oss" else self._model.eval()
        attach(self._model, observe=True)
        record = record_of(self._model, routed_layers(self._model), "")
        self.routers, self.hash_layers = record.routers, record.hash_layers
        self._callback = QuantileBalancingCallback(log_every=1, expert_parallel=ranks)

    def step(self, token_ids: np.ndarray) -> StepStats:
        with paddle.no_grad():
            self._model(input_ids=paddle.to_tensor(token_ids))
        return self._callback.step(self._model)


def _loaded(transformers: Any, folder: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    alone = {f"{kind}_parallel_size": 1 for kind in _KINDS_OF_PARALLELISM}
    config.update(alone | {"sequence_parallel": False, "use_cache": False})
    options = {}
    if paddle.get_device() == "cpu":  # It has no bfloat16 there, and no fused operators.
        options = {"dtype": "float32"}
        config.update(options | {"fuse_rms_norm": False})
    name = next(iter(config.architectures or ["(the config names none)"]))
    # A family's older class runs without PaddleFleet and without a launch.
    for each in (f"{name.removesuffix('Deprecated')}Deprecated", name):
        if build := getattr(transformers, each, None):
            return build.from_pretrained(folder, config=config, **options)
    raise ValueError(f"it has no class {name}")


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _imported() -> Any:
    if importlib.util.find_spec("torch"):
        # Unless it comes first, PaddleFormers hides it from `transformers`, which may be next.
        importlib.import_module("torch")
    _do_without_paddlefleet()
    return importlib.import_module("paddleformers.transformers")


def _do_without_paddlefleet() -> None:
    """PaddleFormers imports it even for the classes that never use it, and it is not on PyPI."""
    if "paddlefleet_ops" in sys.modules or importlib.util.find_spec("paddlefleet_ops"):
        return
    absent: dict[str, dict[str, Any]] = {
        "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
        "paddleformers.transformers.gpt_provider": {
            "GPTModelProvider": type("GPTModelProvider", (), {"transform_rules": {}})
        },
    }
    for name, contents in absent.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
