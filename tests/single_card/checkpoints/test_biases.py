"""What `paddle-qb doctor CHECKPOINT` finds."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_qb.checkpoints.biases import inspect_checkpoint

BIAS = np.linspace(-0.1, 0.1, 8, dtype=np.float32)
GATE = np.ones((8, 4), np.float32)


def layer(number, bias=BIAS):
    tensors = {f"model.layers.{number}.mlp.gate.weight": GATE}
    if bias is not None:
        tensors[f"model.layers.{number}.mlp.gate.e_score_correction_bias"] = bias
    return tensors


def saved(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name)
    return folder / name


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_each_fault_is_named_with_its_layer(tmp_path):
    tensors = layer(0) | layer(1, None) | layer(2, np.zeros_like(BIAS))
    tensors |= layer(3, np.where(BIAS > 0.09, np.inf, BIAS)) | layer(4, BIAS.astype(np.float16))
    tensors |= layer(10, (BIAS * np.nan).astype(ml_dtypes.bfloat16)) | layer(11, np.arange(8))
    lines, is_well = inspect_checkpoint(saved(tmp_path, tensors))
    expected = [
        ("layers.1.", "missing"),
        ("layers.2.", "all zero"),
        ("layers.3.", "1 of 8 values are not finite"),
        ("layers.4.", "16 bits (F16)"),
        ("layers.10.", "8 of 8 values are not finite; stored in 16 bits (BF16)"),
        ("layers.11.", "I64"),
        ("1 of 7", "fit to serve"),
    ]
    assert not is_well
    for line, (where, fault) in zip(lines, expected, strict=True):
        assert where in line and fault in line


@pytest.mark.parametrize(
    "names",
    [
        ("layers.0.ffn.gate.weight", "layers.0.ffn.gate.bias"),
        ("0.block_sparse_moe.gate.weight", "0.block_sparse_moe.e_score_correction_bias"),
        ("layers.0.mlp.gate.weight", "layers.0.mlp.moe_statics.e_score_correction_bias"),
        ("blocks.0.moe.router.gate.weight", "blocks.0.moe.router.balancer.bias"),
    ],
)
def test_other_families_names_are_known_and_hash_layers_need_no_bias(names, tmp_path):
    tensors = {names[0]: GATE, names[1]: BIAS, "9.mlp.gate_proj.weight": GATE}
    tensors |= {"8.mlp.gate.weight": GATE, "8.mlp.gate.tid2eid": np.zeros((4, 2), np.int64)}
    lines, is_well = inspect_checkpoint(saved(tmp_path, tensors))
    assert (lines, is_well) == (["1 of 1 routing biases are fit to serve"], True)


def configured(folder, **settings):
    (folder / "config.json").write_text(json.dumps(settings))


def blocks(block, gate, bias=None, experts="experts.{}.w1.weight", biased=(0, 1, 2)):
    tensors = {}
    for number in range(3):
        prefix = f"model.layers.{number}.{block}"
        tensors[f"{prefix}.{gate}"] = GATE
        if bias and number in biased:
            tensors[f"{prefix}.{bias}"] = BIAS
        if experts and "{}" in experts:
            tensors |= {f"{prefix}.{experts.format(n)}": np.ones((4, 6), "f4") for n in range(8)}
        elif experts:
            tensors[f"{prefix}.{experts}"] = np.ones((8, 4, 6), "f4")
    return tensors


@pytest.mark.parametrize("experts", ["experts.{}.w1.weight", "experts.w1", "input.weight", None])
@pytest.mark.parametrize(
    "names",
    [
        ("mixer", "gate.weight", "gate.e_score_correction_bias"),
        ("feed_forward", "gate.weight", "expert_bias"),
        ("mlp", "router.gate.weight", "expert_bias"),
        ("mlp", "router.classifier.weight", "router.e_score_correction_bias"),
        ("moe", "gate.weight", "router_bias"),
    ],
)
def test_a_missing_bias_is_noticed_whatever_the_block_is_called(names, experts, tmp_path):
    whole = inspect_checkpoint(saved(tmp_path, blocks(*names, experts)))
    assert whole == (["3 of 3 routing biases are fit to serve"], True)
    lines, is_well = inspect_checkpoint(saved(tmp_path, blocks(*names, experts, biased=(0, 2))))
    assert lines[0] == f"model.layers.1.{names[0]}: the gate's bias is missing" and not is_well


def test_a_gate_of_any_name_is_found_beside_its_experts(tmp_path):
    saved(tmp_path, blocks("ffn", "chooser.weight", "expert_bias", biased=(0, 1)))
    assert inspect_checkpoint(tmp_path)[0][-1].startswith("2 of 3")


def test_a_dense_layers_gate_is_no_router(tmp_path):
    dense = {"model.layers.9.mlp.gate.weight": np.ones((16, 4), "f4")}
    saved(tmp_path, layer(0) | dense | {"model.layers.0.attention.gate.weight": GATE})
    configured(tmp_path, n_routed_experts=8)
    assert inspect_checkpoint(tmp_path) == (["1 of 1 routing biases are fit to serve"], True)


@pytest.mark.parametrize(
    "tensors",
    [
        blocks("mlp", "gate.weight"),
        blocks("block_sparse_moe", "router.layer.weight", experts="input_linear.weight"),
        blocks("mlp", "router.weight", "router.bias", "experts.down_proj"),
    ],
    ids=["Qwen3", "Granite", "GPT-OSS"],
)
def test_only_the_config_makes_a_model_without_biases_a_fault(tensors, tmp_path):
    saved(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"3 MoE gates.*--config"):
        inspect_checkpoint(tmp_path)
    configured(tmp_path, num_local_experts=8)
    (line,), is_well = inspect_checkpoint(tmp_path)
    assert "3 MoE gates" in line and "needs none" in line and is_well


@pytest.mark.parametrize(
    "settings",
    [
        {"topk_method": "noaux_tc"},
        {"moe_use_aux_free": True},
        {"model_type": "deepseek_v3"},
        {"text_config": {"topk_method": "quantile_balancing"}},
    ],
)
def test_biases_that_the_config_promises_must_be_there(settings, tmp_path):
    saved(tmp_path, blocks("mlp", "gate.weight"))
    configured(tmp_path, **settings)
    lines, is_well = inspect_checkpoint(tmp_path)
    assert lines[-1].startswith("0 of 3") and not is_well


def test_a_zero_row_and_a_wrong_length_are_faults(tmp_path):
    tensors = layer(0, np.stack([BIAS, 0 * BIAS])) | layer(1, BIAS[:6])
    lines, is_well = inspect_checkpoint(saved(tmp_path, tensors))
    assert "row 1 (vision) is all zero" in lines[0] and not is_well
    assert "6 values are not one for each expert" in lines[1]


GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("bias", "settings", "warning"),
    [
        (BIAS.astype(ml_dtypes.bfloat16).astype("f4"), {}, "may have rounded it"),
        (BIAS, {"model_type": "kimi_k2"}, "exports the bias of kimi_k2 as bfloat16"),
        (BIAS, GROUPS, "score + bias can be negative"),
        (BIAS + 1, GROUPS | {"scoring_func": "tanh"}, "tanh scores can be negative"),
        (BIAS[[0, 4, 1, 5, 2, 6, 3, 7]], GROUPS, None),
        (BIAS, GROUPS | {"topk_group": 4}, None),
    ],
)
def test_what_may_reroute_tokens_elsewhere_is_a_warning(bias, settings, warning, tmp_path):
    saved(tmp_path, layer(0, bias))
    configured(tmp_path, **settings)
    (*warnings, _), is_well = inspect_checkpoint(tmp_path)
    assert [warning in line for line in warnings] == [True] * bool(warning) and is_well


def test_a_checkpoint_without_routers_is_not_called_well(tmp_path):
    lines, is_well = inspect_checkpoint(saved(tmp_path, {"lm_head.weight": GATE}))
    assert "no routing bias" in lines[0] and not is_well


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sharded_checkpoint_is_read_by_its_index_or_its_folder(encoding, tmp_path):
    weight_map = {}
    for shard, (name, tensor) in enumerate(layer(0).items()):  # a gate and its bias are parted
        weight_map[name] = saved(tmp_path, {name: tensor}, f"model-{shard}.safetensors").name
    saved(tmp_path, layer(5, None), "master_weights.safetensors")
    assert inspect_checkpoint(tmp_path)[1]
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}), encoding)
    assert inspect_checkpoint(index)[1] and inspect_checkpoint(tmp_path)[1]
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors does not exist"):
        inspect_checkpoint(tmp_path)


def test_weights_are_not_read(tmp_path):
    terabyte = 1 << 40
    header = {
        "a.gate.expert_bias": {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]},
        "huge": {"dtype": "U8", "shape": [terabyte], "data_offsets": [32, 32 + terabyte]},
    }
    file = tmp_path / "model.safetensors"
    os.truncate(file, file.write_bytes(with_header(header, BIAS.tobytes())) + terabyte)
    try:
        assert inspect_checkpoint(file)[1]
    finally:
        file.unlink()


def entry(**changes):
    return {"expert_bias": {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]} | changes}


BROKEN = {
    "empty": (b"", "not a safetensors file"),
    "huge header": (b"\xff" * 64, "not a safetensors file"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "cut header": (with_header(entry())[:20], "ends inside its header"),
    "cut data": (with_header(entry(), bytes(31)), "cut short"),
    "deep": (with_header(b"[" * 100_000), "invalid JSON"),
    "not UTF-8": (with_header(b'{"\xff": 1}'), "UTF-8"),
    "list": (with_header([]), "malformed"),
    "offsets": (with_header(entry(data_offsets=[-8, 24]), bytes(32)), "malformed"),
    "shape": (with_header(entry(shape=["8"]), bytes(32)), "malformed"),
    "other size": (with_header(entry(shape=[9]), bytes(32)), "invalid shape"),
    "huge shape": (with_header(entry(shape=[1 << 50]), bytes(32)), "invalid shape"),
    "trailing bytes": (with_header(entry(), bytes(40)), "longer than its header says"),
    "gap": (with_header(entry(data_offsets=[8, 40]), bytes(40)), "leave a gap"),
    "new dtype": (with_header(entry(dtype="F9"), bytes(32)), "dtype that the installed"),
    "metadata": (with_header(entry() | {"__metadata__": {"step": 3}}, bytes(32)), "not a string"),
    "no values": (with_header(entry(shape=[0], data_offsets=[0, 0])), "is no bias"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_file_is_refused_with_the_cause(kind, tmp_path):
    content, cause = BROKEN[kind]
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        inspect_checkpoint(tmp_path)


@pytest.mark.parametrize("weight_map", [None, {"a": "../other.safetensors"}, {"a": 1}])
def test_a_broken_index_is_refused(weight_map, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=r"index\.json"):
        inspect_checkpoint(tmp_path)


def test_an_empty_folder_and_a_pipe_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.safetensors"):
        inspect_checkpoint(tmp_path)
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is not a file"):
        inspect_checkpoint(tmp_path)


def test_a_name_cannot_steer_the_terminal(tmp_path):
    lines, _ = inspect_checkpoint(
        saved(tmp_path, layer(0) | {"\x1b[2J.gate.expert_bias": 0 * BIAS})
    )
    assert "all zero" in lines[0] and lines[0].isprintable()


def test_it_needs_no_paddle():
    code = "import sys, paddle_qb.checkpoints.biases; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
