import math
import re

import numpy as np
import pytest

from paddle_qb.report.now import Series
from paddle_qb.report.reading import read_run
from paddle_qb.telemetry.balance_stream import BalanceStream
from paddle_qb.telemetry.run_log import RunLogWriter
from tests.single_card.report.contents import as_of_release_0_2, line, said
from tests.support.run_logs import EVEN, UNEVEN, stats_of, with_max_vio, write_run

LONG = range(10, 1001, 10)


def with_idle(*experts):
    return [0 if expert in experts else 1000 for expert in range(8)]


def write_max_vios(folder, max_vios, every=1):
    """With `every`, each value lasts that many steps."""
    steps = range(1, every * len(max_vios) + 1)
    return write_run(folder, lambda step: {"a": with_max_vio(max_vios[(step - 1) // every])}, steps)


def test_a_run_that_settles_is_balanced_despite_a_spike(tmp_path):
    write_run(tmp_path, lambda step: {"a": UNEVEN if step < 25 or step == 70 else EVEN})
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 25."
    assert "good: Worst MaxVio = 0.00 (steps 25 to 100)" in words
    assert "good: Dead experts = 0 ()" in words
    assert line(words, "spiked").endswith("largest spike is in step 70, from 0.00 to 3.00 in a.")


def test_balanced_since_names_no_step_in_which_another_layer_had_a_spike(tmp_path):
    def loads_at(step):
        return {"a": UNEVEN if step < 25 else EVEN, "b": UNEVEN if step == 25 else EVEN}

    assert said(write_run(tmp_path, loads_at))[0] == "good: Balanced since step 26."


def test_the_worst_layer_and_since_when(tmp_path):
    write_run(tmp_path, lambda step: {"fine": EVEN, "worst": UNEVEN if step > 55 else EVEN})
    words = said(tmp_path)
    assert words[0] == "bad: Unbalanced in 1 of 2 layers since step 56."
    assert "bad: Worst MaxVio = 3.00 (steps 56 to 100)" in words
    assert "is worst. The layers' mean MaxVio is 1.50" in line(words, "worst layer")


def test_each_unbalanced_layer_has_its_own_onset(tmp_path):
    def loads_at(step):
        return {"early": with_max_vio(0.9 * (step >= 23)), "worst": with_max_vio(3 * (step >= 77))}

    words = said(write_run(tmp_path, loads_at))
    assert words[0] == "bad: Unbalanced in 2 of 2 layers, the first since step 23."
    assert line(words, "Unbalanced layers").split(" | ")[1:] == [
        "worst: MaxVio 3.00, unbalanced since step 77",
        "early: MaxVio 0.900, unbalanced since step 23",
    ]


@pytest.mark.parametrize(("before", "steps"), [(0.4, 3), (0.1, 15), (0.4, 60), (0.1, 150)])
def test_a_collapse_in_the_last_steps_is_not_averaged_away(tmp_path, before, steps):
    calm = before * np.random.default_rng(0).uniform(0.8, 1.2, 1000 - steps)
    words = said(write_max_vios(tmp_path, [*calm, *[2.7] * steps]))
    assert words[0] == f"bad: Unbalanced in 1 of 1 layer since step {1001 - steps}."
    assert "Worst MaxVio = 2.70" in line(words, "Worst")


@pytest.mark.parametrize("steps", [1, 2])
def test_a_jump_that_is_too_brief_to_judge_still_leads(tmp_path, steps):
    words = said(write_max_vios(tmp_path, [0.1] * (100 - steps) + [2.7] * steps))
    assert words[0] == f"warn: MaxVio jumped to 2.70 at step {101 - steps}, in a."
    assert line(words, "Worst").startswith("warn: Worst MaxVio = 2.70 (step")
    assert words[-1].startswith("warn: Next: log a few more steps")


@pytest.mark.parametrize("spike", [[40], [60, 25, 8]])
def test_an_earlier_spike_neither_hides_a_collapse_nor_counts_as_one(spike):
    max_vios = np.random.default_rng(0).uniform(0.08, 0.12, 1000)
    max_vios[970 : 970 + len(spike)] = spike
    now = Series(np.arange(1000), max_vios, limit=0.5).now()
    assert (now.is_over, now.figure) == (False, pytest.approx(0.1, abs=0.01))
    max_vios[985:] = 2.7
    assert Series(np.arange(1000), max_vios, limit=0.5).now()[:4] == pytest.approx(
        (985, 999, 2.7, 985)
    )


def test_an_unbalanced_run_that_gets_worse_is_given_its_present_figure(tmp_path):
    words = said(write_max_vios(tmp_path, [0.7] * 385 + [2.7] * 15))
    assert words[0] == "bad: Unbalanced in 1 of 1 layer since step 1, and far more since step 386."
    assert "bad: Worst MaxVio = 2.70 (steps 386 to 400)" in words


@pytest.mark.parametrize(("bad", "after"), [(20, 10), (10, 45), (300, 3)])
def test_a_run_that_has_just_recovered_is_balanced(tmp_path, bad, after):
    words = said(write_max_vios(tmp_path, [0.1] * (400 - bad - after) + [5] * bad + [0.1] * after))
    assert words[0] == f"good: Balanced again since step {401 - after}."
    assert f"a was unbalanced in steps {401 - bad - after} to {400 - after}, with MaxVio 5.00" in (
        line(words, "recovered")
    )


def test_one_easy_batch_is_no_recovery(tmp_path):
    words = said(write_max_vios(tmp_path, [2] * 199 + [0.1]))
    assert words[0] == "bad: Unbalanced in 1 of 1 layer since step 1."


def test_a_noisy_run_keeps_its_verdict_wherever_its_log_ends():
    max_vios = np.random.default_rng(0).lognormal(math.log(0.22), 0.3, 400)
    for end in range(20, 400):
        now = Series(np.arange(end), max_vios[:end], limit=0.5).now()
        assert (now.is_over, now.since) == (False, 0), end


@pytest.mark.parametrize(
    ("records", "headline"),
    [
        ([0.1] * 48 + [2.7] * 2, "bad: Unbalanced in 1 of 1 layer since step 490."),
        ([0.1] * 49 + [2.7], "warn: MaxVio jumped to 2.70 at step 500, in a."),
        ([0.1] * 37 + [2.7] * 2 + [0.1], "good: Balanced again since step 400."),
    ],
)
def test_a_log_of_log_steps_alone_is_judged_by_the_same_rule(tmp_path, records, headline):
    assert said(as_of_release_0_2(write_max_vios(tmp_path, records, every=10)))[0] == headline


def test_a_small_last_batch_is_no_collapse(tmp_path):
    random = np.random.default_rng(0)
    write_run(tmp_path, lambda step: {"a": random.poisson(4 if step == 1000 else 4000, 64)}, LONG)
    assert said(tmp_path)[0] == "good: Balanced since step 10."


def test_the_noise_of_a_tiny_batch_is_not_called_unbalanced(tmp_path):
    random = np.random.default_rng(0)
    write_run(tmp_path, lambda _: {"a": random.poisson(6, 64)})
    assert line(said(tmp_path), "Worst").startswith("good: Worst MaxVio = 1.")


def test_dead_experts_are_dated_to_the_step_across_a_resume(tmp_path):
    def loads_at(step):
        idle = [5] * (step >= 33) + [2] * (step >= 77 or step < 20) + [1] * (step >= 98)
        return {"a": EVEN, "b": with_idle(*idle)}

    write_run(tmp_path, loads_at, range(1, 66))
    write_run(tmp_path, loads_at, range(51, 101))
    words = said(tmp_path)
    assert words[0] == "bad: 2 dead experts in 1 layer, the first since step 33."
    assert line(words, "Dead, with").endswith("| b: experts 5 (since step 33), 2 (since step 77)")
    assert "bad: Dead experts = 2 (of 16)" in words


def flushed_at_step_390(folder, load_at):
    """A running job whose model is so large that its last loads are those of step 320."""
    writer, stream = RunLogWriter(folder, "balance-0"), None
    for step in range(1, 391):
        stats = stats_of({"a": np.r_[load_at(step), np.full(8191, 1000)]})
        stream = stream or BalanceStream(writer, stats, every=10, place={"stage": 0, "stages": 1})
        stream.add(step, stats, is_log_step=step % 10 == 0)
    writer.close()
    assert read_run(folder, "run").layers[0].snapshots[-1].step == 320
    return folder


def test_an_expert_that_died_after_the_last_kept_loads_is_named(tmp_path):
    flushed_at_step_390(tmp_path, lambda step: 1000 * (step < 325))
    assert said(tmp_path)[0] == "bad: 1 dead expert in 1 layer, since step 325."
    assert "warn: Dead experts = unknown ()" in said(as_of_release_0_2(tmp_path))


def test_an_expert_that_came_back_after_the_last_kept_loads_is_not_dead(tmp_path):
    flushed_at_step_390(tmp_path, lambda step: 1000 * (step > 325))
    assert "good: Dead experts = 0 ()" in said(tmp_path)
    assert "good: Dead experts = 0 ()" in said(as_of_release_0_2(tmp_path))


def test_the_dead_experts_of_every_layer_are_listed(tmp_path):
    loads = {"a": with_idle(1), "b": EVEN, "c": with_idle(2), "d": with_idle(3, 7)}
    write_run(tmp_path, lambda _: loads)
    assert line(said(tmp_path), "Dead, with").split(" | ")[1:] == [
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
    assert words.startswith("bad: The loss has not been finite since step 88.")
    for expected in (
        "4 rows of scores could not be counted",
        "first in a by step 50",
        "skipped the update in 2 steps",
        "frozen since step 59 in all layers",
        "no log of pipeline stages 1, 2.",
        "1 damaged record.",
    ):
        assert expected in words


@pytest.mark.parametrize("damage", ["1e999", '"n/a"', "[]", "1,2"])
def test_a_damaged_number_costs_only_its_record(tmp_path, damage):
    path = write_run(tmp_path, lambda _: {"a": EVEN}) / "balance-0.jsonl"
    path.write_text(path.read_text().replace('"bad_rows":[0]', f'"bad_rows":[{damage}]', 1))
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 2."
    assert "warn: Left out: 1 damaged record." in words


def test_stages_that_name_their_layers_alike_stay_apart(tmp_path):
    write_run(tmp_path, lambda _: {"0": EVEN, "first": EVEN}, stage=0, stages=2)
    write_run(tmp_path, lambda _: {"0": UNEVEN}, stage=1, stages=2)
    layers = read_run(tmp_path, "run").layers
    expected = {"stage 0: 0": 0, "stage 0: first": 0, "stage 1: 0": 3}
    assert {layer.name: layer.series["max_vio"][-1] for layer in layers} == expected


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
    assert said(tmp_path)[0] == "bad: Unbalanced in 1 of 1 layer since step 1."
    assert "MaxVio keeps rising far over its limit" in said(as_of_release_0_2(tmp_path))[0]


def test_a_kind_of_batch_that_the_mean_hides_is_named(tmp_path):
    words = said(write_max_vios(tmp_path, [0.1, 0.1, 1.5, 0.1, 0.1] * 20))
    assert words[0].startswith("warn: Balanced on average, but MaxVio keeps rising far over")
    assert words[-1].startswith("warn: Next: mix the kinds of batch")


@pytest.mark.parametrize(
    ("end", "headline", "shown"),
    [
        ([10.1], "jumped from 2.9\\d to 10.1 at step 300", "10.10"),
        ([10.1] * 4, "has risen from 2.9\\d to 10.1 since step 297", "10.10"),
        (np.geomspace(3, 10.1, 12), "(has risen|jumped) from .* to (9.\\d+|10.1) ", "(9.|10.1)"),
    ],
)
def test_a_loss_that_ends_high_leads_and_decides_the_next_step(tmp_path, end, headline, shown):
    losses = 2.9 + 8 * 0.9 ** np.arange(300) + np.random.default_rng(0).normal(0, 0.03, 300)
    losses[-len(end) :] = end
    write_run(tmp_path, lambda _: {"a": EVEN}, range(1, 301), loss_at=lambda n: losses[n - 1])
    words = said(tmp_path)
    assert re.match(f"bad: The loss {headline}", words[0])
    assert re.match(f"bad: Loss = {shown}", line(words, "Loss ="))
    assert words[-1].startswith("bad: Next: find what changed by step")


@pytest.mark.parametrize(
    "losses",
    [
        2 + 8 * 0.98 ** np.arange(300) * np.random.default_rng(0).lognormal(0, 0.1, 300),
        np.random.default_rng(0).lognormal(0, 0.3, 300),
        np.random.default_rng(0).normal(0, 0.01, 300) + np.linspace(-0.02, 0.05, 300),
        np.r_[np.geomspace(3, 0.001, 200), np.full(50, 0.001), np.full(50, 0.004)],
        np.r_[np.full(200, 3), np.full(5, 9), np.full(95, 3)],
    ],
    ids=["falling", "noisy", "around zero", "almost zero", "a spike that passed"],
)
def test_an_ordinary_loss_is_no_news(tmp_path, losses):
    write_run(tmp_path, lambda _: {"a": EVEN}, range(1, 301), loss_at=lambda n: losses[n - 1])
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 1."
    value, first = re.search(r"= (\S+) \(steps (\d+) to 300", line(words, "Loss =")).groups()
    assert float(value) == pytest.approx(losses[int(first) - 1 :].mean(), rel=1e-3)


def test_a_long_run_is_read_in_bounded_memory_and_keeps_its_ends(tmp_path):
    stats = stats_of({"a": EVEN})
    write_run(tmp_path, lambda _: stats, range(1, 1001), every=1)
    steps = [snapshot.step for snapshot in read_run(tmp_path, "run").layers[0].snapshots]
    assert (steps[0], steps[-1]) == (1, 1000)
    assert 200 <= len(steps) <= 401


@pytest.mark.parametrize(("last_move", "since"), [(0, 1), (45, 45), (100, None)])
def test_an_observed_bias_that_does_not_move_is_named(last_move, since, tmp_path):
    def stats_at(step):
        bias = np.arange(8) * (1 + min(step, last_move) * 1e-6)  # less than `loads` records show
        return stats_of({"a": EVEN}, bias=bias, updated=False, observed=np.array([True]))

    text = (
        f"warn: The job's own bias does not move in any layer: it is the same since step {since}."
    )
    found = [each for each in said(write_run(tmp_path, stats_at)) if "own bias" in each]
    assert found == ([text] if since else [])


@pytest.mark.parametrize("steps", [4, 9])
def test_the_step_before_the_first_update_does_not_decide_a_short_run(tmp_path, steps):
    def loads_at(step):
        return {"a": with_max_vio(1.2 if step == 1 else 0.39 + step % 2 / 10)}

    words = said(write_run(tmp_path, loads_at, range(1, steps + 1)))
    assert words[0] == "good: Balanced since step 2."


@pytest.mark.parametrize("seed", range(5))
def test_a_brief_collapse_in_a_noisy_short_run_is_over_and_is_no_swing(tmp_path, seed):
    series = 0.22 * np.exp(np.random.default_rng(seed).uniform(-0.75, 0.75, 41))
    series[32:36] = 1.2
    words = said(write_run(tmp_path, lambda step: {"a": with_max_vio(series[step])}, range(1, 41)))
    assert words[0] == "good: Balanced again since step 36."
    assert line(words, "Worst MaxVio").endswith("(steps 36 to 40)")
