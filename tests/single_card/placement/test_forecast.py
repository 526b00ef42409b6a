import json
import shutil

import numpy as np
import pytest

from paddle_qb.placement import fit
from paddle_qb.placement.forecast import TooLittleData, forecast
from paddle_qb.placement.run_loads import read_loads
from paddle_qb.telemetry.load_sample import FOLDER, segment_files
from paddle_qb.telemetry.model_record import ORIGINAL, ModelRecord, RouterRecord
from tests.support.expert_loads import peak_of, simulated_loads, write_loads
from tests.support.launch import ROOT
from tests.support.run_logs import EVEN, UNEVEN, write_run

pytestmark = pytest.mark.usefixtures("short_search")
LOADS = simulated_loads(2, 60, 16, skew=0.5)


def test_the_last_third_is_judged_and_never_fitted_on(tmp_path):
    changed = np.concatenate([LOADS[:, :40], LOADS[:, 40:, ::-1]], axis=1)
    result = forecast(write_loads(tmp_path / "a", LOADS))
    other = forecast(write_loads(tmp_path / "b", changed))
    assert (result.fitted_on, result.judged_on, result.ranks, result.notes) == (40, 20, 4, [])
    np.testing.assert_array_equal(result.placement.slots, other.placement.slots)
    for found, loads in ((result, LOADS), (other, changed)):
        assert found.overall_now == pytest.approx(peak_of(loads[:, 40:], [range(16)] * 2, 4))
        assert found.overall_placed == pytest.approx(
            peak_of(loads[:, 40:], found.placement.slots, 4)
        )
        assert found.placed[1] == pytest.approx(
            peak_of(loads[1:, 40:], found.placement.slots[1:], 4)
        )
    assert result.worthwhile
    assert result.improvement == pytest.approx(1 - result.overall_placed / result.overall_now)


@pytest.mark.parametrize("tokens", [5, 2000])
def test_loads_that_differ_by_chance_alone_have_nothing_to_gain(tmp_path, tokens):
    for seed in range(5):
        loads = simulated_loads(1, 60, 16, skew=0, together=0, tokens=tokens, seed=seed)
        result = forecast(write_loads(tmp_path / str(seed), loads, per_step=30))
        assert not result.worthwhile
        assert (
            "would not help" if result.improvement < 0.01 else "could be chance"
        ) in result.summary()


def test_a_gain_in_one_of_few_micro_batches_is_not_called_nothing(tmp_path):
    loads = np.array([[[9, 9, 1, 1]] * 5 + [[5, 5, 5, 5]]])
    result = forecast(write_loads(tmp_path, loads, ranks=2))
    assert (result.worthwhile, result.overall_now, result.overall_placed) == (False, 1.4, 1)
    assert "could be chance" in result.summary()


def test_a_quick_forecast_has_the_full_ones_figures_for_a_few_layers(tmp_path):
    write_loads(tmp_path, simulated_loads(16, 12, 8))
    full, quick = forecast(tmp_path), forecast(tmp_path, quick=True)
    assert (quick.layers, quick.placement) == (full.layers[1::2], None)
    np.testing.assert_array_equal(quick.placed, full.placed[1::2])


@pytest.mark.parametrize(("top_groups", "kept"), [(1, 2), (2, 1)])
def test_the_runs_groups_are_kept_if_they_limit_routing(tmp_path, top_groups, kept):
    write_loads(tmp_path, LOADS, num_groups=[2, 2], top_groups=[top_groups] * 2)
    assert forecast(tmp_path).placement.num_groups == kept


def test_loads_from_before_a_resume_are_used_only_on_request(tmp_path):
    renumbered = LOADS[:, :, ::-1]
    write_loads(tmp_path, LOADS)
    write_loads(tmp_path, renumbered[:, :12], first_step=8)
    run = read_loads(tmp_path)
    np.testing.assert_array_equal(run.layers[0].loads, renumbered[0, :12])
    assert "since the resume at step 8" in run.notes[0]
    run = read_loads(tmp_path, across_resumes=True)
    np.testing.assert_array_equal(run.layers[0].loads, [*LOADS[0, :42], *renumbered[0, :12]])
    assert run.notes == []


