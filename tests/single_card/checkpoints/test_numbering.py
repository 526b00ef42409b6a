"""The record of a numbering: where it is kept, and what it refuses."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_qb.checkpoints.numbering import CONFIG_KEY, FILE_NAME, Numbering
from paddle_qb.cli import main
from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import ORIGINAL
from tests.support.checkpoints import (
    BLOCK,
    EXPERTS,
    HIDDEN,
    ONE_LAYER,
    ORDER,
    QWEN,
    block,
    configured,
    contents,
    recorded,
    renumbered,
    saved,
    shuffled,
    values,
)

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format_1" / "renumbering"


def fitted_on(numbering, seed=0):
    return shuffled(1, seed=seed, model=recorded(numbering))


@pytest.fixture
def placed(tmp_path):
    renumber(saved(tmp_path / "base", block()), tmp_path / "placed", ONE_LAYER)
    return tmp_path / "placed"


def test_a_second_placement_applies_once_and_both_are_undone_at_once(placed, tmp_path):
    second = fitted_on(Numbering.load(placed).digest)
    result = renumber(placed, tmp_path / "2", second)
    assert result.numbering.layers == {BLOCK: ORDER[second.slots[0]].tolist()}
    for again in (second, ONE_LAYER):
        with pytest.raises(ValueError, match="has this placement already"):
            renumber(tmp_path / "2", tmp_path / "3", again, refitted=True)
    renumber(tmp_path / "2", tmp_path / "3", Numbering())
    assert contents(tmp_path / "3") == contents(tmp_path / "base")
    with pytest.raises(ValueError, match="records no renumbering"):
        renumber(tmp_path / "3", tmp_path / "4", Numbering())


def test_a_placement_is_only_for_the_numbering_that_it_was_fitted_on(placed, tmp_path):
    for checkpoint, numbering, cause in [
        (placed, ORIGINAL, "saw the original numbers"),
        (placed, None, "did not record which numbers"),
        (placed, "another", "is numbered differently"),
        (tmp_path / "base", Numbering.load(placed).digest, "records no renumbering"),
    ]:
        with pytest.raises(ValueError, match=cause):
            renumber(checkpoint, tmp_path / "out", fitted_on(numbering))
    assert renumber(placed, tmp_path / "out", fitted_on(None), refitted=True).moved


def test_it_survives_a_library_that_keeps_only_the_config(placed, tmp_path):
    numbering, config = Numbering.load(placed), placed / "config.json"
    (placed / FILE_NAME).unlink()
    config.write_text(json.dumps(json.loads(config.read_text()), indent=4, sort_keys=True))
    assert Numbering.load(placed) == numbering
    renumber(placed, tmp_path / "back", Numbering())
    assert json.loads((tmp_path / "back" / "config.json").read_text()) == QWEN
    weights = (folder / "model.safetensors" for folder in (tmp_path / "back", tmp_path / "base"))
    assert len({file.read_bytes() for file in weights}) == 1


def test_a_checkpoint_without_a_config_has_the_numbering_of_its_jobs_model(placed, tmp_path):
    checkpoint = saved(tmp_path / "checkpoint-5", load_file(placed / "model.safetensors"), None)
    with pytest.raises(ValueError, match="has this placement already"):
        renumber(checkpoint, tmp_path / "out", ONE_LAYER, config=placed / "config.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_rest_of_a_config_stays_byte_for_byte(encoding, tmp_path):
    text = '\r\n{\r\n\t"model_type" : "mixtral", "note": "模型 {", "eps": 1E-6\r\n}'
    source = saved(tmp_path / "source", block())
    (source / "config.json").write_bytes(text.encode(encoding))
    renumber(source, tmp_path / "placed", ONE_LAYER)
    config = json.loads((tmp_path / "placed" / "config.json").read_bytes())
    assert config.pop(CONFIG_KEY) and config == json.loads(text)
    renumber(tmp_path / "placed", tmp_path / "back", Numbering())
    assert contents(tmp_path / "back") == contents(source)


def test_it_does_not_publish_the_folder_that_was_observed(tmp_path):
    renumbered(tmp_path, block(), shuffled(1, model=recorded(source="/home/private")))
    assert not any(b"private" in each for each in contents(tmp_path / "placed").values())


def test_a_language_model_that_is_loaded_alone_keeps_it(tmp_path):
    renumbered(tmp_path, block(), config={"model_type": "qwen3_vl_moe", "text_config": QWEN})
    section = json.loads((tmp_path / "placed" / "config.json").read_text())["text_config"]
    assert Numbering.load(configured(tmp_path / "alone", section)) == Numbering.load(
        tmp_path / "placed"
    )


def test_a_record_that_a_later_save_left_behind_is_not_believed(placed):
    with pytest.raises(ValueError, match="left over from another model"):
        Numbering.load(saved(placed, block()))


def test_what_is_undone_without_a_config_says_that_it_is_original(placed, tmp_path):
    (config := tmp_path / "config.json").write_bytes((placed / "config.json").read_bytes())
    (placed / "config.json").unlink()
    renumber(placed, tmp_path / "back", Numbering())
    assert renumber(tmp_path / "back", tmp_path / "again", ONE_LAYER, config=config).moved


def test_two_records_that_differ_are_refused(placed):
    (placed / FILE_NAME).write_text(Numbering({BLOCK: ORDER[::-1].tolist()}).to_json())
    with pytest.raises(ValueError, match="give different numberings"):
        Numbering.load(placed)


def adapter_in(folder, base):
    """As PaddleFormers saves one, with its base's config; or as PEFT does, without."""
    prefix = f"base_model.model.{BLOCK}"
    lora = {f"{prefix}.experts.{n}.w1.lora_A.weight": values(8, HIDDEN) for n in range(8)}
    lora |= {f"{prefix}.gate.lora_A.weight": values(8, HIDDEN)}
    lora |= {f"{prefix}.gate.lora_B.weight": values(8, 8)}
    return saved(folder, lora, base and json.loads((base / "config.json").read_text()))


