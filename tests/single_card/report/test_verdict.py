import math
from dataclasses import replace

import numpy as np
import pytest

from paddle_qb.report.balance import unbalanced_layers
from paddle_qb.report.reading import read_run
from paddle_qb.telemetry.run_log import RunLogWriter
from tests.single_card.report.contents import said
from tests.support.run_logs import EVEN, UNEVEN, stats_of, with_max_vio, write_run

LONG = range(10, 1001, 10)


def with_idle(*experts):
    return [0 if expert in experts else 1000 for expert in range(8)]


def test_a_run_that_settles_is_balanced_despite_a_spike(tmp_path):
    write_run(tmp_path, lambda step: {"a": UNEVEN if step < 25 or step == 70 else EVEN})
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 30."
    assert words[2] == "good: No expert is dead."
    assert words[3].startswith("note: MaxVio spiked in 1 step: it jumped beyond a layer's noise")
    assert words[3].endswith("The largest spike is in step 70, from 0.00 to 3.00 in a.")


def test_the_highest_max_vio_is_named_where_it_was_no_spike(tmp_path):
    max_vios = {2: 0.9, 70: 0.5}
    write_run(tmp_path, lambda step: {"a": with_max_vio(max_vios.get(step, 0.1))})
    assert said(tmp_path)[3].endswith(
        "step 70, from 0.100 to 0.500 in a. "
        "The highest MaxVio after the first step is 0.900, in steps 2 to 10 in a."
    )


def test_the_worst_layer_and_since_when(tmp_path):
    write_run(tmp_path, lambda step: {"fine": EVEN, "worst": UNEVEN if step > 55 else EVEN})
    headline, detail, *_ = said(tmp_path)
    assert headline == "bad: Unbalanced now in 1 of 2 layers, since step 60."
    assert "worst layer is worst" in detail
    assert "4.00 times its share (MaxVio 3.00). The mean of all layers is 1.50" in detail


def test_each_unbalanced_layer_has_its_own_onset(tmp_path):
    def loads_at(step):
        return {"early": with_max_vio(0.9 * (step >= 20)), "worst": with_max_vio(3 * (step >= 70))}

    write_run(tmp_path, loads_at)
    headline, worst, others, *_ = said(tmp_path)
    assert headline == "bad: Unbalanced now in 2 of 2 layers, the first since step 20."
    assert worst.startswith("bad: The worst layer is worst, unbalanced since step 70:")
    assert others == "bad: Also unbalanced: | early: MaxVio 0.900, since step 20"