def test_a_resume_without_micro_batches_does_not_pass_off_the_earlier_ones(tmp_path):
    write_loads(tmp_path, LOADS)
    write_run(tmp_path, lambda _: {"a": EVEN}, range(11, 21), every=1)
    run = read_loads(tmp_path)
    assert (run.whole_steps, run.layers[0].loads.tolist()) == (True, [EVEN] * 10)


def test_a_stage_that_has_not_logged_since_the_resume_is_left_out(tmp_path):
    for stage in (0, 1):
        write_loads(tmp_path, LOADS[:1], stage=stage, stages=2)
    names = [f"stage {stage}: model.layers.1.mlp.gate" for stage in (0, 1)]
    assert forecast(tmp_path).layers == names
    write_loads(tmp_path, LOADS[:1], first_step=11, stage=0, stages=2)
    result = forecast(tmp_path)
    assert (len(result.layers), result.is_complete) == (1, False)
    assert "stages without recent loads: 1" in result.notes[-1]


def test_where_stages_share_one_name_every_layer_is_named_with_its_stage(tmp_path):
    write_loads(tmp_path, LOADS, stage=0, stages=2)
    write_loads(tmp_path, LOADS[:1], stage=1, stages=2)
    names = [f"stage {stage}: model.layers.{n}.mlp.gate" for stage, n in ((0, 1), (0, 2), (1, 1))]
    assert forecast(tmp_path).layers == names


def test_a_layer_without_tokens_and_a_damaged_file_are_left_out_and_named(tmp_path):
    write_loads(tmp_path, np.tile(LOADS * [[[1]], [[0]]], (1, 2, 1)))
    segment_files(tmp_path)[0].path.write_bytes(b"PK")
    result = forecast(tmp_path)
    assert result.placement.layers == ["model.layers.1.mlp.gate"]
    assert result.notes[0] == "Damaged files of micro-batches were left out: 1."
    assert result.notes[1].endswith("experts: model.layers.2.mlp.gate.")


def test_without_a_sample_whole_steps_are_used_and_it_says_so(tmp_path):
    write_loads(tmp_path, LOADS, num_groups=[2, 2], top_groups=[1, 1])
    shutil.rmtree(tmp_path / FOLDER)
    result = forecast(tmp_path)
    assert (result.whole_steps, result.judged_on, result.placement.num_groups) == (True, 3, 2)
    np.testing.assert_array_equal(read_loads(tmp_path).layers[0].loads.sum(0), LOADS[0].sum(0))
    assert "whole steps" in result.notes[0]
    assert "little data" in result.notes[1]


def test_whole_steps_are_the_routine_ones_and_a_damaged_record_is_counted(tmp_path):
    write_run(tmp_path, lambda step: {"a": UNEVEN if step == 25 else EVEN}, expert_parallel=2)
    path = tmp_path / "balance-0.jsonl"
    *lines, last = path.read_text().splitlines()
    path.write_text(
        "\n".join([*lines, last[:50], json.dumps(json.loads(last) | {"load": [[1, None]]})])
    )
    run = read_loads(tmp_path)
    assert run.layers[0].loads.tolist() == [EVEN] * 10
    assert run.notes[-2:] == [
        "Damaged records were left out: 1.",
        "Damaged lines of balance-0.jsonl were left out: 1.",
    ]


def test_a_run_of_the_first_release_is_placed_by_its_whole_steps():
    result = forecast(ROOT / "tests/fixtures/format_1/run", 2, across_resumes=True)
    assert (result.whole_steps, result.layers, result.placement.num_experts) == (
        True,
        ["0", "1"],
        8,
    )
    assert "--num-groups" in result.notes[1]


def test_a_run_that_allows_no_forecast_says_why(tmp_path):
    def reason(folder, ranks=None):
        with pytest.raises(TooLittleData) as error:
            forecast(folder, ranks)
        return str(error.value)

    assert "no experts' loads" in reason(tmp_path)
    assert "Too little data: 5 micro-batches" in reason(write_loads(tmp_path / "a", LOADS[:, :5]))
    assert "--ranks" in reason(write_loads(tmp_path / "b", LOADS, ranks=1))
    assert "16 experts do not divide evenly among 3 ranks" in reason(tmp_path / "b", 3)
    assert "EP degree 1" in forecast(tmp_path / "b", 4).notes[0]