def doctor(checkpoint, adapter, *options):
    return main(["doctor", *map(str, [checkpoint, "--adapter", adapter, *options])])


def test_an_adapter_is_flagged_until_it_follows_its_base(placed, tmp_path, capsys):
    base, new = tmp_path / "base", tmp_path / "new"
    adapter = adapter_in(tmp_path / "a'; b", base)
    assert (doctor(base, adapter), doctor(placed, adapter)) == (0, 1)
    *remedy, _ = shlex.split(capsys.readouterr().out.partition(": paddle-qb")[2])
    assert main([*remedy, str(new)]) == 0
    assert (doctor(base, new), doctor(placed, new)) == (1, 0)

    lora, found = (load_file(folder / "model.safetensors") for folder in (adapter, new))
    prefix = f"base_model.model.{BLOCK}"
    for own, expected in {
        "experts.0.w1.lora_A.weight": lora[f"{prefix}.experts.{ORDER[0]}.w1.lora_A.weight"],
        "gate.lora_A.weight": lora[f"{prefix}.gate.lora_A.weight"],
        "gate.lora_B.weight": lora[f"{prefix}.gate.lora_B.weight"][ORDER],
    }.items():
        np.testing.assert_equal(found[f"{prefix}.{own}"], expected)
    assert main(["renumber", str(new), "--like", str(base), "-o", str(tmp_path / "old")]) == 0
    assert contents(tmp_path / "old") == contents(adapter)


def test_an_adapter_that_was_trained_on_the_copy_fits_only_the_copy(placed, tmp_path):
    adapter = adapter_in(tmp_path / "adapter", placed)
    assert (doctor(tmp_path / "base", adapter), doctor(placed, adapter)) == (1, 0)


def test_an_adapter_without_a_record_has_an_unknown_numbering(placed, tmp_path, capsys):
    adapter, base = adapter_in(tmp_path / "adapter", None), tmp_path / "base"
    assert (doctor(base, adapter), doctor(placed, adapter)) == (2, 2)
    assert "cannot tell" in capsys.readouterr().out
    assert [doctor(each, adapter, "--trained-on", base) for each in (base, placed)] == [0, 1]
    follow = ["renumber", str(adapter), "--like", str(placed), "--out", str(tmp_path / "new")]
    assert main(follow) == 2
    assert main([*follow, "--config", str(base / "config.json")]) == 0
    assert doctor(placed, tmp_path / "new") == 0


def test_an_adapter_of_attention_fits_any_numbering(placed, tmp_path):
    lora = {"model.layers.0.self_attn.q_proj.lora_A.weight": values(2, HIDDEN)}
    assert doctor(placed, saved(tmp_path / "adapter", lora, None)) == 0


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (None, "does not exist"),
        ([], "holds no"),
        (["config.json"], "holds no"),
        (["model.safetensors"], "does not say"),
    ],
)
def test_like_needs_a_checkpoint_that_knows_its_numbers(files, cause, placed, tmp_path, capsys):
    other = tmp_path / "other"
    if files is not None:
        other.mkdir()
        for name in files:
            (other / name).symlink_to(tmp_path / "base" / name)
    assert main(["renumber", str(placed), "--like", str(other), "-o", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err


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
        ("[" + "[]," * 6_000_000, "larger than the limit"),
        (Numbering({BLOCK: [0, 0]}).to_json(), "each expert's number once"),
        (Numbering({BLOCK: [1, 0]}).to_json(), "experts, not"),
    ],
    ids=["cut", "newer", "huge", "repeats", "short"],
)
def test_a_damaged_record_is_refused(text, cause, tmp_path):
    (saved(tmp_path / "source", block()) / FILE_NAME).write_text(text)
    with pytest.raises(ValueError, match=cause):
        renumber(tmp_path / "source", tmp_path / "placed", Numbering())


def test_what_release_0_2_renumbered_is_undone_and_placed_again(tmp_path):
    old, placement = FIXTURES / "placed", Placement.load(FIXTURES / "placement.json")
    assert [*Numbering.load(old).layers.values()] == placement.slots.tolist()
    renumber(old, tmp_path / "back", Numbering())
    assert contents(tmp_path / "back") == contents(FIXTURES / "original")
    result = renumber(FIXTURES / "original", tmp_path / "placed", placement)
    assert result.numbering == Numbering.load(old)
    weights = {(each / "model.safetensors").read_bytes() for each in (old, tmp_path / "placed")}
    assert len(weights) == 1
    with pytest.raises(ValueError, match="has this placement already"):
        renumber(old, tmp_path / "twice", placement)


def test_an_adapter_of_release_0_2_is_told_from_one_that_says_nothing(tmp_path):
    old = FIXTURES / "placed"
    assert doctor(old, FIXTURES / "adapter") == 0
    assert doctor(FIXTURES / "original", FIXTURES / "adapter") == 1
    assert doctor(old, adapter_in(tmp_path, old)) == 2  # That config has no numbering to pass on.


def test_a_config_of_release_0_2_stands_for_the_record_beside_it(tmp_path):
    old = FIXTURES / "placed"
    adapter = saved(
        tmp_path / "adapter", load_file(FIXTURES / "adapter" / "adapter_model.safetensors"), None
    )
    assert not renumber(
        adapter, tmp_path / "new", Numbering.load(old), config=old / "config.json"
    ).moved
