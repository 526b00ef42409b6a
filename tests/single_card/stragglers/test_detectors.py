"""What the detectors make of timings alone."""

import numpy as np
import pytest

from paddle_qb.stragglers import Cause
from paddle_qb.stragglers.detect import robust
from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.robust import segment
from tests.support.simulated_jobs import NOISES, noisy, simulate, table

pytestmark = pytest.mark.filterwarnings("error")


def causes(diagnosis):
    return [(finding.cause, finding.ranks) for finding in diagnosis.findings]


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_healthy_job_has_no_findings(ranks, kind):
    seconds = noisy(300, ranks, kind=kind, sigma=0.03) * np.linspace(0.98, 1.02, ranks)
    diagnosis = analyse(table(seconds))
    assert (diagnosis.findings, diagnosis.change_points, diagnosis.slowdown) == ((), (), 1)


@pytest.mark.parametrize("ranks", [2, 3, 4, 64])
@pytest.mark.parametrize("factor", [1.1, 1.3, 10])
def test_one_slow_rank_with_its_onset_and_size(ranks, factor):
    seconds = noisy(200, ranks, sigma=0.01)
    seconds[120:, 1] *= factor
    diagnosis = analyse(table(seconds, first_step=1000))
    (finding,) = diagnosis.findings
    assert (finding.ranks, finding.recovered_step, finding.cause) == ((1,), None, Cause.UNKNOWN)
    assert diagnosis.change_points == (finding.first_step,) == pytest.approx((1120,), abs=1)
    assert finding.size == pytest.approx(factor, rel=0.01)
    assert diagnosis.speed[1] == pytest.approx(1 / factor, rel=0.01)
    assert diagnosis.slowdown == pytest.approx(0.6 + 0.4 * factor, rel=0.06)


def test_slow_from_the_start_is_no_change():
    seconds = noisy()
    seconds[:, 5] *= 1.2
    diagnosis = analyse(table(seconds))
    assert (diagnosis.slow_ranks, diagnosis.change_points) == ([5], ())


def test_recovery_relapse_and_worsening():
    seconds = noisy(300)
    seconds[50:90, 2] *= 1.4
    seconds[150:, 2] *= 1.3
    seconds[220:, 2] *= 1.6
    seconds[100:130, 6] *= 1.5
    diagnosis = analyse(table(seconds))
    assert diagnosis.slow_ranks == [2, 6]
    assert diagnosis.change_points == pytest.approx((50, 90, 100, 130, 150, 220), abs=1)
    assert diagnosis.speed[6] == 1
    assert diagnosis.speed[2] == pytest.approx(1 / 1.3 / 1.6, rel=0.02)


@pytest.mark.parametrize("steps", [3, 5, 10, 20])
def test_a_short_run_can_still_show_a_plain_straggler(steps):
    seconds = noisy(steps, 4, sigma=0.005)
    assert analyse(table(seconds)).slow_ranks == []
    seconds[:, 2] *= 1.5
    assert analyse(table(seconds)).slow_ranks == [2]


def test_timings_without_any_noise():
    seconds = np.ones((40, 4))
    assert analyse(table(seconds)).findings == ()
    seconds[20:, 0] = 1.1
    assert analyse(table(seconds)).change_points == (20,)


def test_warm_up_checkpoints_and_a_hiccup_are_no_findings():
    seconds = noisy(300)
    seconds[:3] *= 8
    seconds[:12, 4] *= 3
    seconds[25::25] *= 6
    seconds[10::10, 0] *= 4
    seconds[200:205, 3] *= 5
    assert analyse(table(seconds)).findings == ()


def test_a_rank_that_pauses_often_is_named():
    seconds = noisy(300)
    seconds[100::5, 3] *= 2
    (finding,) = analyse(table(seconds)).findings
    assert (finding.ranks, finding.first_step, finding.bad_worker) == ((3,), 100, True)
    assert finding.size == pytest.approx(1.2, abs=0.02)


def test_a_rank_that_slows_gradually_is_named():
    seconds = noisy(300)
    seconds[100:, 3] *= np.linspace(1, 1.5, 200)
    assert causes(analyse(table(seconds))) == [(Cause.UNKNOWN, (3,))]


@pytest.mark.parametrize("stage", [[0] * 8, [0, 0, 1, 1, 2, 2, 3, 3], [0, 1], [0]])
def test_when_all_are_slow_nobody_is_blamed(stage):
    seconds = noisy(200, len(stage))
    seconds[80:140] *= 1.4
    diagnosis = analyse(table(seconds, stage=stage))
    assert (diagnosis.slow_ranks, diagnosis.change_points) == ([], (80, 140))
    assert causes(diagnosis) == [(Cause.UNKNOWN, tuple(range(len(stage))))]


