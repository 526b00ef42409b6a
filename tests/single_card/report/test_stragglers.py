"""The stragglers' part of the verdict, and that their map agrees with the findings."""

import numpy as np
import pytest

from paddle_qb.report.reading import read_run
from paddle_qb.report.stragglers import stragglers
from tests.single_card.report.contents import cells_of, line, said
from tests.support.run_logs import EVEN, write_run, write_timings
from tests.support.simulated_jobs import noisy, table

BLANK = 1.04  # The map has no colour up to here.


def map_of(folder, seconds, **more):
    write_timings(folder, table(seconds, **more))
    return cells_of(stragglers(read_run(folder, "run")).cards[0])


def test_a_healthy_job_has_a_blank_map(tmp_path):
    seconds = noisy(3000, 8, sigma=0.01)
    seconds[::100] *= 5  # checkpoints
    assert (map_of(tmp_path, seconds) <= BLANK).mean() > 0.99
    assert said(tmp_path)[0] == "good: No stragglers in steps 0 to 2,999."


def test_a_rank_that_pauses_now_and_then_is_coloured(tmp_path):
    seconds = noisy(3000, 8, sigma=0.01)
    seconds[::6, 3] *= 2
    cells = map_of(tmp_path, seconds)
    assert cells[3].min() > BLANK
    assert cells[3].mean() == pytest.approx(7 / 6, abs=0.01)
    assert np.delete(cells, 3, axis=0).mean() < 1.01


def test_when_most_ranks_are_slow_the_healthy_ones_stay_blank(tmp_path):
    seconds = noisy(300, 8, sigma=0.01)
    seconds[100:, :5] *= 1.5
    cells = map_of(tmp_path, seconds)
    assert np.median(cells[:5, 100:]) == pytest.approx(1.5, abs=0.02)
    assert max(np.median(cells[5:], axis=1).max(), np.median(cells[:5, :100])) < BLANK


@pytest.mark.parametrize("is_slow", [np.arange(300) >= 100, np.arange(300) % 100 >= 60])
def test_a_slowdown_of_the_whole_job_is_coloured_while_it_lasts(tmp_path, is_slow):
    by_step = np.median(
        map_of(tmp_path, noisy(300, 8, sigma=0.01) * (1 + is_slow[:, None])), axis=0
    )
    np.testing.assert_allclose(by_step, 1 + is_slow, atol=0.06)


def test_a_rank_with_more_tokens_is_coloured(tmp_path):
    tokens = np.full((300, 8), 1000.0)
    tokens[:, 2] = 1500
    cells = map_of(tmp_path, noisy(300, 8, sigma=0.01) * tokens / 1000, tokens=tokens)
    np.testing.assert_allclose(np.median(cells, axis=1), tokens[0] / 1000, atol=0.03)


def test_tokens_that_are_uneven_anew_in_each_step_are_coloured(tmp_path):
    tokens = np.random.default_rng(0).lognormal(7, 0.3, (3000, 8)).round()
    cells = map_of(tmp_path, noisy(3000, 8, sigma=0.01) * tokens / 1000, tokens=tokens)
    assert "uneven tokens" in said(tmp_path)[0]
    assert (cells > BLANK).mean() > 0.9


def test_a_slow_rank_is_coloured_though_it_was_given_fewer_tokens(tmp_path):
    tokens = np.random.default_rng(0).lognormal(7, 0.03, (300, 8)).round()
    tokens[:, 2] /= 2
    seconds = noisy(300, 8, sigma=0.01) * tokens / 1000
    seconds[:, 2] *= 2
    assert np.median(map_of(tmp_path, seconds, tokens=tokens)[2]) == pytest.approx(2, abs=0.2)


def test_a_heavy_stage_is_coloured(tmp_path):
    cells = map_of(
        tmp_path, noisy(300, 8, sigma=0.01) * np.repeat([1, 1.5], 4), stage=[0] * 4 + [1] * 4
    )
    assert "1.20x slower" in said(tmp_path)[0]
    np.testing.assert_allclose(np.median(cells, axis=1), np.repeat([1, 1.2], 4), atol=0.02)


def test_ranks_that_are_still_slow_come_before_those_that_recovered(tmp_path):
    seconds = noisy(300, 16, sigma=0.01)
    for rank in (1, 3, 5):
        seconds[30 * rank : 30 * rank + 40, rank] *= 3
    seconds[200:, 9] *= 1.3
    write_timings(tmp_path, table(seconds))
    words = said(tmp_path)
    assert words[0].startswith("bad: Rank 9:")
    assert words[1] == "bad: Stragglers = 1.30x slower (rank 9)"
    assert words[2].startswith("note: Rank") and "recovered" in words[2]
    assert line(words, "There are 4 findings in all.")
    assert f"| paddle-qb plan {tmp_path} |" in words[-1]


def test_a_job_that_became_slower_leads_a_balanced_run_and_decides_the_next_step(tmp_path):
    write_run(tmp_path, lambda _: {"a": EVEN}, range(1, 301))
    write_timings(tmp_path, table(noisy(300, 8, sigma=0.002) * np.repeat([1, 1.59], 150)[:, None]))
    words = said(tmp_path)
    assert words[0].startswith("bad: Ranks 0-7: 1.59x slower from step 150;")
    assert words[-1].startswith("bad: Next: find what changed by step 150,")


def test_a_slow_rank_of_a_launch_that_ended_is_past_and_off_the_map(tmp_path):
    seconds = noisy(100, 4, sigma=0.01)
    seconds[30:, 2] *= 2
    write_timings(tmp_path, table(seconds))
    write_timings(tmp_path, table(noisy(60, 4, sigma=0.01), first_step=60))
    words = said(tmp_path)
    assert words[0].endswith("No stragglers now.")
    assert "from step 30 of launch 1, until the launch ended" in line(words, "Rank 2")
    (outline,) = stragglers(read_run(tmp_path, "run")).cards[0]["outlines"]
    assert outline["steps"] == (30, 59)


def test_steps_that_were_not_judged_are_not_called_free_of_stragglers(tmp_path):
    write_timings(tmp_path, table(noisy(70, 4)))
    write_timings(tmp_path, table(noisy(60, 3), first_step=70))
    headline, _, note = said(tmp_path)
    assert headline == "note: No stragglers in steps 70 to 129."
    assert "layout changed at step 70" in note
