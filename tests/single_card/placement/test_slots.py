import json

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