def write_max_vios(folder, max_vios):
    """A record for each, at steps 10, 20 and so on."""
    steps = range(10, 10 * len(max_vios) + 1, 10)
    write_run(folder, lambda step: {"a": with_max_vio(max_vios[step // 10 - 1])}, steps)


@pytest.mark.parametrize(("before", "records"), [(0.4, 1), (0.1, 15), (0.4, 60), (0.1, 150)])
def test_a_collapse_in_the_last_steps_is_not_averaged_away(tmp_path, before, records):
    calm = before * np.random.default_rng(0).uniform(0.8, 1.2, 1000 - records)
    write_max_vios(tmp_path, [*calm, *[2.7] * records])
    headline, worst, *_ = said(tmp_path)
    assert headline == f"bad: Unbalanced now in 1 of 1 layer, since step {10_010 - 10 * records:,}."
    assert "(MaxVio 2.70)" in worst


@pytest.mark.parametrize("spike", [[40], [60, 25, 8]])
def test_an_earlier_spike_does_not_hide_a_collapse(tmp_path, spike):
    max_vios = np.random.default_rng(0).uniform(0.08, 0.12, 1000)
    max_vios[930 : 930 + len(spike)], max_vios[985:] = spike, 2.7

    def loads_at(step):
        max_vio = max_vios[step // 10 - 1]
        return {"a": [round(63_000 * (1 + max_vio)), *[round(63_000 - 1000 * max_vio)] * 63]}

    words = said(write_run(tmp_path, loads_at, range(10, 10_001, 10)))
    assert words[0] == "bad: Unbalanced now in 1 of 1 layer, since step 9,860."


def test_an_unbalanced_run_that_gets_worse_is_given_its_present_figure(tmp_path):
    write_max_vios(tmp_path, [0.7] * 985 + [2.7] * 15)
    headline, worst, *_ = said(tmp_path)
    assert headline == "bad: Unbalanced now in 1 of 1 layer, since step 10."
    assert "in steps 9,860 to 10,000" in worst
    assert "(MaxVio 2.70)" in worst


@pytest.mark.parametrize(("bad", "after"), [(30, 10), (10, 45), (500, 6)])
def test_a_run_that_has_just_recovered_is_balanced(tmp_path, bad, after):
    write_max_vios(tmp_path, [0.1] * (1000 - bad - after) + [5] * bad + [0.1] * after)
    assert said(tmp_path)[0] == f"good: Balanced since step {10_010 - 10 * after:,}."


def test_one_easy_batch_is_no_recovery(tmp_path):
    write_max_vios(tmp_path, [2] * 199 + [0.1])
    assert said(tmp_path)[0] == "bad: Unbalanced now in 1 of 1 layer, since step 10."


def test_a_noisy_run_keeps_its_verdict_wherever_its_log_ends(tmp_path):
    write_max_vios(tmp_path, np.random.default_rng(0).lognormal(math.log(0.22), 0.3, 400))
    run = read_run(tmp_path, "run")
    (layer,) = run.layers
    for end in range(100, 400):
        cut = replace(run, layers=[replace(layer, series=layer.series[:end])])
        assert not unbalanced_layers(cut), end


def test_a_small_last_batch_is_no_collapse(tmp_path):
    random = np.random.default_rng(0)
    write_run(tmp_path, lambda step: {"a": random.poisson(4 if step == 1000 else 4000, 64)}, LONG)
    assert said(tmp_path)[0] == "good: Balanced since step 10."


def test_the_noise_of_a_tiny_batch_is_not_called_unbalanced(tmp_path):
    random = np.random.default_rng(0)
    write_run(tmp_path, lambda _: {"a": random.poisson(6, 64)})
    assert said(tmp_path)[0] == "good: Balanced since step 1."


def test_dead_experts_are_dated_to_the_step_across_a_resume(tmp_path):
    def loads_at(step):
        idle = [5] * (step >= 33) + [2] * (step >= 77 or step < 20) + [1] * (step >= 98)
        return {"a": EVEN, "b": with_idle(*idle)}

    write_run(tmp_path, loads_at, range(1, 66))
    write_run(tmp_path, loads_at, range(51, 101))
    words = said(tmp_path)
    assert words[0] == "bad: 2 dead experts in 1 layer, the first since step 33."
    assert words[1].endswith("| b: experts 5 (since step 33), 2 (since step 77)")
    assert "good: No expert is dead." not in words


def test_the_dead_experts_of_every_layer_are_listed(tmp_path):
    loads = {"a": with_idle(1), "b": EVEN, "c": with_idle(2), "d": with_idle(3, 7)}
    write_run(tmp_path, lambda _: loads)
    assert said(tmp_path)[1].split(" | ")[1:] == [
        "a: expert 1 (since step 1)",
        "c: expert 2 (since step 1)",
        "d: experts 3, 7 (since step 1)",
    ]


def test_a_layer_without_tokens_is_unknown_not_balanced_or_dead(tmp_path):
    write_run(tmp_path, lambda _: {"a": [0] * 8})
    assert said(tmp_path) == [
        "warn: No verdict on balance: no layer has counted a token lately.",
        "warn: No token was counted lately in a.",
    ]


def test_trouble_is_named_with_its_step(tmp_path):
    def stats_at(step):
        skipped, bad_rows = step in (12, 13), 4 * (step == 47)
        return stats_of({"a": EVEN}, bad_rows=bad_rows, skipped=skipped, updated=step < 60)

    write_run(tmp_path, stats_at, loss_at=lambda step: math.nan if step >= 88 else 2, stages=3)
    RunLogWriter(tmp_path, "extra").append("balance", 1, layers=None)
    words = "\n".join(said(tmp_path))
    assert words.startswith("bad: loss has not been finite since step 88.")
    for expected in (
        "4 rows of scores could not be counted",
        "first in a by step 50",
        "skipped the update in 2 steps",
        "not updated the bias lately in any layer",
        "no log of pipeline stages 1, 2.",
        "1 damaged record.",
    ):
        assert expected in words


@pytest.mark.parametrize("damage", ["1e999", '"n/a"', "[]", "1,2"])
def test_a_damaged_number_costs_only_its_record(tmp_path, damage):
    path = write_run(tmp_path, lambda _: {"a": EVEN}) / "balance-0.jsonl"
    path.write_text(path.read_text().replace('"bad_rows":[0]', f'"bad_rows":[{damage}]', 1))
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 10."
    assert "warn: Left out: 1 damaged record." in words


def test_stages_that_name_their_layers_alike_stay_apart(tmp_path):
    write_run(tmp_path, lambda _: {"0": EVEN, "first": EVEN}, stage=0, stages=2)
    write_run(tmp_path, lambda _: {"0": UNEVEN}, stage=1, stages=2)
    layers = read_run(tmp_path, "run").layers
    expected = {"stage 0: 0": 0, "first": 0, "stage 1: 0": 3}
    assert {layer.name: layer.max_vio for layer in layers} == expected


def test_a_layer_moved_by_a_resume_with_fewer_stages_is_one_layer(tmp_path):
    write_run(tmp_path, lambda _: {"a": EVEN}, stage=0, stages=2)
    write_run(tmp_path, lambda _: {"b": UNEVEN}, stage=1, stages=2)
    write_run(tmp_path, lambda _: {"a": EVEN, "b": EVEN}, range(31, 51), stages=1)
    run = read_run(tmp_path, "run")
    assert [layer.name for layer in run.layers] == ["a", "b"]
    assert run.steps.tolist() == [1, 10, 20, 30, 31, 40, 50]
    assert run.table("max_vio")[1].tolist() == [3, 3, 3, 3, 0, 0, 0]
    assert not run.missing_stages


def test_a_restart_with_fewer_stages_replaces_the_stages_that_are_gone(tmp_path):
    write_run(tmp_path, lambda _: {"a": UNEVEN}, stage=0, stages=2)
    write_run(tmp_path, lambda _: {"b": UNEVEN}, stage=1, stages=2, loss_at=lambda _: math.nan)
    write_run(tmp_path, lambda _: {"x": EVEN}, range(1, 51), loss_at=lambda _: 2)
    run = read_run(tmp_path, "run")
    assert [layer.name for layer in run.layers] == ["x"]
    assert run.metrics["loss"][1].tolist() == [2] * 50


def test_layers_that_a_resume_renamed_are_not_judged_by_their_past(tmp_path):
    write_run(tmp_path, lambda _: {"old": with_idle(0, 1, 2, 3)})
    write_run(tmp_path, lambda _: {"new": EVEN}, range(101, 201))
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 101."
    assert "warn: Not judged: the log of old ends by step 100." in words


def test_imbalance_that_every_log_step_misses_is_named(tmp_path):
    write_run(tmp_path, lambda step: {"a": UNEVEN if step % 2 else EVEN})
    assert "warn: Between log steps, MaxVio keeps rising to about 3.00 in a." in said(tmp_path)


def test_a_long_run_is_read_in_bounded_memory_and_keeps_its_ends(tmp_path):
    stats = stats_of({"a": EVEN})
    write_run(tmp_path, lambda _: stats, range(1, 1001), every=1)
    steps = [snapshot.step for snapshot in read_run(tmp_path, "run").layers[0].snapshots]
    assert (steps[0], steps[-1]) == (1, 1000)
    assert 200 <= len(steps) <= 401


@pytest.mark.parametrize(("last_move", "since"), [(0, 1), (45, 50), (100, None)])
def test_an_observed_bias_that_does_not_move_is_named(last_move, since, tmp_path):
    def stats_at(step):
        bias = np.arange(8) * (1 + min(step, last_move) * 1e-6)  # less than `loads` records show
        return stats_of({"a": EVEN}, bias=bias, updated=False, observed=np.array([True]))

    text = (
        f"warn: The job's own bias does not move in any layer: it is the same since step {since}."
    )
    found = [each for each in said(write_run(tmp_path, stats_at)) if "own bias" in each]
    assert found == ([text] if since else [])