@pytest.mark.parametrize("stage", [[0] * 4, [0, 0, 1, 1], [0, 1, 2, 3]])
@pytest.mark.parametrize("first", [60, 0])
def test_earlier_episodes_are_not_the_normal_past(stage, first):
    seconds = noisy(610, 4)
    episodes = [(start, start + 70) for start in range(first, first + 550, 110)]
    for start, stop in episodes:
        seconds[start:stop] *= 1.5
    diagnosis = analyse(table(seconds, stage=stage))
    (finding,) = diagnosis.findings
    assert (finding.episodes, finding.bad_worker) == (tuple(episodes), False)
    assert diagnosis.change_points == tuple(step for one in episodes for step in one if step)
    assert diagnosis.slowdown == pytest.approx(1.29, abs=0.01)


@pytest.mark.parametrize("first", [0, 3, 10])
def test_a_job_that_is_slow_early_and_most_of_the_time(first):
    seconds = noisy(600, 1, sigma=0.01)
    for start in range(first, 580, 65):
        seconds[start : start + 50] *= 1.5
    (finding,) = analyse(table(seconds)).findings
    assert len(finding.episodes) == (9 if first else 8)  # The first 50 steps may be warm-up.
    assert finding.size == pytest.approx(1.5, rel=0.02)


def test_a_job_that_gets_quicker_is_held_to_its_new_pace():
    seconds = noisy(400, 4)
    seconds[:120] *= 1.6
    assert analyse(table(seconds)).findings == ()
    seconds[300:340] *= 1.3
    assert analyse(table(seconds)).change_points[-2:] == (300, 340)


def test_a_slowdown_of_all_that_worsens_costs_what_each_level_costs():
    seconds = noisy(300, 4)
    seconds[100:] *= 1.3
    seconds[220:] *= 2
    assert analyse(table(seconds)).slowdown == pytest.approx((100 + 156 + 208) / 300, rel=0.02)


def test_episodes_of_one_rank_make_one_finding():
    seconds = noisy(300, sigma=0.005)
    for start, stop in [(40, 70), (120, 150), (260, 300)]:
        seconds[start:stop, 3] *= 1.5
    (finding,) = analyse(table(seconds, first_step=1000)).findings
    assert finding.to_json()["episodes"] == [[1040, 1070], [1120, 1150], [1260, None]]
    assert finding.headline.startswith("rank 3: 1.50x slower in 3 episodes from step 1040;")


def test_a_rank_that_recovers_as_all_slow_down_gets_nobody_blamed():
    seconds = noisy(300, 16)
    seconds[30:150, 5] *= 1.5
    seconds[150:] *= 1.5
    assert analyse(table(seconds)).slow_ranks == [5]


def test_one_rank_stands_out_of_a_slowdown_of_all():
    seconds = noisy()
    seconds[80:] *= 1.4
    seconds[80:, 3] *= 1.3
    assert analyse(table(seconds)).slow_ranks == [3]


@pytest.mark.parametrize(("ranks", "slow"), [(4, 2), (4, 3), (8, 4), (8, 6), (32, 20)])
def test_half_or_most_of_the_ranks_slow_down(ranks, slow):
    seconds = noisy(200, ranks)
    seconds[100:, :slow] *= 1.3
    diagnosis = analyse(table(seconds))
    assert (diagnosis.slow_ranks, diagnosis.change_points) == (list(range(slow)), (100,))


def test_a_heavy_stage_blames_no_worker_and_hides_none():
    stage = np.repeat(range(4), 4)
    seconds = noisy(200, 16) * np.array([0.7, 1, 1, 1.5])[stage]
    diagnosis = analyse(table(seconds, stage=stage))
    assert (diagnosis.slow_ranks, diagnosis.findings[0].stage) == ([], 3)
    assert diagnosis.slowdown == pytest.approx(1.5 / 1.05, rel=0.04)
    seconds[:, 1] *= 1.2
    assert analyse(table(seconds, stage=stage)).slow_ranks == [1]


def test_a_stage_of_one_rank_is_held_to_its_own_past():
    seconds = noisy(200, 4) * [1, 1, 1, 1.3]
    seconds[100:, 1] *= 1.25
    diagnosis = analyse(table(seconds, stage=range(4)))
    assert diagnosis.slow_ranks == [1]
    assert "cannot tell" in diagnosis.findings[-1].evidence


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("fixed", [0, 0.3])
@pytest.mark.parametrize("jitter", [0, 0.2])
@pytest.mark.parametrize("signal", ["tokens", "expert_load"])
def test_more_work_is_not_a_slow_machine(ranks, fixed, jitter, signal):
    work = np.exp(np.random.default_rng(1).normal(0, jitter, (200, ranks)))
    work[:, 1] *= 1.6
    seconds = noisy(200, ranks) * (fixed + (1 - fixed) * work)
    uneven = Cause.UNEVEN_TOKENS if signal == "tokens" else Cause.UNEVEN_EXPERTS
    assert causes(analyse(table(seconds, **{signal: 4096 * work}))) == [(uneven, (1,))]
    seconds[:, 1] *= 1.5
    assert analyse(table(seconds, **{signal: 4096 * work})).slow_ranks == [1]


