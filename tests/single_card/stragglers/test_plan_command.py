"""`paddle-qb plan`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.cli import main
from paddle_qb.placement.forecast import forecast
from paddle_qb.stragglers import Cause, Finding, diagnose
from paddle_qb.stragglers.files.straggler_log import StragglerLog
from paddle_qb.stragglers.plan.advice import advise
from paddle_qb.stragglers.plan.situation import Assumptions
from tests.support.expert_loads import simulated_loads, write_loads
from tests.support.simulated_jobs import noisy, table


@pytest.fixture
def timings(tmp_path):
    """Writes a CSV of 8 ranks on 4 hosts, where `pace(rank, step)` scales a step of 1 s."""

    def write(pace=lambda *_: 1, stages=1):
        rng, lines = np.random.default_rng(0), ["step,rank,seconds,stage,host"]
        for step, rank in np.ndindex(60, 8):
            seconds = pace(rank, step) * (1 + 0.003 * rng.normal())
            lines.append(f"{step},{rank},{seconds},{rank * stages // 8},node{rank // 2}")
        (tmp_path / "timings.csv").write_text("\n".join(lines))
        return tmp_path / "timings.csv"

    return write


@pytest.fixture
def plan(capsys, short_search):
    def run(path, flags=""):
        assert main(["plan", str(path), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def rank_5_slow(rank, step):
    return 2 if rank == 5 and step >= 20 else 1


def by_remedy(result):
    return {choice["remedy"]: choice for choice in reversed(result["remedies"])}


def test_doing_nothing_wins_on_a_healthy_job(plan, timings):
    result = plan(timings(stages=2))
    assert [choice["remedy"] for choice in result["remedies"]] == ["nothing"]
    assert set(result["ruled_out"]) == {"replan", "reshape", "all_reduce_around", "evict"}


def test_doing_nothing_wins_once_the_rank_has_recovered(plan, timings):
    result = plan(timings(lambda rank, step: 2 if rank == 5 and 10 <= step < 30 else 1))
    assert (result["slow_ranks"], result["best"]) == ([5], "nothing")
    assert "rank 5, back to normal" in result["notes"][-1]


def test_each_remedy_is_priced_over_the_remaining_steps(plan, timings):
    flags = "--remaining-steps 1000 --restart-seconds 100 --all-reduce-seconds 1"
    choices = by_remedy(plan(timings(rank_5_slow), flags))
    assert list(choices)[::-1] == ["replan", "evict", "all_reduce_around", "nothing"]
    # 64 micro-batches of 1/8 s: at most 9 each around the slow rank, or 11 on six ranks.
    assert choices["replan"]["net_seconds"] == pytest.approx(1000 * (2 - 9 / 8), rel=0.02)
    assert choices["replan"]["settings"]["micro_batches"][5] == 4
    assert choices["evict"]["net_seconds"] == pytest.approx(1000 * (2 - 11 / 8) - 100, rel=0.02)
    assert choices["evict"]["settings"]["exclude_hosts"] == ["node2"]
    # After the arrival, 9 chunks of a seventh against the ring's 14 of an eighth.
    saved = choices["all_reduce_around"]["saved_seconds"]
    assert saved == pytest.approx(1000 * (1 - (9 / 7) / (14 / 8)))


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("--spares 1", "evict"),
        ("--spares 1 --remaining-steps 100", "replan"),
        ("--host-trainer", "evict"),
        ("--host-trainer --remaining-steps 100", "nothing"),
    ],
)
def test_the_assumptions_decide(plan, timings, flags, best):
    assert plan(timings(rank_5_slow), flags)["best"] == best


def test_a_tensor_parallel_group_gets_one_count(plan, timings):
    best = plan(timings(rank_5_slow), "--tensor-parallel 2 --micro-batches 28")["remedies"][0]
    assert best["settings"]["micro_batches"] == [8, 8, 4, 8]


def test_a_heavy_stage_loses_layers_as_far_as_memory_allows(plan, timings):
    path = timings(lambda rank, _: 1.5 if rank >= 4 else 1, stages=2)
    assert plan(path, "--layers 16")["remedies"][0]["settings"]["seg_method"] == [0, 10]
    result = plan(path, "--layers 16 --memory-limit 9 --layer-memory 1")
    assert result["remedies"][0]["settings"]["layers"] == [9, 7]


def test_activation_memory_limits_a_reshaped_schedule(plan, timings):
    flags = "--link-delays 0.1 --memory-limit 40 --layer-memory 2 --activation-memory 1"
    best = plan(timings(stages=2), flags)["remedies"][0]
    assert (best["remedy"], best["settings"]["max_in_flight"]) == ("reshape", [3, 3])


def write_uneven_experts(folder):
    """Half of a step of 1 s is in the experts, and rank 1 has 1.6 times the others' load."""
    load = np.exp(np.random.default_rng(0).normal(0, 0.05, (60, 4))) * [1, 1.6, 1, 1]
    log = StragglerLog(folder)
    log.write(table(noisy(60, 4, sigma=0.002) * (0.5 + 0.5 * load), expert_load=4096 * load))
    log.close()
    return folder


