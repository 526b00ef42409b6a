"""The table of layouts: for each `model_type`, what its MoE blocks hold and how it routes.

`tools/prove_layouts.py` renumbers a tiny model of each row, and compares its stock class's logits.
A row lists every form in which the model is stored: on the hub, and by each framework.
"""

from dataclasses import dataclass, replace

from paddle_qb.checkpoints.roles import Parts, Role


@dataclass(frozen=True)
class Layout:
    """
    Attributes:
        parts: the modules and tensors of an MoE block, by their names within it.
        has_bias: whether every gate needs a routing bias.
        bias_switch: the setting of the config that overrides `has_bias`.
        groups: the expert groups, and how many a token may use, if the config leaves them out.
        hub_axis, memory_axis: the gate's axis of experts in the hub's files and in Paddle's own.
            They matter only for a square gate. None if the family's classes differ in it.
        has_ordered_groups: the groups' order affects the weights, so no group may move.
        has_two_kinds: text experts come first and vision experts second, each kind with a gate.
        has_zero_experts: the gate's last outputs choose experts that compute nothing.
    """

    parts: Parts
    has_bias: bool = False
    bias_switch: str | None = None
    groups: tuple[int, int] = (1, 1)
    hub_axis: int = 0
    memory_axis: int | None = None
    has_ordered_groups: bool = False
    has_two_kinds: bool = False
    has_zero_experts: bool = False

    def with_parts(self, role: Role, *names: str) -> "Layout":
        return replace(self, parts={**self.parts, **dict.fromkeys(names, role)})

    def with_bias(self, *names: str, switch: str | None = None) -> "Layout":
        return replace(self.with_parts(Role.BIAS, *names), has_bias=True, bias_switch=switch)


_EXPERTS = (
    Layout({"experts": Role.LISTED})
    .with_parts(Role.STACKED, "experts.gate_up_proj", "experts.up_gate_proj", "experts.down_proj")
    .with_parts(Role.SHARED, "shared_experts", "shared_expert", "shared_expert_gate")
)
_GATE = _EXPERTS.with_parts(Role.GATE, "gate")
_ROUTER = _EXPERTS.with_parts(Role.GATE, "router")
_BIAS = "e_score_correction_bias"
_BIASED = _GATE.with_bias(f"gate.{_BIAS}")

