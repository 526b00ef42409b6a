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
    "deep": (with_header(b"[" * 100_000), "broken JSON"),
    "not UTF-8": (with_header(b'{"\xff": 1}'), "broken JSON"),
    "list": (with_header([]), "not an object"),
    "offsets": (with_header(entry(data_offsets=[-8, 24]), bytes(32)), "malformed"),
    "shape": (with_header(entry(shape=["8"]), bytes(32)), "malformed"),
    "other size": (with_header(entry(shape=[9]), bytes(32)), "do not fit its shape"),
    "huge shape": (with_header(entry(shape=[1 << 50]), bytes(32)), "more than"),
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
    lines, _ = inspect_checkpoint(saved(tmp_path, {"\x1b[2J.mlp.gate.weight": GATE}))
    assert "missing" in lines[0] and lines[0].isprintable()


def test_it_needs_no_paddle():
    code = "import sys, paddle_qb.checkpoints.biases; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
