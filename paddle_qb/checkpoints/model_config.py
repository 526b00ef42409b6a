"""What a model's `config.json` says about its routing. Every family uses its own key names."""

import re
from pathlib import Path
from typing import Any

from paddle_qb._reading import read_json_object
from paddle_qb.checkpoints.layouts import LAYOUTS

MAX_BYTES = 16 << 20  # Some list thousands of modules that are not quantised.
MAX_EXPERTS = 1 << 16

LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
_ABOUT_EXPERTS = re.compile("moe|ffn|router|expert")
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = ("moe_k", "num_experts_per_tok", "moe_top_k", "moe_topk")  # ERNIE has the first two
_GROUPS = ("n_group", "num_expert_group")
_TOP_GROUPS = "topk_group"
# These settings group heads, channels, layers or beams, and not experts.
_OTHER_GROUPS = (
    *("num_query_groups", "num_key_value_groups", "num_attention_groups", "o_groups"),
    *("mamba_n_groups", "group_size", "group_norm_size", "layer_group_size", "num_beam_groups"),
)
_BIASED_METHODS = ("noaux_tc", "quantile_balancing")


class ModelConfig:
    """A model's routing settings. The object is falsy if there is no file.

    Attributes:
        layout: the model's row in the table of layouts, or None.
        expert_counts: the numbers of experts that it gives. Some configs hold unused defaults too.
    """

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        outer = read_json_object(file, limit=MAX_BYTES) if file else {}
        inner = next((x for name in LANGUAGE_MODEL if isinstance(x := outer.get(name), dict)), {})
        settings = outer | inner
        self._settings = settings | {
            name: value
            for section, values in settings.items()
            if isinstance(values, dict) and _ABOUT_EXPERTS.search(section)
            for name, value in values.items()
            if name not in settings
        }
        types = [str(each["model_type"]) for each in (outer, inner) if each.get("model_type")]
        if outer.get("architectures") == ["LongcatFlashForCausalLM"]:  # Its configs have no type.
            types = types or ["longcat_flash"]
        self.model_type = next(filter(None, map(known_type, types)), types[0] if types else "")
        self.layout = LAYOUTS.get(self.model_type)
        self.score = str(self._settings.get("scoring_func", ""))
        self.expert_counts = {count for name in _EXPERTS for count in self._counts(name)}
        self.num_layers = self._count("num_hidden_layers")
        self.empty_layers = self._count("num_empty_layers_add_in_head") or 0
        self.top_k = self._count(*_TOP_K)
        if max(self.expert_counts, default=0) > MAX_EXPERTS:
            raise ValueError(
                f"{file} gives {max(self.expert_counts):,} experts; the limit is {MAX_EXPERTS:,}"
            )

    def __bool__(self) -> bool:
        return self.file is not None

    def is_on(self, name: str) -> bool:
        return self._settings.get(name) in (True, "true")

    @property
    def has_bias(self) -> bool:
        if self._settings.get("topk_method") in _BIASED_METHODS:
            return True
        if self.layout and self._settings.get(self.layout.bias_switch or "") is not None:
            return self.is_on(self.layout.bias_switch or "")
        return bool(self.layout and self.layout.has_bias)

    @property
    def num_groups(self) -> int:
        """The number of expert groups that limit the choice of experts; 1 if there is no limit.

        We read the setting in every family, since PaddleFleet's router obeys it in every family.
        """
        if self.is_on("moe_group_experts") and self.top_k:  # ERNIE: one expert from each group
            return self.top_k
        groups = self._count(*_GROUPS) or 1
        if self.layout and not any(name in self._settings for name in _GROUPS):
            groups = self.layout.groups[0]  # A saved config may leave out its class's defaults.
        return 1 if (self.top_groups or 0) >= groups else groups

    @property
    def top_groups(self) -> int | None:
        if self.layout and _TOP_GROUPS not in self._settings:
            return self.layout.groups[1]
        return self._count(_TOP_GROUPS)

    @property
    def unknown_groups(self) -> list[str]:
        """The settings that may limit routing to groups in a way that `num_groups` misses."""
        known = {*_GROUPS, _TOP_GROUPS, *_OTHER_GROUPS}
        if self.model_type == "nemotron_h":
            known.add("n_groups")  # those of its Mamba layers
        unknown = [
            name
            for name in self._settings
            if "group" in name and name not in known and (self._count(name) or 0) > 1
        ]
        lacks_size = self.is_on("moe_group_experts") and not self.top_k
        return unknown + ["moe_group_experts"] * lacks_size

    def _count(self, *names: str) -> int | None:
        return next((count for name in names for count in self._counts(name)), None)

    def _counts(self, name: str) -> list[int]:
        """A setting's positive integers. A list has one for each layer, or each kind of expert."""
        value: Any = self._settings.get(name)
        texts = (str(each).removesuffix(".0") for each in _as_list(value))
        return [int(text) for text in texts if text.isdecimal() and len(text) < 20 and int(text)]


def known_type(model_type: str) -> str | None:
    """The type's key in `LAYOUTS`, or None. A multimodal model's language model adds `_text`."""
    return next((x for x in (model_type, model_type.removesuffix("_text")) if x in LAYOUTS), None)


def _as_list(value: Any) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, int | float | str)]