@pytest.mark.parametrize("whole_steps", [False, True])
def test_ranks_that_do_not_compute_their_own_experts_get_no_figure(tmp_path, whole_steps):
    write_loads(tmp_path, LOADS, rank_peak_note="it copies experts")
    if whole_steps:
        shutil.rmtree(tmp_path / FOLDER)
    for ranks in (None, 4):
        with pytest.raises(TooLittleData, match="it copies experts"):
            forecast(tmp_path, ranks)
    assert "it copies experts" in forecast(tmp_path, 2).notes[-1]


def record(stored_as, numbering=ORIGINAL, ties=None):
    """`stored_as` gives the number in the checkpoint of each name in the log."""
    routers = {
        name: RouterRecord(f"model.layers.{number}.mlp.gate", tie=(ties or {}).get(name))
        for name, number in stored_as.items()
    }
    return {"names": list(stored_as), "model": ModelRecord(routers, "qwen3_moe", "", numbering)}


def test_layers_are_named_as_in_the_checkpoint_and_the_placement_carries_the_record(tmp_path):
    write_loads(tmp_path, LOADS[:1], stage=0, stages=2, **record({"1.mlp.gate": 3}))
    write_loads(tmp_path, LOADS[1:], stage=1, stages=2, **record({"1.mlp.gate": 7}))
    placement = forecast(tmp_path).placement
    assert placement.layers == ["model.layers.3.mlp.gate", "model.layers.7.mlp.gate"]
    assert (list(placement.model.routers), placement.model.numbering) == (
        placement.layers,
        ORIGINAL,
    )


def test_routers_that_share_weights_get_one_order_fitted_on_their_summed_loads(tmp_path):
    loads = np.concatenate([simulated_loads(3, 60, 16, skew=0.5), np.zeros((1, 60, 16), int)])
    ties = dict.fromkeys("bcd", "shared")
    write_loads(tmp_path, loads, **record({"a": 0, "b": 1, "c": 2, "d": 3}, ties=ties))
    result = forecast(tmp_path)
    expected = fit([loads[0, :40], loads[1, :40] + loads[2, :40]], 4).slots
    np.testing.assert_array_equal(result.placement.slots, expected[[0, 1, 1, 1]])
    assert result.placed[2] == pytest.approx(peak_of(loads[2:3, 40:], expected[1:], 4))


def test_a_router_that_two_stages_share_is_one_layer(tmp_path):
    for stage in (0, 1):
        write_loads(tmp_path, LOADS[stage : stage + 1], stage=stage, stages=2, **record({"a": 5}))
    (layer,) = read_loads(tmp_path).layers
    np.testing.assert_array_equal(layer.loads, LOADS.sum(axis=0))


@pytest.mark.parametrize("before", [ORIGINAL, None, "0123"])
def test_loads_under_another_numbering_are_left_out_even_on_request(tmp_path, before):
    write_loads(tmp_path, LOADS[:1, :30], **record({"a": 0}, before))
    write_loads(tmp_path, LOADS[:1, 30:42], first_step=6, **record({"a": 0}, "abcd"))
    write_loads(tmp_path, LOADS[:1, 42:], first_step=8, **record({"a": 0}, "abcd"))
    run = read_loads(tmp_path, across_resumes=True)
    np.testing.assert_array_equal(run.layers[0].loads, LOADS[0, 30:])
    assert "from before step 6 were left out" in run.notes[0]


@pytest.mark.parametrize("stages", [(0, 1), (1, 0)])
def test_a_resume_that_adds_or_drops_fleet_keeps_all_samples(tmp_path, stages):
    write_loads(tmp_path, LOADS[:, :30], stages=stages[0])
    write_loads(tmp_path, LOADS[:, 30:], stages=stages[1], first_step=6)
    np.testing.assert_array_equal(
        read_loads(tmp_path, across_resumes=True).layers[1].loads, LOADS[1]
    )


def test_a_resume_as_a_pipeline_keeps_all_samples_under_the_checkpoints_names(tmp_path):
    write_loads(tmp_path, LOADS[:, :30], **record({"layers.0.gate": 0, "layers.1.gate": 1}))
    for stage in (0, 1):
        place = {"stage": stage, "stages": 2, "first_step": 6}
        write_loads(tmp_path, LOADS[stage : stage + 1, 30:], **place, **record({"1.gate": stage}))
    run = read_loads(tmp_path, across_resumes=True)
    np.testing.assert_array_equal([layer.loads for layer in run.layers], LOADS)
