"""What the step waits for, which leads the verdict, and the next step, which ends it."""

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
from tests.single_card.report.contents import said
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


def write_micro_batches(folder, loads, **fields):
    return write_run(folder, lambda _: stats_of_micro_batches({"a": loads}, 2, **fields))


def observed(*, has_bias, trained=False, **more):
    flags = {"observed": True, "has_bias": has_bias, "trained": trained} | more
    return {name: np.array([value]) for name, value in flags.items()} | {"updated": False}


def test_a_balanced_run_leads_with_its_busiest_rank_and_ends_with_placing(tmp_path):
    words = said(write_micro_batches(tmp_path, DOMAINS))
    assert words[0] == "bad: The step waits for a rank with 1.50x the mean load."
    assert words[1] == "good: Balanced since step 1."
    assert "busiest of 2 EP ranks" in words[2]
    assert words[-1].startswith("warn: Next: place the experts")
    assert "from 1.50x to 1.00x the mean load, on held-out micro-batches: 33% less" in words[-1]


def test_the_busiest_rank_is_that_of_now(tmp_path):
    def stats_at(step):
        peaks = np.array([1.02, 1.02] if step <= 9850 else [1.6, 2.0])
        return stats_of({"a": EVEN, "b": EVEN}, rank_peak=peaks, expert_parallel=4)

    words = said(write_run(tmp_path, stats_at, range(10, 10_001, 10)))
    assert "with 1.80x the mean load" in words[0]
    assert words[2].endswith("steps 9,860 to 10,000 and the layers. It is highest in b: 2.00x.")


def test_the_advised_command_runs_as_pasted_and_agrees(tmp_path, monkeypatch, capsys):
    folder = write_micro_batches(tmp_path / "it's a $run; *", DOMAINS)
    advice, pasted, *_ = said(folder)[-1].split(" | ")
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
    assert words[0] == "good: The step waits for a rank with 1.00x the mean load."
    assert words[-1].startswith(
        "note: Next: nothing to balance or place. | Placing has no sure gain"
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
    assert re.match(
        r"warn: Next: balance, .* from 1\.4\d to 0\.0800.* \| observe: false", words[-1]
    )


def test_the_advised_setting_also_ends_the_shadow(tmp_path):
    write_micro_batches(tmp_path, SKEWED, **observed(has_bias=True, shadow_max_vio=0.08))
    words = write_report(tmp_path, tmp_path / "report.html")
    assert "Leave out observe=True and shadow=True" in words
    assert "\n    observe: false\n    shadow: false\n" in words


def test_a_bias_that_never_moved_is_told_to_and_one_that_was_frozen_is_not(tmp_path):
    write_run(tmp_path / "never", lambda _: stats_of({"a": UNEVEN}, updated=False))
    write_run(tmp_path / "frozen", lambda step: stats_of({"a": UNEVEN}, updated=step < 30))
    assert "Next: balance, if this is pretraining." in said(tmp_path / "never")[-1]
    assert "can fall from 3.00 to 0.045 at best" in said(tmp_path / "never")[-1]
    assert "Next: balance" not in said(tmp_path / "frozen")[-1]
    assert "freeze_at_step" in said(tmp_path / "frozen")[-1]


def test_a_collapse_under_balancing_is_to_be_looked_into(tmp_path):
    write_run(tmp_path, lambda step: {"a": with_max_vio(3 * (step > 75))})
    assert said(tmp_path)[-1].startswith("warn: Next: find what changed by step 80")


def test_the_first_layer_to_change_dates_the_search(tmp_path):
    def loads_at(step):
        return {"early": with_max_vio(0.9 * (step >= 20)), "worst": with_max_vio(3 * (step >= 70))}

    assert "find what changed by step 20," in said(write_run(tmp_path, loads_at))[-1]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({}, "warn: Next: find why the router has passed over experts since step 1."),
        ({"updated": False}, "warn: Next: balance"),
        (observed(has_bias=False), "note: Next: nothing to balance or place. | Balancing is no"),
    ],
)
def test_a_dead_expert_shapes_the_next_step_though_max_vio_is_low(tmp_path, fields, advice):
    words = said(write_run(tmp_path, lambda _: stats_of({"a": [*EVEN[1:], 0]}, **fields)))
    assert "good: Balanced since step 1." in words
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


def test_too_little_data_gives_no_gain(tmp_path):
    write_run(tmp_path, lambda _: stats_of_micro_batches({"a": DOMAINS[:2]}, 2), [1])
    assert said(tmp_path)[-1].startswith("note: Next: nothing yet. No gain")


def test_a_gain_that_may_be_chance_asks_for_more_steps(tmp_path):
    # Two are held out, and only one of those gains.
    loads = np.array([*DOMAINS[:5], EVEN])
    write_run(tmp_path, lambda _: stats_of_micro_batches({"a": loads}, 2), [1])
    assert said(tmp_path)[-1].startswith("note: Next: log more steps. | Placing has no sure gain")


def test_a_dispatcher_that_moves_experts_gets_no_figure_and_no_placement(tmp_path):
    note = "under moonep a rank does not compute its own experts"
    stats = stats_of(
        {"a": UNEVEN}, expert_parallel=2, rank_peak_note=note, **observed(has_bias=False)
    )
    words = said(write_run(tmp_path, lambda _: stats))
    assert f"note: No figure for what the step waits for: {note}." in words
    assert not re.search(r"\dx|paddle-qb place", " ".join(words))


def test_a_run_without_ep_is_told_how_to_get_the_figure(tmp_path):
    write_run(tmp_path, lambda _: {"a": with_max_vio(0.35)})
    words = said(tmp_path)
    assert words[0] == "good: Balanced since step 1."
    assert "On 4 ranks the busiest would have at least 1.15x the mean load." in words[-2]
    assert words[-2].endswith("give the callback expert_parallel=4.")
    assert words[-1] == "note: Next: nothing to balance or place."
    assert said(tmp_path, asked_degree=2)[0] == (
        "note: On 2 EP ranks, the step would wait for at least 1.05x the mean load."
    )


def test_an_assumed_degree_is_not_told_as_fact(tmp_path):
    words = said(write_micro_batches(tmp_path, DOMAINS, expert_parallel_assumed=True))
    assert words[0].startswith("bad: On 2 EP ranks, the step would wait for 1.50x")


def test_a_log_without_rank_peak_gives_a_lower_bound_and_says_so(tmp_path):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "balance-0.jsonl"
    log.write_text(log.read_text().replace('"expert_parallel":1', '"expert_parallel":2'))
    words = said(log.parent)
    assert re.search(r"The step waits for a rank with at least 1\.\d\dx", words[0])
    assert not words[0].startswith("good")
    assert "only the loads of whole steps" in words[2]