def test_a_slow_machine_that_was_given_less_work_is_still_slow():
    tokens = np.full((200, 4), 4096.0)
    tokens[:, 2] /= 2
    diagnosis = analyse(table(noisy(200, 4), tokens=tokens))
    assert diagnosis.slow_ranks == [2]
    assert diagnosis.speed[2] == pytest.approx(0.5, rel=0.02)


def test_longer_sequences_for_all_are_no_slowdown():
    tokens = np.repeat([2048.0, 8192], 100)[:, None] * np.ones(4)
    assert analyse(table(noisy(200, 4) * tokens / 2048, tokens=tokens)).findings == ()


def test_slow_ranks_of_one_host_are_reported_as_that_host():
    seconds = noisy(200, 16)
    seconds[60:, [4, 5, 6, 7, 13]] *= 1.3
    diagnosis = analyse(table(seconds, hosts=[f"node{rank // 4}" for rank in range(16)]))
    found = {finding.host: finding.ranks for finding in diagnosis.findings}
    assert found == {"node1": (4, 5, 6, 7), None: (13,)}


def test_missing_timings_are_unknown():
    seconds = noisy()
    seconds[np.random.default_rng(0).random(seconds.shape) < 0.3] = np.nan
    seconds[:, 2] = seconds[50:60] = np.nan
    diagnosis = analyse(table(seconds))
    assert (diagnosis.findings, diagnosis.speed[2], diagnosis.speed[3]) == ((), None, 1)
    assert "rank 2" in diagnosis.notes[0]
    seconds[100:, 5] *= 1.3
    assert analyse(table(seconds)).slow_ranks == [5]


@pytest.mark.parametrize("seconds", [np.full((50, 4), np.nan), np.zeros((0, 4)), noisy(50, 1)])
def test_no_timings_or_no_peers_give_no_verdict(seconds):
    diagnosis = analyse(table(seconds))
    assert (diagnosis.slowdown, diagnosis.findings) == (None, ())
    assert diagnosis.verdict.startswith("No verdict")


@pytest.mark.slow
def test_simulated_jobs():
    jobs = [simulate(seed, faulty=seed % 2 == 1) for seed in range(5000, 5100)]
    wrong = [job.story for job in jobs if analyse(job.timings).slow_ranks != job.slow_ranks]
    assert len(wrong) <= 1, wrong


@pytest.mark.parametrize("seed", range(10))
def test_a_slowdown_of_30_percent_is_found_within_10_steps(seed):
    job = simulate(seed, faulty=True, factor=1.3, fault="sudden")
    so_far = (job.timings.rows(slice(job.onset + steps)) for steps in range(7, 11))
    assert job.slow_ranks in (analyse(timings).slow_ranks for timings in so_far)


def test_a_rank_that_was_always_a_little_slower_has_its_onset_too():
    seconds = noisy(200, sigma=0.01) * [1, 1, 1.055, 1, 1, 1, 1, 1]
    seconds[185:, 2] *= 1.3
    diagnosis = analyse(table(seconds))
    assert (diagnosis.slow_ranks, diagnosis.change_points) == ([2], (185,))


def test_the_change_point_filter_follows_levels_but_not_spikes():
    series = np.log(noisy(300, 2, kind="lognormal with spikes"))
    series[100:180, 0] += 0.2
    series[5::7, 1] = np.nan
    assert segment(series, np.full(2, 0.02)) == [[0, 100, 180, 300], [0, 300]]


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 101, 150])
def test_the_median_of_others_is_what_it_says(width):
    rng = np.random.default_rng(width)
    values = rng.integers(5, size=(60, width)).astype(float)
    values[rng.random(values.shape) < 0.25] = np.nan
    expected = [[robust.typical(np.delete(row, place)) for place in range(width)] for row in values]
    np.testing.assert_array_equal(robust.median_of_others(values), expected)


@pytest.mark.parametrize("missing", [0, 0.02, np.linspace(0, 1.05, 40)[:, None]])
@pytest.mark.parametrize("width", [101, 300])
def test_the_medians_of_long_rows_are_exact(width, missing):
    rng = np.random.default_rng(width)
    values = np.where(rng.random((40, width)) < missing, np.nan, rng.random((40, width)))
    np.testing.assert_array_equal(robust.median(values, axis=1), [*map(robust.typical, values)])
    expected = [[robust.typical(np.delete(row, place)) for place in range(width)] for row in values]
    np.testing.assert_array_equal(robust.median_of_others(values), expected)


@pytest.mark.parametrize(("seed", "all_slow"), [(365, 1), (9, 1.4), (411, 1.4)])
def test_a_short_and_noisy_past_blames_no_rank(seed, all_slow):
    """A stage's first steps may all be lucky, and so may one rank's while all others slow."""
    seconds = noisy(40, 8, sigma=0.1, seed=seed)
    seconds[7:] *= all_slow
    assert analyse(table(seconds, stage=np.arange(8) // 2)).slow_ranks == []


def test_a_few_slightly_slow_steps_move_neither_onset_nor_recovery():
    seconds = noisy(60, 4, sigma=0.005)
    seconds[15:55, 1] *= 1.1
    seconds[20:50, 1] *= 2
    assert analyse(table(seconds)).change_points == (20, 50)
