"""What live jobs on four real ranks leave in their run log, and what the report makes of it."""

import re
import shlex

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from paddle_qb.cli import main
from paddle_qb.telemetry.load_sample import read_segments
from tests.support.controlled_clock import controlled_clock
from tests.support.ranks import from_every_rank, watched_all_reduces
from tests.support.sleeping_model import WORK, SleepingModel, train


def test_early_micro_batches_are_summed_over_the_ep_group_at_log_steps_only(shared_folder):
    balancer, counted, sums = qb.Balancer(8, 2), [], []
    balancer.routed_layer.expert_group = dist.get_group()
    # The other ranks have no log, and must join the same collectives all the same.
    callback = qb.QuantileBalancingCallback(log_dir=None if dist.get_rank() else shared_folder)
    paddle.seed(dist.get_rank())
    for _ in range(23):
        counted.append(np.bincount(balancer(paddle.rand([32, 8])).numpy().ravel(), minlength=8))
        with watched_all_reduces() as calls:
            callback.step(balancer)
        sums.append(len(calls))
    callback.close()
    assert sums[1:] == [2 if step % 10 else 4 for step in range(2, 24)]
    expected = np.sum(from_every_rank(counted), axis=0)
    (segment,) = read_segments(shared_folder)
    np.testing.assert_array_equal(segment.loads[0], expected[:20])


def report_and_follow(folder, capsys):
    """The report's first screen, and what its first command prints."""
    assert main(["report", str(folder), "-o", str(folder / "report.html")]) == 0
    words = capsys.readouterr().out
    assert main(shlex.split(re.search(r"  paddle-qb (.*)", words)[1])) == 0
    return words.partition("\n\nDetails")[0], capsys.readouterr().out


def test_forty_default_steps_under_ep_end_in_a_placement(shared_folder, monkeypatch, capsys):
    monkeypatch.chdir(shared_folder)
    balancer = qb.Balancer(16, 2)
    balancer.frozen = balancer.routed_layer.came_trained = True
    balancer.routed_layer.expert_group = dist.get_group()
    callback, counted = qb.QuantileBalancingCallback(log_dir=shared_folder), []
    paddle.seed(dist.get_rank())
    for _ in range(40):
        chosen = balancer(paddle.rand([64, 16]) + 0.15 * (paddle.arange(16) < 4).astype("float32"))
        counted.append(np.bincount(chosen.numpy().ravel() // 4, minlength=4))
        callback.step(balancer)
    callback.close()
    by_rank = np.sum(from_every_rank(counted), axis=0)
    if dist.get_rank() == 0:
        words, placed = report_and_follow(shared_folder, capsys)
        peak = (by_rank.max(axis=1) / by_rank.mean(axis=1)).mean()
        assert f": The step waits for a rank with {peak:.2f}x the mean load." in words
        assert f"{re.search(r'for (..%) less', words)[1]} less" in placed


def test_a_live_straggler_leads_the_report_of_a_balanced_run(shared_folder, capsys):
    with controlled_clock() as clock:
        model = SleepingModel(sleep=clock.sleep)
        model.balancer = qb.Balancer(8, 2)
        balancing = qb.QuantileBalancingCallback(log_dir=shared_folder)
        replica = paddle.DataParallel(model)
        clock.wait_in_buckets([model.first.weight])

        def before_step(step):
            clock.sleep(3 * WORK * (step >= 20 and dist.get_rank() == 2))
            model.balancer(paddle.rand([512, 8]))
            balancing.step(model, step=step, metrics={"loss": 2.0})

        stragglers = qb.StragglerCallback(log_dir=shared_folder)
        (finding,) = train(replica, stragglers, 40, before_step).findings
        balancing.close()
    if dist.get_rank() == 0:
        words, plan = report_and_follow(shared_folder, capsys)
        size, step = re.search(
            r": Rank 2: (\S+)x slower from step (\d+); .* data loading", words
        ).groups()
        assert (float(size), int(step)) == (pytest.approx(finding.size, rel=0.05), 20)
        assert re.search(rf"!! Stragglers +{size}x slower +rank 2", words)
        assert re.search(r"\n    Worst MaxVio +0\.", words)
        assert "At fault: rank 2." in plan and "1. " in plan
