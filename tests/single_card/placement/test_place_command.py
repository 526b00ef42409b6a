import json

import numpy as np
import pytest
import yaml

from paddle_qb.cli import main
from paddle_qb.placement import Placement
from paddle_qb.placement.export import SERVERS, export
from tests.support.expert_loads import peak_of, simulated_loads, write_loads

pytestmark = pytest.mark.usefixtures("short_search")
LOADS = simulated_loads(2, 60, 8, skew=0.5)

# Layers 0, 2 and 4 are dense.
NAMES = ["model.layers.3.mlp.gate", "model.layers.1.mlp.gate"]
PLACEMENT = Placement([[3, 1, 0, 0, 2, 3], [2, 0, 1, 1, 3, 2]], 2, layers=NAMES)
PLAIN = [0, 1, 2, 2, 3, 0]
BY_NUMBER = [PLAIN, [2, 0, 1, 1, 3, 2], PLAIN, [3, 1, 0, 0, 2, 3], PLAIN]


def exported(server, placement=PLACEMENT, **options):
    tokens = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])
    read = yaml.safe_load if server == "tensorrt-llm" else json.loads
    return read(export(placement, server, tokens, **options))


@pytest.fixture
def place(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_loads(tmp_path / "run", LOADS)

    def run(*arguments, folder="run"):
        code = main(["place", folder, *arguments])
        return code, "".join(capsys.readouterr())

    return run


def test_it_prints_each_layers_held_out_peak_for_the_placement_that_it_writes(place):
    code, text = place("-o", "my placement.json")
    placement, held_out = Placement.load("my placement.json"), LOADS[:, 40:]
    rows = {"overall": slice(2)} | {
        name: slice(n, n + 1) for n, name in enumerate(placement.layers)
    }
    for name, part in rows.items():
        now = peak_of(held_out[part], np.tile(np.arange(8), (2, 1))[part], 4)
        placed = peak_of(held_out[part], placement.slots[part], 4)
        assert [name, f"{now:.3f}", f"{placed:.3f}"] in map(str.split, text.splitlines())
    assert code == 0
    assert "renumber CHECKPOINT --placement 'my placement.json'" in text


def test_with_nothing_to_gain_it_says_so_and_advises_no_renumbering(place, tmp_path):
    write_loads(tmp_path / "even", np.full((1, 60, 8), 100))
    code, text = place("-o", "placement.json", folder="even")
    assert (code, "nothing to gain" in text, "renumber" in text) == (0, True, False)


@pytest.mark.parametrize("spare", [0, 1])
def test_sglang_is_told_to_share_tokens_among_copies_as_the_forecast_does(place, spare):
    _, text = place("--spare", str(spare), "--format", "sglang", "-o", "map.json")
    assert ("--ep-dispatch-algorithm dynamic" in text) == bool(spare)


@pytest.mark.parametrize("server", SERVERS)
def test_it_writes_each_servers_map_and_says_how_to_use_it(place, tmp_path, server):
    code, text = place("--spare", "1", "--format", server, "--layers", "4", "-o", "map.json")
    place("--spare", "1", "-o", "placement.json")
    expected = export(Placement.load("placement.json"), server, LOADS.sum(axis=1), num_layers=4)
    assert (code, (tmp_path / "map.json").read_text()) == (0, expected)
    assert "4 EP ranks" in text.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--ranks 3", "do not divide evenly among 3 ranks"),
        ("--ranks 0", "at least 2 ranks"),
        ("--spare -1", "spare must be"),
        ("--num-groups 0", "num_groups must be"),
        ("--format sglang", "give -o FILE"),
        ("--format sglang -o map.txt", "ends in .json"),
        ("--format sglang -o map.json --layers 1", "--layers 1 does not fit"),
        ("--layers 5", "give --format"),
        ("-o absent/placement.json", "folder that exists"),
        ("-o run/balance-0.jsonl", "part of a run log"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(place, tmp_path, arguments, cause):
    code, text = place(*arguments.split())
    assert (code, cause in text) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_layers_are_not_counted_where_some_are_missing(place, tmp_path):
    write_loads(tmp_path / "part", LOADS, stage=1, stages=2)
    code, text = place("--format", "vllm-ascend", "-o", "map.json", folder="part")
    assert (code, "layers are missing" in text) == (2, True)


def test_sglang_gets_one_key_and_a_row_for_dense_layers_too():
    assert exported("sglang", num_layers=5) == {"physical_to_logical_map": BY_NUMBER}
    assert exported("sglang") == {"physical_to_logical_map": BY_NUMBER[:4]}
    assert exported("sglang", num_layers=3) == {"physical_to_logical_map": BY_NUMBER[:3]}


def test_vllm_ascend_gets_the_routed_layers_alone_counted_from_0():
    def layer(number, *held):
        devices = [{"device_id": n, "device_expert": each} for n, each in enumerate(held)]
        return {"layer_id": number, "device_count": 2, "device_list": devices}

    layers = [layer(0, [2, 0, 1], [1, 3, 2]), layer(1, [3, 1, 0], [0, 2, 3])]
    assert exported("vllm-ascend", num_layers=5) == {"moe_layer_count": 2, "layer_list": layers}


def test_tensorrt_llm_gets_every_layer_from_the_first_routed_one_by_its_number():
    assert exported("tensorrt-llm", num_layers=5) == {
        "num_slots": 6,
        "initial_global_assignments": {number: BY_NUMBER[number] for number in (1, 2, 3, 4)},
        "layer_updates_per_iter": 0,
    }


def test_fastdeploy_gets_tables_in_both_directions_for_every_layer():
    assert exported("fastdeploy", num_layers=2) == {
        "tokens_per_expert_stats_list": [[1, 1, 1, 1], [5, 6, 7, 8]],
        "ep_rank_to_expert_id_list": BY_NUMBER[:2],
        "expert_id_to_ep_rank_array": [
            [[0, 5], [1, -1], [2, 3], [4, -1]],
            [[1, -1], [2, 3], [0, 5], [4, -1]],
        ],
        "expert_in_rank_num_list": [[2, 1, 2, 1], [1, 2, 2, 1]],
    }


@pytest.mark.parametrize(
    "names",
    [
        ["4.mlp.gate", "5.mlp.gate"],
        ["stage 0: layers.0.gate", "stage 1: layers.1.gate"],
        ["layers.1.gate:text", "layers.1.gate:vision"],
        ["model.layers.5.gate", "mtp.layers.0.gate"],
    ],
)
def test_layers_whose_names_do_not_give_their_numbers_need_the_first(names):
    placement = Placement(PLACEMENT.slots, 2, layers=names)
    with pytest.raises(ValueError, match="--first-layer"):
        exported("sglang", placement)
    (rows,) = exported("sglang", placement, first_layer=1).values()
    assert rows == [PLAIN, *PLACEMENT.slots.tolist()]


def test_an_interleaved_pipelines_layers_get_their_rows_in_the_models_order():
    names = [f"_layers.{chunk}.1.mlp.gate" for chunk in (0, 10, 5, 15)]  # stage 0's, then stage 1's
    slots = [[0, 1, 2, 3], [2, 3, 0, 1], [1, 2, 3, 0], [3, 0, 1, 2]]
    text = export(Placement(slots, 2, layers=names), "sglang", np.ones((4, 4)), first_layer=0)
    assert json.loads(text)["physical_to_logical_map"] == sorted(slots)