def test_uneven_experts_are_offered_a_placement_at_its_held_out_gain(plan, tmp_path):
    write_loads(tmp_path, simulated_loads(2, 60, 16, skew=0.5))
    best, expected = plan(write_uneven_experts(tmp_path))["remedies"][0], forecast(tmp_path)
    assert (best["remedy"], best["settings"]["ranks"], best["cost_seconds"]) == ("place", 4, 600)
    gain = expected.overall_now - expected.overall_placed
    assert best["saved_seconds"] == pytest.approx(10_000 * 0.5 * gain, rel=0.2)


def test_a_placement_that_would_gain_nothing_is_ruled_out(plan, tmp_path):
    write_loads(tmp_path, simulated_loads(2, 60, 16, skew=0, together=0))
    assert "would not help" in plan(write_uneven_experts(tmp_path))["ruled_out"]["place"]


def test_without_the_experts_loads_a_placement_gets_an_upper_bound(plan, tmp_path):
    result = plan(write_uneven_experts(tmp_path))
    best = result["remedies"][0]
    assert "if all ranks came out even" in best["action"]
    assert (result["step_seconds"], best["step_seconds"]) == pytest.approx((1.3, 1.075), rel=0.04)


def with_finding(path, cause, **fields):
    finding = Finding(
        cause=cause, ranks=(5,), bad_worker=True, first_step=20, evidence="", **fields
    )
    return replace(diagnose(path), findings=(finding,))


def test_corruption_is_evicted_whatever_it_costs(timings):
    diagnosis = with_finding(timings(), Cause.CORRUPTION, size=None)
    best = advise(diagnosis, Assumptions(remaining_steps=1)).choices[0]
    assert (best.option.remedy, best.option.required) == ("evict", True)
    assert best.net_seconds < 0


def test_corruption_that_singles_out_nobody_excludes_nobody(timings):
    diagnosis = with_finding(timings(), Cause.CORRUPTION, size=None)
    everywhere = replace(diagnosis.findings[0], ranks=tuple(range(8)), bad_worker=False)
    best = advise(replace(diagnosis, findings=(everywhere,)), Assumptions()).choices[0].option
    assert best.required
    assert best.settings == {"exclude_ranks": [], "exclude_hosts": []}


def test_a_corrupt_job_is_promised_no_spares_that_it_lacks(timings):
    diagnosis = with_finding(timings(), Cause.CORRUPTION, size=None)
    best = advise(diagnosis, Assumptions(tensor_parallel=8)).choices[0].option
    assert "wait for spares" in best.action
    assert best.settings["exclude_hosts"] == ["node2"]


def test_a_slightly_slow_rank_is_not_evicted_with_a_very_slow_one(plan, timings):
    result = plan(timings(lambda rank, _: {1: 4, 6: 1.2}.get(rank, 1)))
    assert result["slow_ranks"] == [1, 6]
    assert by_remedy(result)["evict"]["settings"]["exclude_ranks"] == [1]


