"""What a model's `config.json` says about its routing. Every family has its own words for it."""

from pathlib import Path
from typing import Any

from paddle_qb.checkpoints.tensor_files import json_object

_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "moe_k", "moe_top_k", "moe_topk")
_GROUPS = ("n_group", "n_groups", "num_expert_group", "n_expert_groups")
_TOP_GROUPS = ("topk_group", "topk_groups", "n_limited_groups")
_BIAS_SWITCHES = (
    "moe_use_aux_free",
    "moe_router_enable_expert_bias",
    "use_expert_bias",
    "use_moe_router_bias",
    "use_routing_bias",
)
_BIASED_METHODS = ("noaux_tc", "quantile_balancing")
# Their gates have a bias whatever `topk_method` says.
_BIASED_MODELS = ("deepseek_v3", "deepseek_v4", "glm4_moe", "glm4v_moe", "glm_moe", "kimi_k2")


class ModelConfig:
    """False if there is no file, and then nothing is known."""

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        outer = json_object(file) if file else {}
        # A multimodal model keeps its language model's settings apart.
        inner = [outer.get(name) for name in ("text_config", "llm_config", "language_config")]
        self._settings = outer | next((each for each in inner if isinstance(each, dict)), {})
        self.model_type = str(outer.get("model_type", ""))
        self.score = str(self._settings.get("scoring_func", ""))
        self.num_experts = self._count(*_EXPERTS)
        self.hidden_size = self._count("hidden_size")
        self.num_layers = self._count("num_hidden_layers")
        self.top_k = self._count(*_TOP_K)
        self.top_groups = self._count(*_TOP_GROUPS)

    def __bool__(self) -> bool:
        return self.file is not None

    @property
    def has_bias(self) -> bool:
        return (
            self._settings.get("topk_method") in _BIASED_METHODS
            or any(self._settings.get(name) is True for name in _BIAS_SWITCHES)
            or self.model_type.startswith(_BIASED_MODELS)
        )

    @property
    def num_groups(self) -> int:
        """The groups that bear on the choice of experts; 1 if none do."""
        if self._settings.get("moe_group_experts") is True:  # ERNIE: one expert from each group
            return self.top_k or 1
        groups = self._count(*_GROUPS) or 1
        return 1 if (self.top_groups or 0) >= groups else groups

    def _count(self, *names: str) -> int | None:
        for name in names:
            value: Any = self._settings.get(name)
            if isinstance(value, list) and value:  # one for each kind of expert
                value = value[0]
            if isinstance(value, int | float | str) and str(value).removesuffix(".0").isdecimal():
                return int(float(value)) or None
        return None
