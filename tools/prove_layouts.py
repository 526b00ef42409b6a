"""Prove each row of the table of layouts in its stock class, on a tiny random model.

It saves the model, renumbers it, loads both with `transformers`, and compares their logits: with
and without expert groups, and under the hub's names and those in memory. It needs PyTorch. The
rows that only PaddleFormers or PaddleFleet can build are proved by the test suite.
"""

import argparse
import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb.checkpoints.biases import inspect_checkpoint
from paddle_qb.checkpoints.blocks import find_blocks
from paddle_qb.checkpoints.folders import config_of, weights_of
from paddle_qb.checkpoints.layer_names import layers_of
from paddle_qb.checkpoints.layouts import LAYOUTS
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.checkpoints.structure import Structure
from paddle_qb.checkpoints.verify import Verifier
from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber

EXPERTS, GROUPS, LAYERS = 16, 4, 4
IN_PADDLE_ONLY = ("ernie",)
# The type whose class builds each of these. The saved config gets the row's own type.
BUILT_AS = {
    "ernie4_5_moe_vl": "ernie4_5_vl_moe",
    "gemma4_moe": "gemma4_text",
    "kimi_k2": "deepseek_v3",
    "qwen3_5": "qwen3_5_moe",
    "step3p5": "step3p7",
}
_SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): 256,
    ("hidden_size", "d_model", "out_hidden_size", "text_hidden_size"): 64,
    ("intermediate_size", "ffn_hidden_size", "dense_intermediate_size"): 48,
    ("intermediate_size_mlp", "shared_intermediate_size", "share_expert_dim"): 48,
    ("moe_intermediate_size", "expert_ffn_hidden_size", "shared_expert_intermediate_size"): 24,
    ("moe_shared_expert_intermediate_size",): 24,
    ("num_hidden_layers", "n_layers"): LAYERS,
    ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "kv_n_heads"): 4,
    ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"): EXPERTS,
    ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"): 2,
    ("num_experts_per_token",): 2,
    ("zero_expert_num",): 4,
    ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "depth"): 1,
    ("first_k_dense_replace", "num_dense_layers"): 1,
    ("q_lora_rank", "kv_lora_rank", "o_lora_rank", "moe_latent_size"): 32,
    ("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "index_n_heads"): 4,
    ("pad_token_id", "bos_token_id", "eos_token_id"): 0,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
SETTINGS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": EXPERTS, "moe_top_k": 2},
    },
    "ernie4_5_vl_moe": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "gemma4": {"enable_moe_block": True, "hidden_size_per_layer_input": 8},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "glm4v_moe": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": _HYBRID,
    "longcat_flash": {"num_layers": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "step3p7": {"sliding_window": 32},
}


def shrunk(settings):
    """A config's settings with tiny sizes. What goes by layer is left to its class to work out."""
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if name in SIZES:
            small[name] = [SIZES[name]] * 2 if isinstance(value, list) else SIZES[name]
        elif isinstance(value, dict) and name.endswith("_config"):
            small[name] = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            small[name] = value[:2] + value[-2:]
        else:
            small[name] = value
    return small


def tiny_config(model_type, groups):
    """None if `groups` is asked of a class that has none."""
    build = transformers.CONFIG_MAPPING[model_type]
    settings = shrunk(build().to_dict())
    text = settings.get("text_config", settings)
    text.update(SETTINGS.get(model_type, {}))
    key = next((name for name in ("n_group", "num_expert_group") if name in text), None)
    if key:
        text.update({key: groups, "topk_group": max(groups // 2, 1)})
    if key and "topk_method" in text and groups > 1:
        text["topk_method"] = "group_limited_greedy"
    return build.from_dict(copy.deepcopy(settings)) if key or groups == 1 else None


def tiny_model(config):
    """Fresh weights are often equal or zero, which would hide a tensor that stays behind."""
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) / 8)
    return model


def shuffled(folder, groups):
    blocks, _ = find_blocks(weights_of(folder), Structure(config_of(folder)))
    names, rng = [layer.name for layer in layers_of(blocks)], np.random.default_rng(0)
    whole = np.arange(EXPERTS).reshape(groups, -1)
    slots = [rng.permuted(rng.permutation(whole), axis=1).ravel() for _ in names]
    return Placement(slots, 2, groups, names)


def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except ValueError as error:
        return str(error)
    return ""


def prove(row, source, scratch):
    """Raises unless renumbering keeps the logits, and each of the controls changes them."""
    config = config_of(source)
    stock_config = scratch / "config.json"
    stock_config.write_bytes(config.file.read_bytes())
    if row in BUILT_AS:
        config.file.write_text(
            json.dumps(json.loads(config.file.read_text()) | {"model_type": row})
        )
    assert config_of(source).model_type == row, f"it is read as {config_of(source).model_type}"
    groups = config_of(source).num_groups
    verifier = Verifier(source, config_of(source, stock_config), trust_remote_code=False)
    blocks, _ = find_blocks(weights_of(source), Structure(config_of(source)))
    assert inspect_checkpoint(source)[1], inspect_checkpoint(source)[0]

    placed = scratch / "placed"
    renumber(source, placed, shuffled(source, groups))
    verifier.compare(placed, blocks)
    renumber(placed, scratch / "back", Numbering())
    for file in source.iterdir():
        assert file.read_bytes() == (scratch / "back" / file.name).read_bytes(), file.name
    if groups > 1:
        assert "splits" in refusal(renumber, source, scratch / "split", shuffled(source, 1))

    # The control: with its gates left behind, the model must be another.
    old, new = (load_file(folder / "model.safetensors") for folder in (source, placed))
    new |= {gate.name: old[gate.name] for block in blocks for gate in block.gates}
    save_file(new, placed / "model.safetensors", {"format": "pt"})
    assert "another model" in refusal(verifier.compare, placed, blocks), "the control passed"
    return groups


def require_default_groups(row, model_type):
    """A config may leave them out, and then the row must know them."""
    text = transformers.CONFIG_MAPPING[model_type]().get_text_config()
    groups = getattr(text, "n_group", None) or 1
    expected = (groups, text.topk_group) if groups > 1 else (1, 1)
    assert LAYOUTS[row].groups == expected, f"its class's default groups are {expected}"


def prove_row(row):
    """What was proved, in words."""
    model_type, proved = BUILT_AS.get(row, row), []
    require_default_groups(row, model_type)
    for groups in (1, GROUPS):
        if (config := tiny_config(model_type, groups)) is None:
            continue
        model = tiny_model(config)
        for form in ("hub", "memory"):
            with tempfile.TemporaryDirectory() as name:
                source = Path(name, "source")
                model.save_pretrained(source, save_original_format=form == "hub")
                found = prove(row, source, Path(name))
                assert found == groups, f"its {groups} groups are read as {found}"
        proved.append("with groups" if groups > 1 else "without groups")
    return " and ".join(proved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="model types; by default all")
    rows = parser.parse_args().rows or [row for row in LAYOUTS if row not in IN_PADDLE_ONLY]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    for row in rows:
        try:
            print(f"{row}: the same logits, {prove_row(row)}", flush=True)
        except Exception as error:  # Go on, so that one run shows every row.
            failed.append(row)
            print(f"{row}: FAILED: {type(error).__name__}: {error!s:.400}", flush=True)
    version = transformers.__version__
    print(f"{len(rows) - len(failed)} of {len(rows)} rows are proved in transformers {version}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