def test_too_few_spares_still_replace_some_hosts(plan, timings):
    result = plan(timings(lambda rank, _: {1: 4, 6: 3}.get(rank, 1)), "--spares 1")
    settings = by_remedy(result)["evict"]["settings"]
    assert (settings["exclude_hosts"], settings["replicas"]) == (["node0", "node3"], 6)


def test_a_step_includes_the_link_delays_that_reshaping_saves(plan, timings):
    result = plan(timings(stages=2), "--link-delays 5")
    assert result["best"] == "reshape"
    assert 10 < result["remedies"][0]["step_seconds"] < result["step_seconds"]


def test_no_live_assignment_is_offered_where_none_can_run(timings):
    diagnosis = diagnose(timings(rank_5_slow))
    interleaved = replace(diagnosis, details={"replay": {"chunks": 2}})
    for advice in (
        advise(diagnosis, Assumptions(host_trainer=True, micro_batches=9)),
        advise(interleaved, Assumptions()),
    ):
        assert "needs equal counts" in dict(advice.ruled_out)["replan"]


def test_each_data_parallel_group_gets_a_late_rank_of_its_own(plan, timings):
    result = plan(timings(rank_5_slow, stages=2), "--all-reduce-seconds 1")
    assert by_remedy(result)["all_reduce_around"]["settings"] == {"late_rank_by_group": [1, 5]}


def test_a_schedule_too_long_to_plan_is_ruled_out(plan, timings):
    result = plan(timings(stages=2), "--micro-batches 40000 --link-delays 1")
    assert "at most 16,384" in result["ruled_out"]["reshape"]


def test_tensor_parallel_is_refused_where_the_groups_are_known(capsys):
    run = Path(__file__).parents[2] / "fixtures/format_1/stragglers"
    assert main(["plan", str(run), "--tensor-parallel", "2"]) == 2
    assert "is for a CSV" in capsys.readouterr().err


def test_memory_without_end_fits_any_split(plan, timings):
    assert plan(timings(stages=2), "--memory-limit 1e15 --layer-memory 1e-300")["best"] == "nothing"


def test_less_work_does_not_help_a_bad_nic_or_a_collector(timings):
    path = timings(rank_5_slow)
    advice = advise(with_finding(path, Cause.SLOW_LINK, size=2.0), Assumptions(spares=1))
    assert [choice.option.remedy for choice in advice.choices] == ["evict", "nothing"]
    assert advice.choices[0].step_seconds == pytest.approx(1, rel=0.02)
    advice = advise(with_finding(path, Cause.GARBAGE_COLLECTION, size=2.0), Assumptions())
    assert advice.choices[0].option.remedy == "nothing"
    assert "gc.disable()" in advice.notes[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layers 3,3,3", "each of 2 stages"),
        ("--layers 1", "each of 2 stages"),
        ("--micro-batches 3", "too few for 4 replicas"),
        ("--tensor-parallel 3", "no tensor-parallel groups of 3"),
        ("--link-delays 1,1", "2 stages have 1 link delays, not 2"),
        ("--memory-limit 80", "give both"),
        ("--memory-limit 4 --layer-memory 1", "16 layers do not fit"),
    ],
)
def test_flags_that_do_not_fit_the_job_get_one_line(timings, capsys, flags, cause):
    assert main(["plan", str(timings(stages=2)), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("flag", ["--spares=-1", "--restart-seconds=nan", "--layers=4,x"])
def test_flags_that_are_no_amounts_are_refused(capsys, flag):
    with pytest.raises(SystemExit):
        main(["plan", "unread.csv", flag])
    assert "is not a" in capsys.readouterr().err


@pytest.mark.slow
def test_the_text_needs_no_paddle_and_its_assumptions_are_flags(timings, plan):
    path = timings(rank_5_slow, stages=2)
    code = "import sys; sys.modules['paddle'] = None; from paddle_qb.cli import main; main()"
    run = subprocess.run([sys.executable, "-c", code, "plan", path], capture_output=True, text=True)
    assert "Reassign the micro-batches" in run.stdout
    flags = run.stdout.splitlines()[-1].removeprefix("Assumed: ")
    assert plan(path, flags)["remedies"] == plan(path)["remedies"]
