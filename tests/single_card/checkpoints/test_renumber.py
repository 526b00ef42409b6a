"""`paddle-qb renumber` on small files in each family's layout."""

import json
import shlex
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from paddle_qb.checkpoints.numbering import FILE_NAME, Numbering
from paddle_qb.checkpoints.tensors import StoredTensor
from paddle_qb.cli import main
from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber
from tests.support.checkpoints import contents, shuffled

EXPERTS, HIDDEN = 8, 12
ORDER = np.array([5, 2, 7, 0, 3, 6, 1, 4])
ONE_LAYER = Placement([ORDER], ranks=2)
BLOCK = "model.layers.0.mlp"
RNG = np.random.default_rng(0)


def values(*shape, dtype="f4"):
    return RNG.standard_normal(shape).astype(dtype)


def block(prefix=BLOCK, experts=EXPERTS, gate=(EXPERTS, HIDDEN)):
    tensors = {f"{prefix}.experts.{n}.w1.weight": values(4, HIDDEN) for n in range(experts)}
    return tensors | {f"{prefix}.gate.weight": values(*gate)}


def saved(folder, tensors, config=None, metadata=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def renumbered(tmp_path, tensors, placement=ONE_LAYER, config=None, **options):
    """The copy's tensors. It must turn back into the source, which must stay as it was."""
    source = saved(tmp_path / "source", tensors, config)
    before = contents(source)
    options = {"num_groups": 1 if config is None else None} | options
    renumber(source, tmp_path / "placed", placement, **options)
    renumber(tmp_path / "placed", tmp_path / "back", Numbering())
    assert contents(source) == before == contents(tmp_path / "back")
    return load_file(tmp_path / "placed" / "model.safetensors")


def refusal(tmp_path, tensors, placement=ONE_LAYER, config=None, **options):
    options = {"num_groups": 1 if config is None else None} | options
    source = saved(tmp_path / "source", tensors, config)
    with pytest.raises(ValueError) as caught:
        renumber(source, tmp_path / "placed", placement, **options)
    assert list(tmp_path.iterdir()) == [source]
    return str(caught.value)


# Each tensor's shape and its axis of experts. In a name, {} is an expert's number.
LAYOUTS = {
    "DeepSeek": {
        "experts.{}.up_proj.weight": ((4, HIDDEN), None),
        "experts.{}.up_proj.weight_scale_inv": ((), None),
        "shared_experts.up_proj.weight": ((8, HIDDEN), None),
        "gate.weight": ((8, HIDDEN), 0),
        "gate.e_score_correction_bias": ((8,), 0),
    },
    "Qwen in Paddle's layout": {
        "experts.gate_up_proj": ((8, HIDDEN, 8), 0),
        "shared_expert_gate.weight": ((HIDDEN, 1), None),
        "gate.weight": ((HIDDEN, 8), 1),
    },
    "GPT-OSS": {
        "experts.down_proj_blocks": ((8, HIDDEN, 2, 16), 0),
        "experts.down_proj_scales": ((8, HIDDEN, 2), 0),
        "experts.down_proj_bias": ((8, HIDDEN), 0),
        "experts.down_proj_input_scale": ((), None),
        "router.weight": ((8, HIDDEN), 0),
        "router.bias": ((8,), 0),
    },
    "Granite": {
        "input_linear.weight": ((8, 8, HIDDEN), 0),
        "input_linear.weight_scale": ((8, 1), 0),
        "router.layer.weight": ((8, HIDDEN), 0),
    },
    "PaddleFleet": {
        "grouped_gemm_experts.weight1": ((8 * HIDDEN, 4), 0),
        "grouped_gemm_experts.weight2": ((8, 4, HIDDEN), 0),
        "fc1_latent_proj.weight": ((HIDDEN, 8), None),
        "gate.weight": ((8, HIDDEN), 0),
        "gate.weight_1": ((8, HIDDEN), 0),
        "gate.e_score_correction_bias": ((1, 8), 1),
        "gate.routed_scaling_factor_param": ((8,), 0),
        "gate.qb_histogram": ((8, 8), 0),
        "gate.qb_bin_min": ((), None),
    },
    "a router of another name": {
        "experts.{}.weight": ((HIDDEN, 8), None),
        "chooser.gate.weight": ((HIDDEN, 8), 1),
        "chooser.balancer.bias": ((8,), 0),
    },
    "experts of another name": {
        "networks.{}.0.weight": ((HIDDEN, 8), None),
        "router.gate.weight": ((HIDDEN, 8), 1),
        "router.balancer.bias": ((8,), 0),
        "router.balancer.drift": ((8,), 0),
        "router.balancer.gain": ((1,), None),
    },
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_all_that_goes_by_expert_is_permuted_and_nothing_else(family, tmp_path):
    tensors = {"lm_head.weight": values(8, HIDDEN)}
    expected = dict(tensors)
    for own, (shape, axis) in LAYOUTS[family].items():
        name = f"{BLOCK}.{own}"
        if "{}" in name:
            tensors |= {name.format(n): values(*shape) for n in range(EXPERTS)}
            expected |= {name.format(n): tensors[name.format(old)] for n, old in enumerate(ORDER)}
            continue
        expected[name] = tensors[name] = values(*shape)
        if axis is not None:
            by_expert = np.split(tensors[name], EXPERTS, axis)
            expected[name] = np.concatenate([by_expert[old] for old in ORDER], axis)
    np.testing.assert_equal(renumbered(tmp_path, tensors), expected)


def test_fp8_experts_move_between_shards_bit_for_bit(tmp_path):
    source, weight_map = tmp_path / "source", {}
    source.mkdir()
    tensors = {name: each.astype(ml_dtypes.float8_e4m3fn) for name, each in block().items()}
    tensors[f"{BLOCK}.gate.weight"] = values(EXPERTS, HIDDEN, dtype=ml_dtypes.bfloat16)
    for shard in range(3):
        part = dict(list(tensors.items())[shard::3])
        save_file(part, source / f"model-{shard}.safetensors")
        weight_map |= dict.fromkeys(part, f"model-{shard}.safetensors")
    index = source / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    renumber(index, tmp_path / "placed", ONE_LAYER, num_groups=1)
    for new, old in enumerate(ORDER):
        name = f"{BLOCK}.experts.{new}.w1.weight"
        found = dict(deserialize((tmp_path / "placed" / weight_map[name]).read_bytes()))[name]
        assert found["dtype"] == "F8_E4M3"
        assert found["data"] == tensors[f"{BLOCK}.experts.{old}.w1.weight"].tobytes()
    (source / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors does not exist"):
        renumber(source, tmp_path / "other", ONE_LAYER, num_groups=1)


def test_packed_fp4_stacks_are_permuted(tmp_path):
    gate, stack = values(EXPERTS, HIDDEN), RNG.integers(256, size=(EXPERTS, 6), dtype="u1")
    header = {
        "mlp.experts.w": {"dtype": "F4", "shape": [8, 3, 4], "data_offsets": [0, 48]},
        "mlp.gate.weight": {"dtype": "F32", "shape": [8, 12], "data_offsets": [48, 432]},
    }
    head = len(text := json.dumps(header).encode()).to_bytes(8, "little") + text
    (tmp_path / "model.safetensors").write_bytes(head + stack.tobytes() + gate.tobytes())
    renumber(tmp_path / "model.safetensors", tmp_path / "placed", ONE_LAYER, num_groups=1)
    expected = head + stack[ORDER].tobytes() + gate[ORDER].tobytes()
    assert (tmp_path / "placed" / "model.safetensors").read_bytes() == expected


def test_a_hash_layer_sends_each_token_to_the_same_experts(tmp_path):
    name = f"{BLOCK}.gate.tid2eid"
    table = RNG.integers(EXPERTS, size=(20, 2), dtype="i4")
    found = renumbered(tmp_path, block() | {name: table})
    np.testing.assert_equal(ORDER[found[name]], table)


@pytest.mark.parametrize(
    ("config", "options", "axis"),
    [
        ({"model_type": "glm4_moe"}, {}, 0),
        ({}, {"gate_axis": 0}, 0),
        (None, {"gate_axis": 0}, 0),
        (None, {"gate_axis": 1}, 1),
        ({}, {"gate_axis": 1}, 1),
    ],
    ids=[
        "the same on the hub and in memory",
        "told 0 beside a config",
        "told 0",
        "told 1",
        "told 1 beside a config",
    ],
)
def test_a_square_gate_is_permuted_along_its_experts(config, options, axis, tmp_path):
    tensors, gate = block(gate=(8, 8)), f"{BLOCK}.gate.weight"
    found = renumbered(tmp_path, tensors, config=config, **options)
    np.testing.assert_equal(found[gate], tensors[gate].take(ORDER, axis))


@pytest.mark.parametrize("config", [{}, {"model_type": "deepseek_v3"}], ids=str)
def test_a_square_gate_is_refused_if_nothing_shows_its_layout(config, tmp_path):
    assert "--gate-axis" in refusal(tmp_path, block(gate=(8, 8)), config=config)


@pytest.mark.parametrize("options", [{}, {"gate_axis": 1}], ids=["not told", "told as in memory"])
@pytest.mark.parametrize(("down", "axis"), [((8, 4), 0), ((4, 8), 1)], ids=["hub", "Paddle"])
def test_without_metadata_a_square_gate_has_the_layout_of_its_experts(
    down, axis, options, tmp_path
):
    gate = f"{BLOCK}.gate.weight"
    tensors = {f"{BLOCK}.experts.{n}.down_proj.weight": values(*down) for n in range(EXPERTS)}
    tensors[gate] = values(8, 8)
    found = renumbered(tmp_path, tensors, config={"model_type": "deepseek_v3"}, **options)
    np.testing.assert_equal(found[gate], tensors[gate].take(ORDER, axis))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mystery": values(8)}, "mlp.mystery [8] in model.safetensors"),
        ({"gate.temperature": values()}, "--keep 'model.layers.0.mlp.gate.temperature'"),
        ({"gate.weight_scale_inv": values(2, 3)}, "gate.weight_scale_inv [2, 3]"),
        ({"expert_norm.weight": values(8, HIDDEN)}, "expert_norm.weight [8, 12]"),
        ({"gate.norm.weight": values(HIDDEN)}, "gate.norm.weight [12]"),
        ({"router.second.weight": values(8, 8)}, "mlp.router.second.weight are in one"),
        ({"experts.mix": values(16, 3)}, "experts.mix [16, 3]"),
        ({"experts.3.w1.weight": None}, "no such tensor for expert 3"),
        ({"experts.8.w1.weight": values(4, HIDDEN)}, "beyond 8 experts"),
        ({f"experts.{n}.w1.weight": values(2) for n in range(16)}, "beyond 8 experts"),
        ({"experts.3.w1.weight": values(4, HIDDEN, dtype="f2")}, "differ in shape, in dtype"),
        ({"gate.weight": values(8, 8)}, "--gate-axis"),
        ({"gate.weight": None}, "no gate"),
        ({f"experts.{n}.w1.weight": None for n in range(8)}, "a gate but no experts"),
        ({"gate.tid2eid": np.full((4, 2), 8)}, "not numbers of 8 experts"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, cause, tmp_path):
    tensors = block() | {f"{BLOCK}.{name}": each for name, each in change.items()}
    assert cause in refusal(tmp_path, {n: t for n, t in tensors.items() if t is not None})


def test_folded_stacks_that_each_hold_one_ranks_experts_are_refused(tmp_path):
    own = {"experts.weight1": values(4 * HIDDEN, 4), "gate.weight": values(EXPERTS, HIDDEN)}
    (tmp_path / "source").mkdir()
    save_file(own, tmp_path / "source" / "model.moe01.safetensors")
    assert "only one rank's experts" in refusal(tmp_path, own)


def test_experts_that_stand_side_by_side_are_not_taken_for_a_folded_stack(tmp_path):
    tensors = {"experts.weight1": values(16, EXPERTS * 4), "gate.weight": values(EXPERTS, 16)}
    assert "experts.weight1 [16, 32]" in refusal(tmp_path, tensors, config={"hidden_size": 16})


def test_an_unknown_tensor_is_kept_on_request(tmp_path):
    tensors = block() | {f"{BLOCK}.mystery": values(8)}
    found = renumbered(tmp_path, tensors, keep=["*.mystery"])
    np.testing.assert_equal(found[f"{BLOCK}.mystery"], tensors[f"{BLOCK}.mystery"])


@pytest.mark.parametrize(
    ("placement", "config", "cause"),
    [
        (Placement([[0, 1, 2, 3, 4, 4, 5, 6, 7, 0]], ranks=2), None, "spare slots"),
        (shuffled(1, experts=16), None, "has 8 experts, not 16"),
        (shuffled(2), None, "2 MoE layers (layers.0 to layers.1) were given"),
        (shuffled(["model.layers.7.mlp.gate"]), None, "do not match"),
        (ONE_LAYER, {"n_group": 4, "topk_group": 2}, "num_groups=4"),
        (ONE_LAYER, {"moe_group_experts": True, "moe_k": 2}, "num_groups=2"),
    ],
)
def test_a_placement_that_does_not_fit_is_refused(placement, config, cause, tmp_path):
    assert cause in refusal(tmp_path, block(), placement, config)


@pytest.mark.parametrize(
    ("config", "num_groups", "cause"),
    [
        (None, None, "--config FILE, or give --num-groups"),
        (None, 4, "splits the 4 expert groups"),
        ({}, 4, "splits the 4 expert groups"),
        ({"n_group": 4, "topk_group": 2}, 1, "has 4 expert groups, not 1"),
        (None, 3, "are not 3 groups"),
        (None, 0, "at least 1"),
    ],
)
def test_a_placements_groups_are_never_taken_on_trust(config, num_groups, cause, tmp_path):
    assert cause in refusal(tmp_path, block(), config=config, num_groups=num_groups)


@pytest.mark.parametrize(
    ("names", "layers"),
    [
        (["model.layers.10.mlp.gate", "model.layers.2.mlp.gate"], [10, 2]),
        (["_layers.language_model.layers.10.block_sparse_moe.gate"], [10]),
        (["11.mlp.gate", "3.mlp.gate"], [10, 2]),
        (["stage 0: layers.0.mlp.gate", "stage 1: layers.0.mlp.gate"], [2, 10]),
        (["layers.0", "layers.1", "layers.2"], [2, 10, 11]),
        (["lower.router", "inner.router"], [2, 10]),
    ],
    ids=["paths", "numbers", "a pipeline without MTP", "stages", "positions, with MTP", "words"],
)
def test_a_runs_routers_find_their_blocks(names, layers, tmp_path):
    tensors = {}
    for number in (2, 10, 11):
        tensors |= block(f"model.layers.{number}.mlp")
    placement = shuffled(names)
    found = renumbered(tmp_path, tensors, placement, {"num_hidden_layers": 11})
    orders = dict(zip(layers, placement.slots, strict=True))
    for number in (2, 10, 11):
        gate = f"model.layers.{number}.mlp.gate.weight"
        np.testing.assert_equal(found[gate], tensors[gate][orders.get(number, slice(None))])


def test_two_renumberings_are_undone_at_once_and_a_repeat_is_refused(tmp_path):
    source = saved(tmp_path / "0", block(), {})
    renumber(source, tmp_path / "1", ONE_LAYER, num_groups=1)
    with pytest.raises(ValueError, match="has this placement already"):
        renumber(tmp_path / "1", tmp_path / "2", ONE_LAYER)
    with pytest.raises(ValueError, match="--refitted"):
        renumber(tmp_path / "1", tmp_path / "2", shuffled(1))
    result = renumber(tmp_path / "1", tmp_path / "2", shuffled(1), refitted=True)
    assert result.numbering.layers == {BLOCK: ORDER[shuffled(1).slots[0]].tolist()}
    renumber(tmp_path / "2", tmp_path / "3", Numbering())
    assert contents(tmp_path / "3") == contents(source)
    with pytest.raises(ValueError, match="its numbers are the original"):
        renumber(tmp_path / "3", tmp_path / "4", Numbering())


def test_an_adapter_is_flagged_until_it_follows_its_base(tmp_path, capsys):
    base = saved(tmp_path / "base", block(), {})
    placed, adapter = tmp_path / "placed", tmp_path / "a b"
    prefix = f"base_model.model.{BLOCK}"
    lora = {f"{prefix}.experts.{n}.w1.lora_A.weight": values(8, HIDDEN) for n in range(8)}
    lora |= {f"{prefix}.gate.lora_A.weight": values(8, HIDDEN)}
    lora |= {f"{prefix}.gate.lora_B.weight": values(8, 8)}
    saved(adapter, lora)
    ONE_LAYER.save(tmp_path / "placement.json")
    arguments = ["--placement", str(tmp_path / "placement.json"), "--out", str(placed)]
    assert main(["renumber", str(base), *arguments]) == 0
    assert "Adapters and recorded routes" in capsys.readouterr().out
    assert main(["doctor", str(base), "--adapter", str(adapter)]) == 0
    assert main(["doctor", str(placed), "--adapter", str(adapter)]) == 1

    *remedy, _ = shlex.split(capsys.readouterr().out.partition(": paddle-qb")[2])
    assert main([*remedy, str(tmp_path / "new")]) == 0
    assert main(["doctor", str(placed), "--adapter", str(tmp_path / "new")]) == 0
    assert main(["doctor", str(base), "--adapter", str(tmp_path / "new")]) == 1
    found = load_file(tmp_path / "new" / "model.safetensors")
    for own, expected in {
        "experts.0.w1.lora_A.weight": lora[f"{prefix}.experts.{ORDER[0]}.w1.lora_A.weight"],
        "gate.lora_A.weight": lora[f"{prefix}.gate.lora_A.weight"],
        "gate.lora_B.weight": lora[f"{prefix}.gate.lora_B.weight"][ORDER],
    }.items():
        np.testing.assert_equal(found[f"{prefix}.{own}"], expected)
    assert main(["renumber", str(tmp_path / "new"), "--undo", "-o", str(tmp_path / "old")]) == 0
    assert contents(tmp_path / "old") == contents(adapter)


def test_placing_an_adapter_says_that_its_base_must_follow(tmp_path):
    tensors = {f"{BLOCK}.experts.{n}.w1.lora_A": values(HIDDEN, 2) for n in range(EXPERTS)}
    result = renumber(saved(tmp_path / "adapter", tensors), tmp_path / "placed", ONE_LAYER)
    assert "renumber its base model" in result.notes[-1]


def test_recorded_routes_are_translated_and_marks_stay():
    numbering = Numbering({"a": ORDER.tolist(), "b": list(range(8))})
    routes = np.array([[[5, 7], [1, 2]], [[255, 255], [1, 2]], [[0, 0], [1, 2]]], "u1")
    found = numbering.translate(routes)
    assert found[:, 0].tolist() == [[0, 2], [255, 255], [0, 0]] and found.dtype == routes.dtype
    np.testing.assert_equal(found[:, 1], routes[:, 1])
    assert numbering.translate([[[3, 4], [2, -1]]], [None, "a"]).tolist() == [[[3, 4], [1, -1]]]
    with pytest.raises(ValueError, match="layers="):
        numbering.translate(routes[:, :1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "cannot use"),
        ('{"format": 2}', "newer"),
        (Numbering({BLOCK: [0, 0]}).to_json(), "each expert's number once"),
        (Numbering({BLOCK: [1, 0]}).to_json(), "experts, not"),
    ],
)
def test_a_damaged_record_is_refused(text, cause, tmp_path):
    (saved(tmp_path / "source", block()) / FILE_NAME).write_text(text)
    with pytest.raises(ValueError, match=cause):
        renumber(tmp_path / "source", tmp_path / "placed", Numbering())


@pytest.mark.parametrize("other", ["pytorch_model.bin", "checkpoint-5/model.safetensors"])
def test_weights_that_would_keep_the_old_numbers_must_be_left_out(other, tmp_path):
    source = saved(tmp_path / "source", block())
    for name in (other, "notes/README.md", ".git/objects.bin", "._model.safetensors"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("anything")
    with pytest.raises(ValueError, match=f"--leave-out '{other.partition('/')[0]}'"):
        renumber(source, tmp_path / "placed", ONE_LAYER, num_groups=1)
    renumber(
        source, tmp_path / "placed", ONE_LAYER, num_groups=1, leave_out=["*.bin", "checkpoint-*"]
    )
    copied = {"model.safetensors", "._model.safetensors", "notes/README.md", FILE_NAME}
    assert set(contents(tmp_path / "placed")) == copied


def test_nothing_that_exists_is_written_to(tmp_path):
    blobs, source = saved(tmp_path / "blobs", block()), tmp_path / "snapshot"
    source.mkdir()
    (source / "model.safetensors").symlink_to(blobs / "model.safetensors")  # as in a hub's cache
    before = contents(blobs)
    for out, cause in [(source, "exists"), (blobs, "exists"), (source / "placed", "is inside")]:
        with pytest.raises(ValueError, match=cause):
            renumber(source, out, ONE_LAYER, num_groups=1)
    renumber(source, tmp_path / "new" / "placed", ONE_LAYER, num_groups=1)
    assert contents(blobs) == before != contents(tmp_path / "new" / "placed")


def test_an_interrupted_copy_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = saved(tmp_path / "source", block())
    monkeypatch.setattr(StoredTensor, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        renumber(source, tmp_path / "placed", ONE_LAYER, num_groups=1)
    assert list(tmp_path.iterdir()) == [source]


def test_a_command_that_is_terminated_leaves_nothing(tmp_path):
    source = saved(tmp_path / "source", block())
    ONE_LAYER.save(source / "placement.json")
    code = """if True:
        import signal, sys
        from paddle_qb.checkpoints.tensors import StoredTensor
        from paddle_qb.cli import main
        StoredTensor.read = lambda *_: signal.raise_signal(signal.SIGTERM)
        sys.exit(main(sys.argv[1:]))
    """
    arguments = [source, "--placement", source / "placement.json", "--out", tmp_path / "placed"]
    arguments.append("--num-groups=1")
    ended = subprocess.run([sys.executable, "-c", code, "renumber", *arguments], timeout=120)
    assert (ended.returncode, list(tmp_path.iterdir())) == (130, [source])


def test_a_stack_of_experts_is_never_held_whole(tmp_path):
    stack = np.zeros((EXPERTS, 1024, 8192), "u1")
    source = saved(tmp_path / "source", {"experts.w": stack, "gate.weight": values(8, HIDDEN)})
    tracemalloc.start()
    renumber(source, tmp_path / "placed", ONE_LAYER, num_groups=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < stack.nbytes / 2


def test_it_needs_no_paddle():
    code = "import sys, paddle_qb.placement.renumber; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
