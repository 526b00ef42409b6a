import json
import tracemalloc

import pytest

from paddle_qb.placement import Placement

STORED = {
    "format": 1,
    "ranks": 2,
    "num_groups": 2,
    "layers": ["层 3"],
    "slots": [[3, 2, 0, 1, 0, 3]],
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_is_read_and_written_alike(tmp_path, encoding):
    path = tmp_path / "placement.json"
    path.write_bytes(json.dumps(STORED, ensure_ascii=False, indent=1).encode(encoding))
    placement = Placement.load(path)
    assert (placement.num_experts, placement.spare, placement.layers) == (4, 1, ["层 3"])
    placement.save(path)
    assert json.loads(path.read_text()) == STORED


def test_whole_numbers_saved_as_floats_are_read(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(json.dumps(STORED), parse_int=float)))
    assert json.loads(Placement.load(tmp_path / "p.json").to_json(), parse_float=str) == STORED


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "format 2.*upgrade"),
        ({"format": "1"}, "format must be 1"),
        ({"ranks": True}, "ranks must be a whole number"),
        ({"ranks": 4}, "do not divide evenly among 4 ranks"),
        ({"layers": "a"}, "list of names"),
        ({"layers": ["a", "a"], "slots": [[0, 1]] * 2}, "different names"),
        ({"slots": [[0, 1], [0]]}, "same number of slots"),
        ({"slots": [[0, 1, 2, 3.5]]}, "experts' numbers"),
        ({"slots": [[0, 1, 2, -1]]}, "experts' numbers"),
        ({"slots": [[0, 1, 2, 10**12]]}, "do not divide"),
        ({"slots": [[0, 1, 3, 0, 1, 3]]}, "'层 3': expert 2 has no slot"),
        ({"slots": [[0, 1, 2, 2, 3, 3]]}, "rank 1 holds two copies"),
        ({"slots": [[0, 2, 1, 3]]}, "groups are not whole"),
    ],
)
def test_a_wrong_file_is_refused_with_its_path_and_the_cause(tmp_path, change, cause):
    (tmp_path / "wrong.json").write_text(json.dumps(STORED | change))
    with pytest.raises(ValueError, match=f"wrong.json: .*{cause}"):
        Placement.load(tmp_path / "wrong.json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"physical_to_logical_map": [[0, 1]]}', "given no --format"),
        (b"num_slots: 8\n", "not a placement"),
        (b"\xff\x80\x81", "not a placement"),
        (b"[" * 100_000, "not a placement"),
    ],
    ids=["a server's map", "YAML", "binary", "nested"],
)
def test_another_kind_of_file_is_refused(tmp_path, content, cause):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        Placement.load(tmp_path / "other")


@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        (lambda: json.dumps([["x" * 400_000, *[0] * 100_000]]), "experts' numbers"),
        (lambda: "[" + "[]," * 21_000_000 + "[]]", "larger than the limit"),
        (lambda: "[" + "[]," * 2_000_000 + "[]]", "more values or lists than any model"),
        (lambda: f"[[0, {10**11}]]", "do not divide"),
        (lambda: f"[[0, {10**40}]]", "experts' numbers"),
        (lambda: json.dumps([list(range(100_000))]), "more than the limit"),
    ],
    ids=["a long string", "63 MB of lists", "6 MB of lists", "huge", "beyond int64", "many"],
)
def test_a_file_that_would_take_much_memory_is_refused_without_taking_it(tmp_path, slots, cause):
    text = json.dumps(STORED | {"slots": None}).replace("null", slots())
    (tmp_path / "large.json").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause) as error:
            Placement.load(tmp_path / "large.json")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    assert len(str(error.value)) < 400


def test_a_placement_for_nodes_may_mix_groups_and_keeps_its_nodes_in_its_file(tmp_path):
    Placement([[0, 2, 1, 3, 0, 1]], 3, 2, ranks_per_node=3).save(tmp_path / "p.json")
    placement = Placement.load(tmp_path / "p.json")
    assert (placement.ranks_per_node, placement.spare, placement.num_experts) == (3, 1, 4)


def test_only_an_expert_that_comes_to_another_rank_counts_as_a_move():
    start = Placement([[0, 1, 2, 3]] * 2, 2, layers=["a", "b"])
    moved = Placement([[0, 2, 1, 3], [1, 0, 3, 2]], 2, layers=["b", "a"])
    assert moved.moves_from(start).tolist() == [2, 0]