# PaddleFleet builds one block for all its families. `topk_method` decides whether it has a bias.
FLEET = (
    replace(_GATE, memory_axis=0)
    .with_parts(Role.GATE, "gate.weight_1")
    .with_parts(Role.BIAS, f"gate.{_BIAS}")
    .with_parts(Role.BY_EXPERT, "gate.routed_scaling_factor_param", "gate.expert_usage")
    .with_parts(Role.HASH_TABLE, "gate.tid2eid")
    .with_parts(Role.STACKED, "grouped_gemm_experts.weight1", "grouped_gemm_experts.weight2")
    .with_parts(Role.STACKED, "gate.qb_histogram")
    .with_parts(Role.SHARED, "fc1_latent_proj", "fc2_latent_proj")
    .with_parts(Role.SHARED, "gate.qb_bin_min", "gate.qb_bin_max")
)
_FLEET_BIASED = FLEET.with_bias()
_QWEN = replace(FLEET, memory_axis=None)
_ERNIE = replace(_GATE, memory_axis=1, has_ordered_groups=True).with_bias(
    f"moe_statics.{_BIAS}", f"gate.moe_statics.{_BIAS}", switch="moe_use_aux_free"
)
_ERNIE_VL = replace(_ERNIE, hub_axis=1, has_two_kinds=True).with_parts(Role.GATE, "gate.weight_1")
_GRANITE = _ROUTER.with_parts(Role.GATE, "router.layer").with_parts(
    Role.STACKED, "input_linear", "output_linear"
)
_STEP = _BIASED.with_bias("router_bias").with_parts(
    Role.STACKED, "gate_proj", "up_proj", "down_proj"
)
# On the hub, the block is the whole layer.
_GEMMA = (
    FLEET.with_parts(Role.GATE, "router.proj")
    .with_parts(Role.BY_EXPERT, "router.per_expert_scale")
    .with_parts(Role.SHARED, "router.scale", "self_attn", "mlp", "layer_scalar", "input_layernorm")
    .with_parts(Role.SHARED, "pre_feedforward_layernorm", "pre_feedforward_layernorm_2")
    .with_parts(Role.SHARED, *(f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")))
    .with_parts(Role.SHARED, "post_attention_layernorm", "post_per_layer_input_norm")
    .with_parts(Role.SHARED, "per_layer_input_gate", "per_layer_projection")
    .with_parts(Role.SHARED, "post_shared_expert_layernorm", "post_moe_layernorm")
    .with_parts(Role.SHARED, "gate.router_input_scale")
)

LAYOUTS: dict[str, Layout] = {
    # The families of PaddleFormers and PaddleFleet.
    "deepseek_v3": replace(_FLEET_BIASED, groups=(8, 4), memory_axis=1),
    "deepseek_v32": replace(_FLEET_BIASED, groups=(8, 4)),
    "deepseek_v4": FLEET.with_bias("gate.bias"),
    "ernie": replace(_ERNIE, has_bias=False),
    "ernie4_5_moe": _ERNIE,
    "ernie4_5_moe_vl": _ERNIE_VL,
    "ernie4_5_vl_moe": _ERNIE_VL,
    "gemma4": _GEMMA,
    "gemma4_moe": _GEMMA,
    "glm4_moe": _FLEET_BIASED,
    "glm4v_moe": _FLEET_BIASED,
    "glm_moe_dsa": _FLEET_BIASED,
    "gpt_oss": replace(_ROUTER, memory_axis=0),
    "kimi_k2": replace(_FLEET_BIASED, groups=(8, 4)),
    "kimi_linear": _FLEET_BIASED.with_parts(  # also the language model of Kimi-K3
        Role.SHARED, "routed_expert_down_proj", "routed_expert_norm", "routed_expert_up_proj"
    ),
    "minimax_m2": FLEET.with_bias(_BIAS),
    "qwen2_moe": _QWEN,
    "qwen3_5": FLEET,
    "qwen3_5_moe": FLEET,
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN,
    "qwen3_vl_moe": _QWEN,
    # Other open models.
    "afmoe": _EXPERTS.with_parts(Role.GATE, "router.gate").with_bias("expert_bias"),
    "aria": _ROUTER.with_parts(Role.STACKED, "experts.fc1", "experts.fc2"),
    "axk1": replace(_BIASED, groups=(8, 4)).with_parts(Role.SHARED, "post_mlp_layernorm"),
    "axk2": _BIASED,
    "bailing_hybrid": replace(_BIASED, groups=(8, 4)).with_bias("gate.expert_bias"),
    "beam": replace(_BIASED, groups=(8, 4)),
    "cohere2_moe": _GATE,
    "dbrx": Layout({"router.layer": Role.GATE}).with_parts(
        Role.FOLDED, "experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"
    ),
    "deepseek_v2": _GATE,
    "dots1": _BIASED,
    "exaone_moe": _BIASED.with_bias(_BIAS),
    "flex_olmo": _GATE,
    "flint": _GATE,
    "glm4_moe_lite": _BIASED,
    "glm5_next": _BIASED,
    "granitemoe": _GRANITE,
    "granitemoe_swa": _ROUTER,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
    "hunyuan_v1_moe": _EXPERTS.with_parts(Role.GATE, "gate.wg").with_parts(
        Role.SHARED, "shared_mlp"
    ),
    "hy_v3": _GATE.with_parts(Role.GATE, "router.gate")
    .with_bias("expert_bias", _BIAS)
    .with_parts(Role.SHARED, "shared_mlp"),
    "hy_v4": _BIASED,
    "hy_v4_vl": _BIASED,
    "jamba": _ROUTER,
    "laguna": _BIASED.with_bias(f"experts.{_BIAS}"),
    "lfm2_moe": _GATE.with_bias("expert_bias", switch="use_expert_bias"),
    "llama4": _ROUTER,
    "longcat_flash": replace(_EXPERTS, has_zero_experts=True)
    .with_parts(Role.GATE, "router.classifier")
    .with_bias(f"router.{_BIAS}"),
    "mellum": _GATE,
    "mimo_v2_flash": _BIASED,
    "minicpm5_moe": _BIASED,
    "minimax": _GATE,
    "minimax_m3_vl": _BIASED.with_bias(_BIAS),
    "mistral4": _GATE,
    "mixtral": _GATE,
    "nemotron_h": _BIASED.with_parts(Role.STACKED, "experts.up_proj").with_parts(
        Role.SHARED, "fc1_latent_proj", "fc2_latent_proj"
    ),
    "olmoe": _GATE,
    "phimoe": _GATE.with_parts(Role.GATE, "router"),
    "qwen4_moe": _GATE,
    "solar_open": _BIASED,
    "step3p5": _STEP,
    "step3p7": _STEP,
}

# The layout for a model that is not in the table. Its copy must then be verified. A gate's plain
# `bias` moves with its experts, whether it is a routing bias or not.
ANY = Layout(
    {
        name: role
        for layout in LAYOUTS.values()
        for name, role in layout.parts.items()
        if name != "gate.bias"
    }
)
