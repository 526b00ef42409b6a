"""What the step waits for, and the next step."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.cli import main
from paddle_qb.report import write_report
from paddle_qb.report.statements import command
from tests.single_card.report.contents import as_of_release_0_2, line, said
from tests.support.run_logs import (
    EVEN,
    UNEVEN,
    stats_of,
    stats_of_micro_batches,
    with_max_vio,
    write_run,
)

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1" / "run"
# Each half of the experts is busy in every other micro-batch, and whole steps are even.
DOMAINS = np.tile([[1500] * 4 + [500] * 4, [500] * 4 + [1500] * 4], (4, 1))
SKEWED = np.tile([2400, 2400, 1000, 1000, 300, 300, 300, 300], (8, 1))  # 1.7x on 2 ranks


def write_micro_batches(folder, loads, ranks=2, **fields):
    return write_run(folder, lambda _: stats_of_micro_batches({"a": loads}, ranks, **fields))


def observed(*, has_bias, trained=False, **more):
    flags = {"observed": True, "has_bias": has_bias, "trained": trained} | more
    return {name: np.array([value]) for name, value in flags.items()} | {"updated": False}


def test_a_balanced_run_leads_with_its_busiest_rank_and_ends_with_placing(tmp_path):
    words = said(write_micro_batches(tmp_path, DOMAINS))
    assert words[0] == "bad: The step waits for a rank with 1.50x the mean load."
    assert words[1] == "bad: Busiest of 2 ranks = 1.50x (steps 1 to 100)"
    assert words[-1].startswith("warn: Next: place the experts, for 33% less load")
    assert "from 1.50x to 1.00x the mean load, on held-out micro-batches" in words[-1]


def test_the_busiest_rank_is_that_of_now(tmp_path):
    def stats_at(step):
        peaks = np.array([1.02, 1.02] if step <= 9850 else [1.6, 2.0])
        return stats_of({"a": EVEN, "b": EVEN}, rank_peak=peaks, expert_parallel=4)

    words = said(write_run(tmp_path, stats_at, range(10, 10_001, 10)))
    assert "with 1.80x the mean load" in words[0]
    assert words[1].endswith("(steps 9,860 to 10,000)")
    assert line(words, "highest").endswith("It is highest in b: 2.00x.")


def test_the_advised_command_runs_as_pasted_and_agrees(tmp_path, monkeypatch, capsys):
    folder = write_micro_batches(tmp_path / "it's a $run; *", DOMAINS, expert_parallel_assumed=True)
    _, pasted, advice = said(folder)[-1].split(" | ")
    monkeypatch.chdir(tmp_path)
    assert main(as_the_shell_reads(pasted)[1:]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"[\d.]+x", printed) == re.findall(r"[\d.]+x", advice) == ["1.50x", "1.00x"]
    assert Path("placement.json").is_file()


@pytest.mark.parametrize("name", ["-a b", "层\n\x1b[2J'", os.fsdecode(b"\xd7\xa8\xff")])
def test_any_path_survives_the_page_and_the_shell(name):
    pasted = command("place", Path(name), "--ranks", "8")
    assert pasted.isprintable()
    assert as_the_shell_reads(pasted)[2:] == [str(Path.cwd() / name), "--ranks", "8"]


def as_the_shell_reads(line):
    printed = subprocess.run(["bash", "-c", rf"printf '%s\0' {line}"], capture_output=True).stdout
    return os.fsdecode(printed).split("\0")[:-1]


def test_even_ranks_leave_nothing_to_do(tmp_path):
    words = said(write_micro_batches(tmp_path, np.full((8, 8), 1000)))
    assert words[1] == "good: Busiest of 2 ranks = 1.00x (steps 1 to 100)"
    assert words[-1].startswith(
        "good: Next: nothing to balance or place. | The 2 ranks have the same"
    )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (observed(has_bias=False), "the model has no bias"),
        (observed(has_bias=True, trained=True), "a trained model pays for a new bias in loss"),
        ({"updated": False, "trained": np.array([True])}, "a trained model pays"),
        (observed(has_bias=True, shadow_max_vio=1.5), "no better in the shadow"),
    ],
)
def test_a_model_that_must_not_be_balanced_is_told_to_place(tmp_path, fields, reason):
    words = said(write_micro_batches(tmp_path, SKEWED, **fields))
    assert words[0] == "bad: The step waits for a rank with 1.70x the mean load."
    assert words[-1].startswith("warn: Next: place the experts")
    assert reason in words[-1]


def test_observed_pretraining_is_told_to_balance_with_the_shadows_figure(tmp_path):
    words = said(
        write_micro_batches(tmp_path, SKEWED, **observed(has_bias=True, shadow_max_vio=0.08))
    )
    assert any("would have had MaxVio 0.0800 where the model had 1.4" in each for each in words)
    assert "note: Only observed: the model chose its own experts in all layers." in words
    assert re.match(r"warn: Next: balance, .* from 1\.4\d to 0\.0800", words[-1], re.DOTALL)
    assert "| place: true |" in line(words, "Or place the experts")


def test_the_advised_setting_also_ends_the_shadow(tmp_path):
    write_micro_batches(tmp_path, SKEWED, **observed(has_bias=True, shadow_max_vio=0.08))
    words = write_report(tmp_path, tmp_path / "report.html")
    assert "balance=True in place of observe=True and shadow=True" in " ".join(words.split())
    assert "\n      observe: false\n      shadow: false\n      balance: true\n" in words


def test_a_bias_that_never_moved_is_told_to(tmp_path):
    words = said(write_run(tmp_path, lambda _: stats_of({"a": UNEVEN}, updated=False)))
    assert words[-1].startswith("warn: Next: balance, if this is pretraining. | Nothing has")


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("frozen_at", [180, 183, 197])
def test_a_frozen_bias_is_dated_to_its_step_and_is_not_called_updated(tmp_path, frozen_at, is_old):
    def stats_at(step):
        change = np.array([0.001 * (step <= frozen_at)])
        loads = {"a": UNEVEN if step >= 186 else EVEN}
        return stats_of(loads, updated=step <= frozen_at, bias_change=change)

    write_run(tmp_path, stats_at, range(1, 201))
    words = said(as_of_release_0_2(tmp_path) if is_old else tmp_path)
    assert words[0] == f"bad: Unbalanced in 1 of 1 layer since step {190 if is_old else 186}."
    assert f"let the bias move again. It has been frozen since step {frozen_at}." in words[-1]
    assert "is being updated" not in " ".join(words)


def test_a_skipped_last_step_is_no_freeze(tmp_path):
    words = said(write_run(tmp_path, lambda step: stats_of({"a": UNEVEN}, skipped=step == 100)))
    assert "frozen" not in " ".join(words)


def test_a_collapse_under_balancing_is_to_be_looked_into(tmp_path):
    write_run(tmp_path, lambda step: {"a": with_max_vio(3 * (step > 75))})
    assert said(tmp_path)[-1].startswith("warn: Next: find what changed by step 76")


def test_the_first_layer_to_change_dates_the_search(tmp_path):
    def loads_at(step):
        return {"early": with_max_vio(0.9 * (step >= 20)), "worst": with_max_vio(3 * (step >= 70))}

    assert "find what changed by step 20," in said(write_run(tmp_path, loads_at))[-1]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({}, "warn: Next: find why the router has passed over experts since step 1."),
        ({"updated": False}, "warn: Next: balance"),
        (observed(has_bias=False), "note: Next: log more steps"),
    ],
)
def test_a_dead_expert_shapes_the_next_step_though_max_vio_is_low(tmp_path, fields, advice):
    words = said(write_run(tmp_path, lambda _: stats_of({"a": [*EVEN[1:], 0]}, **fields)))
    assert "good: Worst MaxVio = 0.143 (steps 1 to 100)" in words
    assert words[-1].startswith(advice)


def test_what_the_bias_has_never_evened_out_may_still_be_placed(tmp_path):
    advice = said(write_micro_batches(tmp_path, SKEWED))[-1]
    assert advice.startswith("warn: Next: place the experts")
    assert advice.endswith("The bias is being updated, but does not even out 1 layer.")


@pytest.mark.parametrize("trained", [False, True])
def test_a_bias_that_the_control_holds_back_is_named_as_the_cause(tmp_path, trained):
    fields = {"gain": np.zeros(1), "trained": np.array([trained])}
    advice = said(write_run(tmp_path, lambda _: stats_of({"a": UNEVEN}, **fields)))[-1]
    assert "held back in 1 layer, where it balanced no better than none" in advice
    assert "balance=True" not in advice


@pytest.mark.parametrize(("end", "advice"), [(100, "log more steps"), (400, "nothing to balance")])
def test_no_placement_is_fitted_on_a_collapse_that_is_over(tmp_path, end, advice):
    def stats_at(step):
        return stats_of_micro_batches({"a": SKEWED if 60 < step <= 90 else [EVEN] * 8}, 2)

    assert f"Next: {advice}" in said(write_run(tmp_path, stats_at, range(1, end + 1)))[-1]


def test_too_little_data_gives_no_forecast(tmp_path):
    write_run(tmp_path, lambda _: stats_of_micro_batches({"a": DOMAINS[:2]}, 2), [1])
    assert said(tmp_path)[-1].startswith("note: Next: log more steps")


def test_a_gain_that_may_be_chance_asks_for_more_steps(tmp_path):
    # Two are held out, and only one of those gains.
    loads = np.array([*DOMAINS[:5], EVEN])
    write_run(tmp_path, lambda _: stats_of_micro_batches({"a": loads}, 2), [1])
    assert said(tmp_path)[-1].startswith("note: Next: log more steps, to see how much placing")


def test_a_dispatcher_that_moves_experts_gets_no_figure_and_no_placement(tmp_path):
    note = "under moonep a rank does not compute its own experts"
    stats = stats_of(
        {"a": UNEVEN}, expert_parallel=2, rank_peak_note=note, **observed(has_bias=False)
    )
    words = said(write_run(tmp_path, lambda _: stats))
    assert f"note: No figure for what the step waits for: {note}." in words
    assert not re.search(r"\dx|paddle-qb place|nothing", " ".join(words))


def test_a_run_without_ep_is_judged_on_imagined_ranks(tmp_path):
    words = said(write_micro_batches(tmp_path, DOMAINS, ranks=1))
    assert words[0] == "bad: On 4 EP ranks, the step would wait for 1.50x the mean load."
    assert words[-1].startswith("warn: Next: place the experts for a job on 4 EP ranks, for 33%")
    assert " --ranks 4 " in words[-1]


def test_a_small_wait_that_is_only_imagined_is_no_headline(tmp_path):
    loads = np.tile([1200, 1200, 1000, 1000, 900, 900, 900, 900], (8, 1))
    words = said(write_micro_batches(tmp_path, loads, ranks=1))
    assert words[0] == "good: Balanced since step 1."
    assert words[1] == "warn: Busiest of 4 ranks = 1.20x (imagined, steps 1 to 100)"


@pytest.mark.parametrize(("bad", "load"), [(range(230, 251), 1.0), (range(150, 230), 1.7)])
def test_a_busiest_rank_from_before_a_collapse_or_a_recovery_is_out_of_date(tmp_path, bad, load):
    def stats_at(step):
        loads = SKEWED if step in bad else np.array([EVEN] * 8)
        if step % 100:
            return stats_of({"a": loads.sum(0)}, expert_parallel=2)
        return stats_of_micro_batches({"a": loads}, 2)

    words = said(write_run(tmp_path, stats_at, range(1, 251), every=100))
    assert words[0].endswith("since step 230.")
    assert words[1] == f"note: Busiest of 2 ranks = {load:.2f}x (step 200, out of date)"


def test_nothing_to_do_is_not_said_of_whole_steps_or_of_a_few_micro_batches(tmp_path):
    write_run(tmp_path / "whole", lambda _: {"a": EVEN})
    assert "The log has no micro-batches" in said(tmp_path / "whole")[-1]
    loads = np.random.default_rng(0).poisson(20, (9, 8))
    write_run(tmp_path / "few", lambda _: stats_of_micro_batches({"a": loads}, 2), [1])
    assert said(tmp_path / "few")[-1].startswith("note: Next: log more steps")


def test_an_asked_degree_replaces_the_runs_own_everywhere(tmp_path):
    loads = np.tile([2400, 1600, 1000, 1000, 600, 600, 400, 400], (8, 1))
    words = said(write_micro_batches(tmp_path, loads, ranks=4, **observed(has_bias=False)), 2)
    assert words[1] == "bad: Busiest of 2 ranks = 1.50x (imagined, steps 1 to 100)"
    assert "the busiest of 2 ranks from 1.50x" in words[-1]
    assert "2.00x" not in " ".join(words)


def test_one_group_on_each_rank_is_named_as_why_placing_cannot_help(tmp_path):
    groups = {"num_groups": np.array([2]), "top_groups": np.array([1])}
    advice = said(write_micro_batches(tmp_path, DOMAINS, **groups, expert_parallel_assumed=True))[
        -1
    ]
    assert "each of the 2 ranks holds one of the router's expert groups" in advice
    assert "nothing" not in advice


def test_a_job_with_ep_gains_from_placing_though_each_rank_holds_one_group(tmp_path):
    groups = {"num_groups": np.array([2]), "top_groups": np.array([1])}
    advice = said(write_micro_batches(tmp_path, DOMAINS, **groups))[-1]
    assert re.match(r"warn: Next: place the experts, for 33% .* place=True.* place: true", advice)


def test_an_assumed_degree_is_not_told_as_fact(tmp_path):
    words = said(write_micro_batches(tmp_path, DOMAINS, expert_parallel_assumed=True))
    assert words[0].startswith("bad: On 2 EP ranks, the step would wait for 1.50x")


def test_a_log_without_rank_peak_gives_a_lower_bound_and_says_so(tmp_path):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "balance-0.jsonl"
    log.write_text(log.read_text().replace('"expert_parallel":1', '"expert_parallel":2'))
    words = said(log.parent)
    assert re.match(r"(note|warn): Busiest of 2 ranks = at least 1\.\d\dx", words[1])
    assert line(words, "only the loads of whole steps")
