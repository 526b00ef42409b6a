"""The model families that can be observed or balanced. A new one is an adapter and a row here."""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_qb.integrations.adapter import Adapter, Ancestors
from paddle_qb.integrations.deepseek import DeepseekAdapter
from paddle_qb.integrations.ernie import ErnieAdapter
from paddle_qb.integrations.fleet_adapter import FleetAdapter
from paddle_qb.integrations.gpt_oss import GptOssAdapter
from paddle_qb.integrations.moe_gate import MoEGateAdapter
from paddle_qb.integrations.qwen import QwenAdapter


class Family(NamedTuple):
    name: str
    adapter: type[Adapter]
    balances: str  # when it has a bias, as the docs say it


# The first that recognizes a layer takes it.
FAMILIES = (
    Family("PaddleFleet's router", FleetAdapter, "with `noaux_tc` or `quantile_balancing`"),
    Family("DeepSeek-V3, GLM-4-MoE, GLM-4.5V", DeepseekAdapter, "yes"),
    Family("ERNIE 4.5 MoE and VL, ernie_pretrain", ErnieAdapter, "with `moe_use_aux_free`"),
    Family("Qwen2-MoE, Qwen3-MoE, Qwen3-Next", QwenAdapter, "no"),
    Family("GPT-OSS, Qwen3-VL-MoE", GptOssAdapter, "no"),
    Family("PaddleFormers' expert-parallel gates", MoEGateAdapter, "with `noaux_tc`"),
)


def family_of(layer: paddle.nn.Layer, ancestors: Ancestors) -> Family | None:
    """None unless the layer is a gate."""
    return next((each for each in FAMILIES if each.adapter.recognizes(layer, ancestors)), None)
