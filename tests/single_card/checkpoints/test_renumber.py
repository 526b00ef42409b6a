"""What `paddle-qb renumber` does to each tensor of small files, and what it refuses."""

import json
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber
from tests.support.checkpoints import (
    BLOCK,
    EXPERTS,
    HIDDEN,
    ONE_LAYER,
    ORDER,
    QWEN,
    RNG,
    block,
    configured,
    recorded,
    refusal,
    renumbered,
    shuffled,
    values,
)

GATE = f"{BLOCK}.gate.weight"
HUB = {"format": "pt"}
# Each tensor's shape and its axis of experts. In a name, {} is an expert's number.
STORED = {
    "DeepSeek in FP8": (
        "deepseek_v3",
        {
            "experts.{}.up_proj.weight": ((4, HIDDEN), None),
            "experts.{}.up_proj.weight_scale_inv": ((), None),
            "shared_experts.up_proj.weight": ((8, HIDDEN), None),
            "gate.weight": ((8, HIDDEN), 0),
            "gate.weight_scale_inv": ((1, 8), None),
            "gate.e_score_correction_bias": ((8,), 0),
        },
    ),
    "Qwen in Paddle's layout": (
        "qwen2_moe",
        {
            "experts.gate_up_proj": ((8, HIDDEN, 8), 0),
            "shared_expert_gate.weight": ((HIDDEN, 1), None),
            "gate.weight": ((HIDDEN, 8), 1),
        },
    ),
    "GPT-OSS in MXFP4": (
        "gpt_oss",
        {
            "experts.down_proj_blocks": ((8, HIDDEN, 2, 16), 0),
            "experts.down_proj_scales": ((8, HIDDEN, 2), 0),
            "experts.down_proj_bias": ((8, HIDDEN), 0),
            "experts.down_proj_input_scale": ((), None),
            "router.weight": ((8, HIDDEN), 0),
            "router.bias": ((8,), 0),
        },
    ),
    "Step with a scale for each expert's input": (
        "step3p5",
        {
            "up_proj.weight": ((8, 4, HIDDEN), 0),
            "up_proj.weight_scale": ((8, 4, 1), 0),
            "up_proj.weight_scale_2": ((8,), 0),
            "up_proj.input_scale": ((8,), 0),
            "gate.weight": ((8, HIDDEN), 0),
            "router_bias": ((8,), 0),
        },
    ),
    "a gate with as many scales in a row as it has rows": (
        "qwen3_moe",
        {
            "experts.{}.up_proj.weight_packed": ((4, 8), None),
            "gate.weight_packed": ((8, 8), 0),
            "gate.weight_scale": ((8, 8), 0),
            "gate.weight_g_idx": ((8,), None),
            "gate.weight_shape": ((2,), None),
        },
    ),
    "PaddleFleet": (
        "glm4_moe",
        {
            "grouped_gemm_experts.weight1": ((8, HIDDEN, 2, 4), 0),
            "grouped_gemm_experts.weight2": ((8, 4, HIDDEN), 0),
            "grouped_gemm_experts.weight2_lora_B": ((8, 2, HIDDEN), 0),
            "fc1_latent_proj.weight": ((HIDDEN, 8), None),
            "gate.weight": ((8, HIDDEN), 0),
            "gate.weight_1": ((8, HIDDEN), 0),
            "gate.e_score_correction_bias": ((1, 8), 1),
            "gate.routed_scaling_factor_param": ((8,), 0),
            "gate.qb_histogram": ((8, 8), 0),
            "gate.qb_bin_min": ((), None),
        },
    ),
}


