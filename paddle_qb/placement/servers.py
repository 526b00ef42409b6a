"""The servers that load a map: for which models, and how they share tokens among copies."""

from paddle_qb.placement.dispatch import ByRankDispatch, EvenDispatch, NearestDispatch
from paddle_qb.placement.shape import Shape, whole_number

SGLANG, VLLM_ASCEND, TENSORRT_LLM = SERVERS = ("sglang", "vllm-ascend", "tensorrt-llm")
RANKS_PER_NODE = 8

# The class of each `model_type`. `tools/check_maps.py` compares this with the servers' source.
_IN_BOTH = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "nemotron_h": "NemotronHForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
}
# vllm-ascend reads its map in the layer that all its MoE models share.
MODELS = {
    SGLANG: _IN_BOTH
    | {
        "bailing_moe": "BailingMoeV2ForCausalLM",
        "deepseek_v2": "DeepseekV2ForCausalLM",
        "exaone_moe": "ExaoneMoeForCausalLM",
        "glm4_moe": "Glm4MoeForCausalLM",
        "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
        "longcat_flash": "LongcatFlashForCausalLM",
        "mimo_v2_flash": "MiMoV2FlashForCausalLM",
        "minimax_m2": "MiniMaxM2ForCausalLM",
        "qwen3_next": "Qwen3NextForCausalLM",
        "step3p5": "Step3p5ForCausalLM",
    },
    TENSORRT_LLM: _IN_BOTH
    | {"llama4": "Llama4ForConditionalGeneration", "mixtral": "MixtralForCausalLM"},
}


def require_server(server: str) -> None:
    if server == "fastdeploy":
        raise ValueError("FastDeploy loads no map: give it a checkpoint from `paddle-qb renumber`")
    if server not in SERVERS:
        raise ValueError(f"the server must be one of {', '.join(SERVERS)}, not {server!r}")


def require_model(server: str, model_type: str) -> None:
    """Refuse other models, whose map a server may silently ignore. An empty type passes."""
    if model_type and server in MODELS and model_type not in MODELS[server]:
        raise ValueError(
            f"{server} takes no map for a model of type {model_type!r}. Leave out --format, and "
            "serve the checkpoint that `paddle-qb renumber` writes. If your release of the server "
            "does take one, give --unlisted-model"
        )


def dispatch_for(
    experts: int,
    ranks: int,
    spare: int,
    num_groups: int,
    ranks_per_node: int | None,
    server: str | None = None,
    tensor_parallel: int = 1,
) -> EvenDispatch:
    """The shape of a placement, with the rule of its server. Without one, copies take turns."""
    if server is not None:
        require_server(server)
    shape = Shape(experts, ranks, spare, num_groups, ranks_per_node)
    if ranks_per_node is None and (server or (num_groups > 1 and experts % ranks)):
        # If groups cannot be runs of slots, each is kept on as few ranks as possible.
        shape = Shape(experts, ranks, spare, num_groups, RANKS_PER_NODE if server else 1)
    if server == SGLANG and shape.slots > experts:
        if ranks % shape.node_size:
            raise ValueError(
                f"SGLang's nodes are of one size, and {ranks} ranks do not fill nodes of "
                f"{shape.node_size}: give the ranks per node"
            )
        return NearestDispatch(shape)
    if server == VLLM_ASCEND:
        if ranks % whole_number("tensor_parallel", tensor_parallel, least=1):
            raise ValueError(f"{ranks} ranks do not divide into TP groups of {tensor_parallel}")
        return ByRankDispatch(shape, tensor_parallel)
    return EvenDispatch(shape)
