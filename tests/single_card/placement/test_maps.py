import json
from pathlib import Path

import pytest
import yaml

from paddle_qb.placement import Placement, write_map

# Layers 0, 2 and 4 are dense.
NAMES = ["model.layers.3.mlp.gate", "model.layers.1.mlp.gate"]
PLACEMENT = Placement([[3, 1, 0, 0, 2, 3], [2, 0, 1, 1, 3, 2]], 2, layers=NAMES)
PLAIN = [0, 1, 2, 2, 3, 0]
BY_NUMBER = [PLAIN, [2, 0, 1, 1, 3, 2], PLAIN, [3, 1, 0, 0, 2, 3], PLAIN]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(server, placement=PLACEMENT, **options):
    write_map(placement, server, "map.json", **options)
    read = yaml.safe_load if server == "tensorrt-llm" else json.loads
    return read(Path("map.json").read_text())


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


def test_tensorrt_llm_gets_every_layer_by_its_number_since_any_may_route_by_hash():
    assert exported("tensorrt-llm", num_layers=5) == {
        "num_slots": 6,
        "initial_global_assignments": dict(enumerate(BY_NUMBER)),
        "layer_updates_per_iter": 0,
    }


@pytest.mark.parametrize(
    "names",
    [
        None,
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
    written = exported("sglang", Placement(slots, 2, layers=names), first_layer=0)
    assert written["physical_to_logical_map"] == sorted(slots)


def test_copies_that_sglang_would_leave_idle_are_refused():
    placement = Placement([[0, 1, 0, 2, 0, 3, 1, 2]], 4, ranks_per_node=2)
    with pytest.raises(ValueError, match="server='sglang'"):
        exported("sglang", placement, first_layer=0)
    assert exported("tensorrt-llm", placement, first_layer=0)["num_slots"] == 8