@pytest.mark.parametrize("family", STORED)
def test_all_that_goes_by_expert_is_permuted_and_nothing_else(family, tmp_path):
    model_type, stored = STORED[family]
    config = {"model_type": model_type, "n_group": 1}
    tensors = {"lm_head.weight": values(8, HIDDEN)}
    expected = dict(tensors)
    for own, (shape, axis) in stored.items():
        name = f"{BLOCK}.{own}"
        if "{}" in name:
            tensors |= {name.format(n): values(*shape) for n in range(EXPERTS)}
            expected |= {name.format(n): tensors[name.format(old)] for n, old in enumerate(ORDER)}
            continue
        expected[name] = tensors[name] = values(*shape)
        if axis is not None:
            by_expert = np.split(tensors[name], EXPERTS, axis)
            expected[name] = np.concatenate([by_expert[old] for old in ORDER], axis)
    np.testing.assert_equal(renumbered(tmp_path, tensors, config=config), expected)


def test_fp8_experts_move_between_shards_bit_for_bit(tmp_path):
    source, weight_map = configured(tmp_path / "source"), {}
    tensors = {name: each.astype(ml_dtypes.float8_e4m3fn) for name, each in block().items()}
    tensors[f"{BLOCK}.gate.weight"] = values(EXPERTS, HIDDEN, dtype=ml_dtypes.bfloat16)
    for shard in range(3):
        part = dict(list(tensors.items())[shard::3])
        save_file(part, source / f"model-{shard}.safetensors")
        weight_map |= dict.fromkeys(part, f"model-{shard}.safetensors")
    index = source / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    renumber(index, tmp_path / "placed", ONE_LAYER)
    for new, old in enumerate(ORDER):
        name = f"{BLOCK}.experts.{new}.w1.weight"
        found = dict(deserialize((tmp_path / "placed" / weight_map[name]).read_bytes()))[name]
        assert found["dtype"] == "F8_E4M3"
        assert found["data"] == tensors[f"{BLOCK}.experts.{old}.w1.weight"].tobytes()
    (source / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors does not exist"):
        renumber(source, tmp_path / "other", ONE_LAYER)


def test_packed_fp4_stacks_are_permuted(tmp_path):
    gate, stack = values(EXPERTS, HIDDEN), RNG.integers(256, size=(EXPERTS, 6), dtype="u1")
    header = {
        "mlp.experts.down_proj": {"dtype": "F4", "shape": [8, 3, 4], "data_offsets": [0, 48]},
        "mlp.gate.weight": {"dtype": "F32", "shape": [8, 12], "data_offsets": [48, 432]},
    }
    head = len(text := json.dumps(header).encode()).to_bytes(8, "little") + text
    (configured(tmp_path) / "model.safetensors").write_bytes(
        head + stack.tobytes() + gate.tobytes()
    )
    renumber(tmp_path / "model.safetensors", tmp_path / "placed", ONE_LAYER)
    expected = head + stack[ORDER].tobytes() + gate[ORDER].tobytes()
    assert (tmp_path / "placed" / "model.safetensors").read_bytes() == expected


def test_a_hash_layer_sends_each_token_to_the_same_experts(tmp_path):
    name = f"{BLOCK}.gate.tid2eid"
    table = RNG.integers(EXPERTS, size=(20, 2), dtype="i4")
    found = renumbered(tmp_path, block() | {name: table})
    np.testing.assert_equal(ORDER[found[name]], table)


def test_zero_experts_keep_their_numbers(tmp_path):
    config, router = {"architectures": ["LongcatFlashForCausalLM"]}, f"{BLOCK}.router"
    tensors = block() | {f"{router}.e_score_correction_bias": values(12)}
    del tensors[GATE]
    tensors[f"{router}.classifier.weight"] = values(12, 10)
    assert "zero experts are on no rank" in refusal(tmp_path, tensors, shuffled(1, 12), config)
    found = renumbered(tmp_path, tensors, config=config)
    for name in (f"{router}.classifier.weight", f"{router}.e_score_correction_bias"):
        np.testing.assert_equal(found[name], tensors[name][[*ORDER, 8, 9, 10, 11]])


@pytest.mark.parametrize(
    ("model_type", "metadata", "told", "axis"),
    [
        ("glm4_moe", None, None, 0),
        ("ernie4_5_moe", HUB, None, 0),
        ("ernie4_5_moe", HUB, 0, 0),
        ("ernie4_5_moe", {"format": "np"}, None, 1),
        ("qwen3_moe", None, 0, 0),
        ("qwen3_moe", None, 1, 1),
    ],
)
def test_a_square_gate_is_permuted_along_its_experts(model_type, metadata, told, axis, tmp_path):
    tensors, config = block(gate=(8, 8)), {"model_type": model_type}
    found = renumbered(tmp_path, tensors, config=config, metadata=metadata, gate_axis=told)
    np.testing.assert_equal(found[GATE], tensors[GATE].take(ORDER, axis))


@pytest.mark.parametrize("experts", ["down_proj", "0.down_proj.weight"])
def test_a_square_gates_axis_is_not_guessed_from_its_experts(experts, tmp_path):
    tensors = {GATE: values(8, 8)} | (
        {f"{BLOCK}.experts.down_proj": values(8, 4, 8)}
        if experts == "down_proj"
        else {f"{BLOCK}.experts.{n}.down_proj.weight": values(8, 4) for n in range(8)}
    )
    assert "is square" in refusal(tmp_path, tensors, config={"model_type": "ernie4_5_moe"})


@pytest.mark.parametrize("shape", [(8, 8), (8, HIDDEN)])
def test_a_gate_axis_that_the_file_contradicts_is_refused(shape, tmp_path):
    assert "contradicts" in refusal(tmp_path, block(gate=shape), metadata=HUB, gate_axis=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mystery": values(8)}, "mlp.mystery [8] in model.safetensors is not part"),
        ({"gate.temperature": values()}, "--keep model.layers.0.mlp.gate.temperature"),
        ({"expert_norm.weight": values(8, HIDDEN)}, "expert_norm.weight [8, 12]"),
        ({"self_attn.weight": values(8, HIDDEN)}, "self_attn.weight [8, 12]"),
        ({"experts.mix": values(8, 3)}, "experts.mix [8, 3]"),
        ({"experts.down_proj.pre_quant_scale": values(8)}, "pre_quant_scale [8]"),
        ({"experts.down_proj": values(16, 4)}, "not hold 8 experts along its first axis"),
        ({"experts.down_proj": values(4, 3, 2)}, "save it as flex_checkpoint"),
        ({"gate.bias": values(6)}, "a value for each of 8 experts"),
        ({"gate.weight_scale_inv": values(2, 3)}, "scales several experts of its gate together"),
        ({"gate.weight": None, "gate.qweight": values(2, 8)}, "packs several experts"),
        ({"experts.3.w1.weight": None}, "no such tensor for expert 3"),
        ({"experts.999999999.w1.weight": values(4, HIDDEN)}, "not fit the number of experts"),
        ({"experts.3.w1.weight": values(4, HIDDEN, dtype="f2")}, "differ in shape, in dtype"),
        ({"gate.weight": None}, "experts but no gate"),
        ({f"experts.{n}.w1.weight": None for n in range(8)}, "a gate but no experts"),
        ({"gate.tid2eid": np.full((4, 2), 8)}, "not numbers of 8 experts"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, cause, tmp_path):
    tensors = block() | {f"{BLOCK}.{name}": each for name, each in change.items()}
    assert cause in refusal(tmp_path, {n: t for n, t in tensors.items() if t is not None})


@pytest.mark.parametrize(
    "name", [f"{BLOCK}.mystery", "model.layers.0.expert_scale", f"{BLOCK}.a[1]'; echo b"]
)
def test_an_unknown_tensor_is_kept_by_the_option_that_the_refusal_prints(name, tmp_path):
    tensors = block() | {name: values(8)}
    (pattern,) = shlex.split(refusal(tmp_path, tensors).partition("--keep")[2])
    np.testing.assert_equal(renumbered(tmp_path, tensors, keep=[pattern])[name], tensors[name])


def test_unknown_lists_and_stacks_follow_their_experts_on_request(tmp_path):
    tensors = block() | {f"{BLOCK}.gains.{n}.weight": values(2) for n in range(8)}
    tensors[f"{BLOCK}.scale"] = values(8)
    found = renumbered(tmp_path, tensors, by_expert=["gains", "scale"])
    np.testing.assert_equal(found[f"{BLOCK}.scale"], tensors[f"{BLOCK}.scale"][ORDER])
    np.testing.assert_equal(found[f"{BLOCK}.gains.0.weight"], tensors[f"{BLOCK}.gains.5.weight"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "has no config.json, so renumbering could change the model. Give the model's"),
        ({}, "has no model_type in its config"),
        ({"model_type": "newcomer"}, "'newcomer', whose layout is not known"),
        (QWEN | {"moe_router_num_groups": 4}, "'moe_router_num_groups' in"),
        (QWEN | {"router_config": {"device_groups": 2}}, "'device_groups' in"),
        (QWEN | {"n_routed_experts": 10**11}, "100,000,000,000 experts; the limit is 65,536"),
    ],
)
def test_a_model_that_is_not_known_is_refused_with_a_way_out(config, cause, tmp_path):
    assert cause in refusal(tmp_path, block(), config=config)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (QWEN | {"moe_router_num_groups": 4}, {"num_groups": 1}),
        (QWEN | {"n_group": 4, "topk_group": 4, "num_beam_groups": 2}, {}),
        ({"model_type": "nemotron_h", "n_groups": 4, "n_group": 1}, {}),
        ({"model_type": "deepseek_v3", "n_group": None}, {}),
        ({"model_type": "step3p5", "num_attention_groups": 8}, {}),
        ({"model_type": "wrapper", "text_config": {"model_type": "qwen3_moe_text"}}, {}),
        (None, {"model": recorded()}),
    ],
)
def test_a_known_model_without_groups_takes_any_order(config, options, tmp_path):
    tensors = block()
    found = renumbered(tmp_path, tensors, config=config, **options)
    np.testing.assert_equal(found[GATE], tensors[GATE][ORDER])


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (QWEN | {"n_group": 4, "topk_group": 2}, {}, "splits the 4 expert groups"),
        (QWEN | {"num_expert_group": "4"}, {}, "num_groups=4"),
        ({"model_type": "ernie", "moe_group_experts": True, "moe_k": 2}, {}, "num_groups=2"),
        (None, {"model": recorded(num_groups=4)}, "splits the 4"),
        (QWEN, {"model": recorded(num_groups=4)}, "splits the 4"),
        (QWEN, {"num_groups": 4}, "splits the 4"),
        (QWEN | {"n_group": 4, "topk_group": 2}, {"num_groups": 1}, "has 4 expert groups, not 1"),
        (QWEN, {"num_groups": 3}, "are not 3 groups"),
        (QWEN, {"num_groups": 0}, "at least 1"),
    ],
)
def test_a_placements_groups_are_never_taken_on_trust(config, options, cause, tmp_path):
    assert cause in refusal(tmp_path, block(), config=config, **options)


def test_groups_that_a_config_leaves_to_its_class_stay_whole(tmp_path):
    tensors, config = block(experts=16, gate=(16, HIDDEN)), {"model_type": "kimi_k2"}
    assert "splits the 8" in refusal(tmp_path, tensors, shuffled(1, 16), config)


@pytest.mark.parametrize(
    ("placement", "cause"),
    [
        (Placement([[0, 1, 2, 3, 4, 4, 5, 6, 7, 0]], ranks=2), "spare slots"),
        (shuffled(1, experts=16), "has 8 experts, not 16"),
        (shuffled(2), "2 MoE layers (layers.0 to layers.1) were given"),
        (shuffled(["model.layers.7.mlp.gate"]), "do not match"),
    ],
)
def test_a_placement_that_does_not_fit_is_refused(placement, cause, tmp_path):
    assert cause in refusal(tmp_path, block(), placement)


def test_it_needs_no_paddle():
    code = "import sys, paddle_qb.placement.renumber\n"
    code += "sys.exit(not {'paddle', 'torch'}.isdisjoint(sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
