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
from paddle_qb.cli import main

BIAS = np.linspace(-0.1, 0.1, 8, dtype=np.float32)
GATE = np.ones((8, 4), np.float32)


def layer(number, bias=BIAS):
    tensors = {f"model.layers.{number}.mlp.gate.weight": GATE}
    if bias is not None:
        tensors[f"model.layers.{number}.mlp.gate.e_score_correction_bias"] = bias
    return tensors


def saved(folder, tensors, name="model.safetensors"):
    if not (folder / "config.json").exists():
        configured(folder)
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


def configured(folder, model_type="glm4_moe", **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings))


def blocks(block, gate, bias=None, biased=(0, 1, 2)):
    tensors = {}
    for number in range(3):
        prefix = f"model.layers.{number}.{block}"
        tensors[f"{prefix}.{gate}"] = GATE
        if bias and number in biased:
            tensors[f"{prefix}.{bias}"] = BIAS
        tensors |= {f"{prefix}.experts.{n}.w1.weight": np.ones((4, 6), "f4") for n in range(8)}
    return tensors


BIASED = {
    "deepseek_v4": ("ffn", "gate.weight", "gate.bias"),
    "ernie4_5_moe": ("mlp", "gate.weight", "moe_statics.e_score_correction_bias"),
    "hy_v3": ("mlp", "router.gate.weight", "expert_bias"),
    "longcat_flash": ("mlp", "router.classifier.weight", "router.e_score_correction_bias"),
    "minimax_m2": ("block_sparse_moe", "gate.weight", "e_score_correction_bias"),
    "nemotron_h": ("mixer", "gate.weight", "gate.e_score_correction_bias"),
    "glm4_moe": ("mlp", "gate.qweight", "gate.e_score_correction_bias"),
}


@pytest.mark.parametrize("model_type", BIASED)
@pytest.mark.parametrize("biased", [(0, 1, 2), (0, 2), ()])
def test_a_family_that_has_a_bias_needs_one_in_every_layer(model_type, biased, tmp_path):
    configured(tmp_path, model_type)
    (*faults, summary), is_well = inspect_checkpoint(
        saved(tmp_path, blocks(*BIASED[model_type], biased))
    )
    assert summary == f"{len(biased)} of 3 routing biases are fit to serve"
    assert [line.endswith("bias is missing") for line in faults] == [True] * (3 - len(biased))
    assert is_well is (len(biased) == 3)


def test_hash_layers_and_dense_layers_need_no_bias(tmp_path):
    tensors = layer(0) | layer(8, None) | {"model.layers.9.mlp.gate_proj.weight": GATE}
    tensors["model.layers.8.mlp.gate.tid2eid"] = np.zeros((4, 2), np.int64)
    lines, is_well = inspect_checkpoint(saved(tmp_path, tensors))
    assert (lines, is_well) == (["1 of 1 routing biases are fit to serve"], True)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"model_type": "qwen3_moe"}, ("mlp", "gate.weight")),
        ({"model_type": "granitemoe"}, ("block_sparse_moe", "router.layer.weight")),
        ({"model_type": "gpt_oss"}, ("mlp", "router.weight", "router.bias")),
        ({"model_type": "ernie4_5_moe", "moe_use_aux_free": False}, ("mlp", "gate.weight")),
    ],
)
def test_a_family_without_a_bias_needs_none(settings, names, tmp_path):
    configured(tmp_path, **settings)
    (line,), is_well = inspect_checkpoint(saved(tmp_path, blocks(*names)))
    assert "3 MoE gates" in line and "needs none" in line and is_well


@pytest.mark.parametrize(
    ("model_type", "bias", "cause"),
    [
        (None, None, "has no config.json"),
        (None, "gate.e_score_correction_bias", "--config"),
        ("newcomer", None, "'newcomer', whose layout is not known"),
        ("newcomer", "gate.e_score_correction_bias", "'newcomer'"),
        ("qwen3_moe", "gate.offsets", "gate.offsets [8] in model.safetensors is not part"),
    ],
)
def test_what_is_not_known_is_never_called_fit(model_type, bias, cause, tmp_path, capsys):
    save_file(blocks("mlp", "gate.weight", bias), tmp_path / "model.safetensors")
    if model_type:
        configured(tmp_path, model_type)
    assert main(["doctor", str(tmp_path)]) == 2
    said = capsys.readouterr().out
    assert "cannot tell" in said and cause in said
    assert "fit to serve" not in said and "needs none" not in said


def test_a_fault_that_is_found_in_an_unknown_model_stands(tmp_path):
    configured(tmp_path, "newcomer")
    assert main(["doctor", str(saved(tmp_path, layer(0, BIAS * np.nan)))]) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"topk_method": "noaux_tc"},
        {"model_type": "ernie", "moe_use_aux_free": True},
        {"model_type": "deepseek_v3"},
        {"text_config": {"topk_method": "quantile_balancing"}},
    ],
)
def test_biases_that_the_config_promises_must_be_there(settings, tmp_path):
    saved(tmp_path, blocks("mlp", "gate.weight"))
    configured(tmp_path, **{"model_type": "qwen3_moe"} | settings)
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
        (BIAS, {"model_type": "kimi_k2", "n_group": 1}, "exports the bias of kimi_k2 as bfloat16"),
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
    configured(tmp_path)
    terabyte = 1 << 40
    header = {
        "a.gate.e_score_correction_bias": {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]},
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
    "cut header": (with_header(entry())[:20], "invalid header length"),
    "cut data": (with_header(entry(), bytes(31)), "cut short"),
    "deep": (with_header(b"[" * 100_000), "invalid JSON"),
    "not UTF-8": (with_header(b'{"\xff": 1}'), "UTF-8"),
    "list": (with_header([]), "damaged"),
    "offsets": (with_header(entry(data_offsets=[-8, 24]), bytes(32)), "damaged"),
    "shape": (with_header(entry(shape=["8"]), bytes(32)), "damaged"),
    "other size": (with_header(entry(shape=[9]), bytes(32)), "invalid shape"),
    "huge shape": (with_header(entry(shape=[1 << 50]), bytes(32)), "invalid shape"),
    "trailing bytes": (with_header(entry(), bytes(40)), "not fully covered"),
    "gap": (with_header(entry(data_offsets=[8, 40]), bytes(40)), "invalid offset"),
    "new dtype": (with_header(entry(dtype="F9"), bytes(32)), "installed safetensors package.*F9"),
    "metadata": (
        with_header(entry() | {"__metadata__": {"step": 3}}, bytes(32)),
        "expected a string",
    ),
    "no values": (with_header(entry(shape=[0], data_offsets=[0, 0])), "is not a bias"),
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
        saved(tmp_path, layer(0) | {"\x1b[2J.gate.e_score_correction_bias": 0 * BIAS})
    )
    assert "all zero" in lines[0] and lines[0].isprintable()


def test_it_needs_no_paddle():
    code = "import sys, paddle_qb.checkpoints.biases; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
