import json
from dataclasses import replace

import numpy as np
import pytest
import yaml

from paddle_qb.cli import main
from paddle_qb.placement import Placement, fit, forecast, write_map
from paddle_qb.placement.servers import SERVERS
from paddle_qb.telemetry.model_record import ORIGINAL, ModelRecord, RouterRecord
from tests.support.expert_loads import peak_of, simulated_loads, write_loads

pytestmark = pytest.mark.usefixtures("short_search")
LOADS = simulated_loads(2, 60, 8, skew=0.5)
NAMES = ["model.layers.1.mlp.gate", "model.layers.2.mlp.gate"]
MODEL = ModelRecord({name: RouterRecord(name) for name in NAMES}, "deepseek_v3", "/base", ORIGINAL)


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


def test_with_nothing_to_gain_it_says_so_and_writes_the_present_placement(place, tmp_path):
    write_loads(tmp_path / "even", simulated_loads(2, 60, 8, skew=0, together=0))
    code, text = place("-o", "placement.json", folder="even")
    assert (code, "would not help" in text, "renumber" in text) == (0, True, False)
    assert Placement.load("placement.json").slots.tolist() == [list(range(8))] * 2
    Placement([[7, 6, 5, 4, 3, 2, 1, 0]] * 2, 4, layers=NAMES).save("start.json")
    _, text = place("--from", "start.json", "-o", "placement.json", folder="even")
    assert Placement.load("placement.json").slots.tolist() == [[7, 6, 5, 4, 3, 2, 1, 0]] * 2
    assert "No expert moves" in text


@pytest.mark.parametrize("spare", [0, 1])
def test_sglang_is_told_to_share_tokens_among_copies_as_the_forecast_does(place, spare):
    _, text = place("--spare", str(spare), "--format", "sglang", "-o", "map.json")
    assert ("--ep-dispatch-algorithm dynamic" in text) == bool(spare)


