import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_qb.cli import main
from paddle_qb.placement import Placement, write_map
from paddle_qb.placement.sources import Source
from tests.support.expert_loads import by_mean_load, peak_of, simulated_loads

pytestmark = pytest.mark.usefixtures("short_search")
LOADS = simulated_loads(2, 30, 16, skew=0.5)
TOTALS = LOADS.sum(axis=1, keepdims=True)
RING = np.pad(LOADS.swapaxes(0, 1), ((0, 20), (1, 0), (0, 0))).astype(np.int32)  # layer 0 is dense
NUMBERED, POSITIONS = ["layers.1.moe", "layers.2.moe"], ["layers.0", "layers.1"]
CONFIG = {"model_type": "deepseek_v3", "n_routed_experts": 16, "num_hidden_layers": 3}


@pytest.fixture
def place(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(["place", *arguments])
        return code, "".join(capsys.readouterr())

    return run


def read(path, start=None, tokens=None):
    layers = Source(Path(path), None, across_resumes=False, tokens=tokens).under(start).layers
    return [layer.name for layer in layers], np.array([layer.loads for layer in layers]).tolist()


def save_json(path, content):
    Path(path).write_text(json.dumps(content))


def save_as_torch(path, key, array, *, shape=None):
    """The bytes that `torch.save({key: tensor})` writes for int32, one opcode after the other."""

    def plain(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(" + plain("storage") + b"ctorch\nIntStorage\n" + plain("0") + plain("cuda:0")
    storage += plain(array.size) + b"tQ"
    view = plain(0) + plain(shape or array.shape) + plain(tuple(n // 4 for n in array.strides))
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view
    tensor += b"\x89ccollections\nOrderedDict\n)RtR"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("dump/data.pkl", b"\x80\x02}" + plain(key) + tensor + b"s.")
        archive.writestr("dump/data/0", array.tobytes("A"))


def save_statistics(folder, loads, first_layer=1):
    """As two ranks of TensorRT-LLM do. The iterations' keys do not sort as text."""
    Path(folder).mkdir()
    save_json(f"{folder}/meta_info.json", {"num_experts": loads.shape[2]})
    for rank, own in enumerate([loads // 3, loads - loads // 3]):
        counts = {
            f"{iteration + 90}_{layer + first_layer}": own[layer, iteration]
            for layer, iteration in np.ndindex(own.shape[:2])
        }
        save_file(counts, f"{folder}/rank{rank}.safetensors")


@pytest.mark.parametrize(
    ("save", "names", "loads"),
    [
        (lambda f: save_as_torch(f, "logical_count", RING), NUMBERED, LOADS),
        (lambda f: save_as_torch(f, "logical_count", np.asfortranarray(RING)), NUMBERED, LOADS),
        (lambda f: save_json(f, {"logical_count": RING.tolist()}), NUMBERED, LOADS),
        (lambda f: save_json(f, {"logical_count": (RING.sum(0) / 1).tolist()}), NUMBERED, TOTALS),
        (lambda f: save_statistics(f, LOADS), NUMBERED, LOADS),
        (
            lambda f: save_json(f, {"tokens_per_expert_stats_list": RING.sum(0).clip(1).tolist()}),
            NUMBERED,
            TOTALS,
        ),
        (lambda f: np.save(f, LOADS), POSITIONS, LOADS),
        (lambda f: np.save(f, RING), NUMBERED, LOADS),
        (lambda f: np.save(f, TOTALS[:, 0]), POSITIONS, TOTALS),
        (lambda f: np.savez(f, LOADS), POSITIONS, LOADS),
        (lambda f: np.savez(f, loads=LOADS, domain=np.arange(30)), POSITIONS, LOADS),
    ],
    ids=[
        *("SGLang's pt", "a strided pt", "SGLang's JSON", "SGLang's totals", "TensorRT-LLM"),
        *("FastDeploy", "npy", "npy by step", "npy totals", "npz", "npz with more"),
    ],
)
def test_each_kind_is_read_without_its_dense_layers_and_unused_rows(tmp_path, save, names, loads):
    save(tmp_path / "dump")
    (file,) = tmp_path.iterdir()
    assert read(file) == (names, loads.tolist())


def test_what_pytorch_itself_saves_is_read(tmp_path):
    torch = pytest.importorskip("torch")
    counts = torch.tensor(np.pad(RING, 1))[1:-1, 1:-1, 1:-1]
    dump = {"rank": 0, "logical_count": counts, "average_utilization_rate_over_window": None}
    torch.save(dump, tmp_path / "dump.pt")
    assert read(tmp_path / "dump.pt") == (NUMBERED, LOADS.tolist())


def test_nothing_that_a_pickle_names_is_run(place, tmp_path):
    with zipfile.ZipFile("dump.pt", "w") as archive:
        archive.writestr("dump/data.pkl", b"cos\nmkdir\n(Vmade\ntR.")
    code, text = place("dump.pt", "--ranks", "4")
    assert (code, "os.mkdir" in text, (tmp_path / "made").exists()) == (2, True, False)


@pytest.mark.parametrize("padding", [-1, 0])
@pytest.mark.parametrize(
    "save",
    [
        lambda f, routes: np.save(f, routes),
        lambda f, routes: np.save(f, routes.reshape(4, -1, 3, 4)),
        lambda f, routes: np.savez(f, *np.split(routes, [100, 350])),
        lambda f, routes: save_json(f, {"text": "a", "routed_experts": routes.tolist()}),
        lambda f, routes: save_as_torch(f, "routed_experts", routes),
    ],
    ids=["npy", "a batch", "npz of sequences", "JSON", "pt"],
)
def test_routes_are_counted_without_their_padding_and_dense_layers(tmp_path, save, padding):
    routes = np.random.default_rng(0).random((640, 3, 16)).argsort()[..., :4].astype(np.int32)
    routes[600:] = routes[:, 0] = padding
    save(tmp_path / "routes", routes)
    (file,) = tmp_path.iterdir()
    chosen = routes[:600, 1:].swapaxes(0, 1).reshape(2, 6, -1, 1) == np.arange(16)
    assert read(file, tokens=100) == (NUMBERED, chosen.sum(axis=2).tolist())


def test_statistics_under_a_map_are_by_slot_and_are_summed_by_expert(place):
    slots = np.array([[*range(15, -1, -1), 15, 14, 13, 12], [*range(16), 0, 1, 2, 3]])
    start = Placement(slots, 2, layers=NUMBERED)
    by_slot = simulated_loads(2, 30, 20)
    save_statistics("statistics", by_slot)
    expected = [
        one @ (row[:, None] == np.arange(16)) for one, row in zip(by_slot, slots, strict=True)
    ]
    assert read("statistics", start)[1] == np.array(expected).tolist()

    write_map(start, "tensorrt-llm", "map.yaml")
    code, text = place("statistics", "--from", "map.yaml")
    assert (code, f"{peak_of(np.array(expected)[:, 20:], slots, 2):.3f}" in text) == (0, True)
    save_json("config.json", CONFIG)
    code, text = place("statistics", "--model", "config.json")
    assert (code, "give it as --from" in text) == (2, True)


def test_totals_are_placed_and_it_says_that_nothing_was_held_out(place):
    save_json("dump.json", {"logical_count": RING.sum(0).tolist()})
    code, text = place("dump.json", "--ranks", "4", "-o", "placement.json")
    peak = peak_of(TOTALS, Placement.load("placement.json").slots, 4)
    assert (code, "Nothing was held out" in text, "held-out" in text) == (0, True, False)
    assert peak <= peak_of(TOTALS, by_mean_load(TOTALS, 4), 4)
    assert text.splitlines()[4].split()[::2] == ["overall", f"{peak:.3f}"]


def test_a_dumps_map_has_the_dense_layers_at_its_end_too(place):
    save_json("dump.json", {"logical_count": np.pad(RING.sum(0), ((0, 2), (0, 0))).tolist()})
    place("dump.json", "--ranks", "4", "--format", "sglang", "-o", "map.json")
    rows = json.loads(Path("map.json").read_text())["physical_to_logical_map"]
    assert [row == list(range(16)) for row in rows] == [True, False, False, True, True]


def test_the_models_config_gives_a_dump_its_groups_and_its_type(place):
    np.save("loads.npy", RING)
    save_json("config.json", CONFIG | {"n_group": 8, "topk_group": 2})
    place("loads.npy", "--ranks", "4", "--model", ".", "-o", "placement.json")
    placement = Placement.load("placement.json")
    assert (placement.num_groups, placement.model.model_type) == (8, "deepseek_v3")


@pytest.mark.parametrize("hash_layers", [0, 1])
def test_only_the_config_says_whether_a_layer_without_loads_counts_for_vllm_ascend(
    place, hash_layers
):
    np.save("loads.npy", RING)
    arguments = ["loads.npy", "--ranks", "4", "--format", "vllm-ascend", "-o", "map.json"]
    assert "as --model" in place(*arguments)[1]
    save_json("config.json", CONFIG | {"num_hash_layers": hash_layers})
    place(*arguments, "--model", "config.json")
    assert json.loads(Path("map.json").read_text())["moe_layer_count"] == 2 + hash_layers


@pytest.mark.parametrize(
    "save",
    [
        lambda: Path("x").write_text("layer,expert,load\n"),
        lambda: Path("x").mkdir(),
        lambda: save_json("x", {"physical_to_logical_map": [[0, 1], [1, 0]]}),
        lambda: save_as_torch("x", "physical_to_logical_map", RING[0]),
        lambda: np.savez("x", a=LOADS, b=LOADS),
        lambda: np.save("x", np.arange(8)),
    ],
    ids=["CSV", "a folder", "a map", "a map in a pt", "two arrays", "a vector"],
)
def test_a_file_of_no_known_kind_gets_the_list_of_kinds(place, tmp_path, save):
    save()
    code, text = place(next(tmp_path.iterdir()).name, "--ranks", "4")
    assert (code, len(text.splitlines()), "FastDeploy's totals" in text) == (2, 7, True)


def without_rank_0():
    save_statistics("x", LOADS)
    Path("x/rank0.safetensors").unlink()


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda: save_json("x", {"logical_count": [[1, 2], [3]]}), "must be numbers"),
        (lambda: save_json("x", {"logical_count": [[1, "2" * 1000]]}), "must be numbers"),
        (lambda: save_json("x", {"logical_count": [[1, -2]]}), "negative"),
        (lambda: save_json("x", {"logical_count": [[0, 0]]}), "counts no tokens"),
        (lambda: save_json("x", {"tokens_per_expert_stats_list": [[1, 1]]}), "rearrange once"),
        (lambda: save_json("x", {"routes": [[[0, 10**11]]]}), "names expert"),
        (lambda: save_json("x", {"records": [], "last_physical_to_logical_map": []}), "mode stat"),
        (lambda: Path("x").write_text('{"logical_count": [[1,'), "cannot be read as JSON"),
        (lambda: Path("x").write_bytes(b"PK\3\4 cut"), "damaged"),
        (lambda: save_as_torch("x", "loads", RING, shape=(10**6, 3, 16)), "larger than its data"),
        (lambda: np.save("x", np.array([{}])), "cannot be read"),
        (without_rank_0, "lacks rank0"),
    ],
)
def test_a_damaged_dump_is_refused_with_the_cause(place, tmp_path, save, cause):
    save()
    code, text = place(next(tmp_path.iterdir()).name, "--ranks", "2")
    assert (code, cause in text) == (2, True), text


def test_routes_are_not_cut_into_more_micro_batches_than_memory_holds(place):
    np.savez("routes.npz", routes=np.tile(np.int16([0, 4095]), (40_000, 2, 1)))
    code, text = place("routes.npz", "--ranks", "2", "--tokens", "1")
    assert (code, "give more --tokens" in text) == (2, True), text


def test_the_dump_is_never_replaced_by_the_output(place):
    save_json("dump.json", {"logical_count": RING.tolist()})
    assert "holds the loads" in place("dump.json", "--ranks", "4", "-o", "./dump.json")[1]
