"""A job that moves its experts as it runs: made-up steps, through the real writer."""

import json

import numpy as np
import pytest

from paddle_qb.report import ranks
from paddle_qb.report.reading import read_run
from paddle_qb.telemetry.run_log import RunLogWriter
from tests.single_card.report.contents import line, said
from tests.support.run_logs import stats_of_micro_batches, write_run

SKEWED = np.tile([2400, 2400, 1000, 1000, 300, 300, 300, 300], (8, 1))  # 1.7x on 2 ranks
ONE_BUSY = np.tile([5900] + [300] * 7, (8, 1))  # 1.7x wherever it is
HOME, MIXED = np.arange(8), np.array([0, 2, 4, 5, 1, 3, 6, 7])
MOVE = {"layers": 1, "experts": 4, "size": 2.5e9, "seconds": 1.25}
TRAINED = {"observed": np.array([True]), "trained": np.array([True]), "updated": False}


def write_placed(folder, moves, steps=range(1, 101), loads=SKEWED):
    """The experts are at home up to the first of `moves`. Only log steps measure the ranks."""

    def stats_at(step):
        slots = MIXED if moves and step > moves[0] else HOME
        stats = stats_of_micro_batches({"a": loads}, 2, slots=[slots], **TRAINED)
        stats.unplaced_rank_peak = stats.rank_peak
        stats.rank_peak = stats_of_micro_batches({"a": loads[:, slots]}, 2).rank_peak
        if step % 10:
            stats.micro_batches, stats.rank_peak = None, np.array([np.nan])
        return stats

    write_run(folder, stats_at, steps)
    writer = RunLogWriter(folder, "metrics-0")
    for step in moves:
        writer.append("move", step, **MOVE, peak_before=1.7, peak_after=1.0)
    writer.close()
    return folder


def test_the_busiest_rank_is_given_with_and_without_placement(tmp_path):
    words = said(write_placed(tmp_path, [10, 74]))
    assert words[1:3] == [
        "good: Busiest of 2 ranks = 1.00x (steps 80 to 100)",
        "note: Without placement = 1.70x (the same steps)",
    ]
    assert words[-1].startswith("note: Next: nothing to place, since the ranks are even.")


def test_uneven_experts_are_no_bad_news_once_the_ranks_are_even(tmp_path):
    assert said(write_placed(tmp_path / "even", [10]))[0].startswith("good: The ranks are even.")
    assert said(write_placed(tmp_path / "uneven", []))[0].startswith("bad: ")


def test_each_move_has_its_size_and_time(tmp_path):
    total, *each = line(said(write_placed(tmp_path, [10, 74])), "has moved").split(" | ")
    assert total.startswith("note: Placement has moved 8 experts in 2 moves: 5.0 GB in 2.5 s.")
    assert each == [
        f"After step {step}: 4 experts of 1 layer, 2.5 GB in 1.2 s; forecast 1.70x to 1.00x"
        for step in (74, 10)
    ]


@pytest.mark.parametrize(
    ("moves", "loads", "asked", "advice"),
    [
        ([], SKEWED, None, "let the job run on, for its next move."),
        ([100], SKEWED, None, "log more steps, to see how the present placement does."),
        ([], ONE_BUSY // 10, None, "try another EP degree"),
        ([10], SKEWED, 4, "nothing to set for a job on 4 EP ranks."),
    ],
    ids=["before its first move", "just after a move", "nothing helps", "on other ranks"],
)
def test_a_job_that_places_is_never_told_to(tmp_path, moves, loads, asked, advice):
    words = said(write_placed(tmp_path, moves, loads=loads), asked)
    assert words[-1].startswith(f"note: Next: {advice}")
    assert not any(told in " ".join(words) for told in ("place=True", "paddle-qb place"))


def test_a_resume_without_placement_is_told_to_place_again(tmp_path):
    write_placed(tmp_path, [10])
    stats = stats_of_micro_batches({"a": SKEWED}, 2, **TRAINED)
    words = said(write_run(tmp_path, lambda _: stats, range(101, 201)))
    assert words[1] == "bad: Busiest of 2 ranks = 1.70x (steps 101 to 200)"
    assert "place=True" in words[-1] and "Without placement" not in " ".join(words)


def test_a_last_log_step_long_ago_still_follows_the_table(tmp_path):
    words = said(write_placed(tmp_path, [10], range(1, 30)))
    assert words[1] == "good: Busiest of 2 ranks = 1.00x (step 20)"


def test_the_map_of_ranks_follows_the_table_only_on_the_jobs_own_ranks(tmp_path):
    (layer,) = read_run(write_placed(tmp_path, [10]), "run").layers
    ends = [layer.snapshots[0], layer.snapshots[-1]]
    np.testing.assert_allclose(ranks.rank_shares(ends, 2), [[1.7, 0.3], [1, 1]])
    np.testing.assert_allclose(ranks.rank_shares(ends, 4), [[2.4, 1, 0.3, 0.3]] * 2)


@pytest.mark.parametrize(
    ("stream", "kind", "damage"),
    [
        ("balance-0", "loads", {"slots": [[0, 1, 2, 3, 4, 5, 6, 99]]}),
        ("balance-0", "loads", {"slots": [[0, 1, 2]]}),
        ("balance-0", "loads", {"expert_parallel": 0}),
        ("metrics-0", "move", {"seconds": None}),
        ("metrics-0", "move", {"size": "large"}),
    ],
)
def test_a_damaged_table_or_move_is_left_out_and_counted(tmp_path, stream, kind, damage):
    log = write_placed(tmp_path, [10]) / f"{stream}.jsonl"
    records = list(map(json.loads, log.read_text().splitlines()))
    next(each for each in records if each["kind"] == kind).update(damage)
    log.write_text("".join(f"{json.dumps(each)}\n" for each in records))
    assert "warn: Left out: 1 damaged record." in said(tmp_path)