@pytest.mark.parametrize("server", SERVERS)
def test_it_writes_each_servers_map_and_says_how_to_use_it(place, tmp_path, server):
    code, text = place("--spare", "1", "--format", server, "--layers", "4", "-o", "map.json")
    placement = fit(LOADS[:, :40], 4, 1, layers=NAMES, server=server)
    expected = (tmp_path / "map.json").read_text()
    usage = write_map(placement, server, "map.json", num_layers=4)
    assert (code, (tmp_path / "map.json").read_text()) == (0, expected)
    assert text.splitlines()[-1] == f"Wrote map.json. {usage}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--ranks 3", "do not divide evenly among 3 ranks"),
        ("--ranks 0", "at least 2 ranks"),
        ("--spare -1", "spare must be"),
        ("--num-groups 0", "num_groups must be"),
        ("--format sglang", "give -o FILE"),
        ("--format sglang -o map.txt", "ends in .json"),
        ("--format vllm-ascend -o map.txt", "ends in .json"),
        ("--format fastdeploy -o map.json", "paddle-qb renumber"),
        ("--format vllm -o map.json", "one of sglang, vllm-ascend, tensorrt-llm"),
        ("--format sglang -o map.json --spare 1 --ranks-per-node 3", "nodes are of one size"),
        ("--format vllm-ascend -o map.json --tensor-parallel 3", "TP groups of 3"),
        ("--tensor-parallel 2", "only with --format vllm-ascend"),
        ("--ranks-per-node 0", "ranks_per_node must be"),
        ("--from absent.json", "absent.json: No such file"),
        ("--format sglang -o map.json --layers 1", "--layers 1 does not fit"),
        ("--layers 5", "give --format"),
        ("-o absent/placement.json", "folder that exists"),
        ("-o run/balance-0.jsonl", "part of a run log"),
    ],
)
def test_mistakes_are_named_before_the_fit_and_nothing_is_written(
    place, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.delattr(forecast.Plan, "fit")
    code, text = place(*arguments.split())
    assert (code, cause in text) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_layers_are_not_counted_where_some_are_missing(place, tmp_path):
    write_loads(tmp_path / "part", LOADS, stage=1, stages=2)
    code, text = place("--format", "vllm-ascend", "-o", "map.json", folder="part")
    assert (code, "layers are missing" in text) == (2, True)


def test_names_without_a_layers_number_fail_before_the_fit(place, tmp_path, monkeypatch):
    write_loads(tmp_path / "fleet", LOADS, names=["1.mlp.gate", "2.mlp.gate"])
    monkeypatch.delattr(forecast.Plan, "fit")
    code, text = place("--format", "sglang", "-o", "map.json", folder="fleet")
    assert (code, "--first-layer" in text) == (2, True)


def test_a_map_has_a_row_for_hash_layers_and_idle_ones_where_vllm_ascend_counts(place, tmp_path):
    numbers = {"2.mlp.gate": 1, "3.mlp.gate": 2, "4.mlp.gate": 3}
    routers = {name: RouterRecord(f"model.layers.{n}.mlp.gate") for name, n in numbers.items()}
    model = ModelRecord(routers, "deepseek_v4", hash_layers=["model.layers.0.mlp.gate"])
    loads = np.stack([LOADS[0], LOADS[0] * 0, LOADS[1]])
    write_loads(tmp_path / "v4", loads, names=list(numbers), model=model)
    assert place("--format", "vllm-ascend", "-o", "map.json", folder="v4")[0] == 0
    rows = [
        [expert for device in layer["device_list"] for expert in device["device_expert"]]
        for layer in json.loads((tmp_path / "map.json").read_text())["layer_list"]
    ]
    first, last = fit(LOADS[:, :40], 4, server="vllm-ascend").slots.tolist()
    assert rows == [list(range(8)), first, list(range(8)), last]


@pytest.mark.parametrize(
    ("server", "model_type"),
    [("sglang", each) for each in ("ernie4_5_moe", "glm4v_moe", "granitemoe")]
    + [("tensorrt-llm", each) for each in ("glm4_moe", "ernie4_5_moe", "minimax_m2", "qwen3_next")],
)
def test_a_model_whose_map_the_server_would_ignore_is_sent_to_renumber(
    place, tmp_path, server, model_type
):
    write_loads(tmp_path / "other", LOADS, model=replace(MODEL, model_type=model_type))
    arguments = ["--format", server, "-o", "map.json"]
    code, text = place(*arguments, folder="other")
    assert (code, "paddle-qb renumber" in text) == (2, True)
    assert not (tmp_path / "map.json").exists()
    assert place(*arguments, "--unlisted-model", folder="other")[0] == 0


@pytest.mark.parametrize(
    ("numbering", "said"),
    [(ORIGINAL, "original numbering"), ("abcd", "renumbered"), (None, "numbering is unknown")],
)
def test_it_says_which_checkpoint_a_map_is_for(place, tmp_path, numbering, said):
    write_loads(tmp_path / "known", LOADS, model=replace(MODEL, numbering=numbering))
    line = place("--format", "sglang", "-o", "map.json", folder="known")[1].splitlines()[-2]
    assert "/base" in line
    assert said in line


def test_a_start_of_another_numbering_is_refused_and_the_present_numbers_are_offered(
    place, tmp_path
):
    write_loads(tmp_path / "before", LOADS, model=MODEL)
    write_loads(tmp_path / "after", LOADS, model=replace(MODEL, numbering="abcd"))
    place("-o", "first.json", folder="before")
    code, text = place("--from", "first.json", folder="after")
    assert (code, "--from numbered" in text) == (2, True)
    assert place("--from", "numbered", "-o", "few.json", folder="after")[0] == 0
    few, fresh = (
        Placement.load(name).moves_from([range(8)] * 2) for name in ("few.json", "first.json")
    )
    assert 0 < few.sum() <= fresh.sum()


@pytest.mark.parametrize("server", ["paddle-qb", *SERVERS])
def test_from_its_own_output_it_stays_until_the_loads_shift(place, tmp_path, server):
    shifted = LOADS[:, :, ::-1]
    write_loads(tmp_path / "shifted", shifted)
    options = ["--format", server, "--spare", "1"]
    place(*options, "-o", "first.json")
    _, text = place(*options, "--from", "first.json", "-o", "second.json")
    assert "No expert moves" in text
    assert (tmp_path / "second.json").read_text() == (tmp_path / "first.json").read_text()

    _, text = place(*options[:2], "--from", "first.json", "-o", "second.json", folder="shifted")
    server = None if server == "paddle-qb" else server
    start = fit(LOADS[:, :40], 4, 1, server=server)
    moves = fit(shifted[:, :40], 4, 1, server=server, start=start).moves_from(start).sum()
    assert f"\n{moves} of 24 experts and copies move to another rank" in text


def test_a_map_with_two_copies_on_one_rank_can_be_the_start(place, tmp_path):
    rows = [[0, 0, 1, 2, 3, 3, 4, 5, 5, 6, 7, 7]] * 3
    (tmp_path / "eplb.json").write_text(json.dumps({"physical_to_logical_map": rows}))
    code, text = place("--from", "eplb.json", "--format", "sglang", "-o", "map.json")
    assert (code, f"{peak_of(LOADS[:, 40:], rows[:2], 4):.3f}" in text) == (0, True)


def test_tensorrt_llms_map_is_found_among_the_servers_other_settings(place, tmp_path):
    place("--format", "tensorrt-llm", "-o", "map.yaml")
    own = yaml.safe_load((tmp_path / "map.yaml").read_text())
    (tmp_path / "all.yaml").write_text(yaml.safe_dump({"moe_config": {"load_balancer": own}}))
    assert "No expert moves" in place("--from", "all.yaml")[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("initial_global_assignments: {1: [0, 1", "damaged map for tensorrt-llm"),
        ("initial_global_assignments: [" + "[]," * 500_000 + "]", "more values than"),
        ('{"slots": [' + "[]," * 500_000 + "[]]}", "more values or lists than"),
    ],
    ids=["cut", "huge YAML", "huge JSON"],
)
def test_a_bad_start_is_refused_and_a_huge_one_is_not_parsed(place, tmp_path, text, cause):
    (tmp_path / "start").write_text(text)
    code, said = place("--from", "start")
    assert (code, cause in said) == (2, True), said


def test_a_map_keeps_groups_in_nodes_of_eight_where_a_checkpoint_gains_nothing(place, tmp_path):
    loads = simulated_loads(2, 60, 64, skew=0.8)
    write_loads(tmp_path / "grouped", loads, ranks=8, num_groups=[8, 8], top_groups=[4, 4])
    _, text = place(folder="grouped")
    assert ("would not help" in text, "server's map" in text) == (True, True)
    _, text = place("--ranks", "16", "--format", "sglang", "-o", "map.json", folder="grouped")
    rows = json.loads((tmp_path / "map.json").read_text())["physical_to_logical_map"][1:]
    assert [len(set(node // 8)) for node in np.reshape(rows, (4, 32))] == [4] * 4
    assert peak_of(loads[:, 40:], rows, 16) < 0.8 * peak_of(loads[:, 40:], [range(64)] * 2, 16)
    assert "--nnodes 2" in text


def test_a_map_gets_the_spare_slot_that_its_ranks_need(place):
    assert (
        "--ep-num-redundant-experts 1 "
        in place("--ranks", "3", "--format", "sglang", "-o", "m.json")[1]
    )
