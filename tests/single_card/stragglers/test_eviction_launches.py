"""Evictions that end real processes."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from examples.eviction import train
from tests.support.launch import ROOT, launch

HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


def evicted(script, folder, *arguments, ranks):
    run = launch(HERE / script, folder, *map(str, arguments), ranks=ranks, check=False)
    assert set(run.exits.values()) == {75}, run.explain()
    return run, json.loads((folder / "verdict.json").read_text())


def test_a_rank_that_is_stuck_is_told_from_the_one_that_waits_for_it(tmp_path):
    run, verdict = evicted("hang.py", tmp_path, "stuck", 1, ranks=2)
    assert (verdict["reason"], verdict["step"], verdict["checkpoint"]) == ("heartbeat", 5, None)
    waiting, stuck = (one["answer"] for one in verdict["ranks"])
    assert (waiting["waiting"], stuck["waiting"]) == (True, False)
    assert stuck["stack"][-1].endswith("in load_data")
    assert (tmp_path / "events").read_text() == "hook [1]\n"
    assert "Exclude rank 1" in run.logs[run.first_failed_rank]


def test_the_verdict_needs_no_rank_0(tmp_path):
    _, verdict = evicted("hang.py", tmp_path, "frozen", 0, ranks=2)
    assert [one["answer"] is None for one in verdict["ranks"]] == [True, False]
    assert verdict["evidence"][-1] == "No answer: rank 0."
    assert (tmp_path / "events").read_text() == "hook [0]\n"


def test_a_rank_that_cannot_run_python_still_ends_and_shows_its_stack(tmp_path):
    run = launch(HERE / "hang.py", tmp_path, "holding the GIL", "0", ranks=1, check=False)
    assert run.exits == {0: 1}
    assert "in load_data" in run.logs[0].partition("Timeout")[2]


def test_a_trainer_is_evicted_with_a_checkpoint_of_its_own_kind(tmp_path):
    _, verdict = evicted("evict_in_trainer.py", tmp_path, ranks=2)
    assert (verdict["reason"], verdict["exclude_ranks"]) == ("slowdown", [1])
    saved = tmp_path / f"checkpoint-{verdict['step']}"
    assert verdict["checkpoint"]["path"] == str(saved)
    assert {"model_state", "optimizer_state", "trainer_state.bin"} <= {
        path.name for path in saved.iterdir()
    }


def test_the_example_goes_on_without_the_slow_worker_as_if_nothing_had_happened(tmp_path):
    run = launch(ROOT / "examples/eviction/restart.py", tmp_path, ranks=1, check=False)
    assert run.ok, run.explain()
    log = run.logs[0]
    assert "going on after step" in log.partition("restarting on a and c")[2]
    model, optimizer = train.new_model()
    for step in range(1, train.STEPS + 1):
        train.loss_of(model, step).backward()
        optimizer.step()
        optimizer.clear_grad()
    ended = paddle.load(str(tmp_path / "checkpoint.pdparams"))
    assert ended["step"] == train.STEPS
    np.testing.assert_allclose(ended["model"]["weight"].numpy(), model.weight.numpy(), atol=1e-5)


def test_a_job_that_never_closes_its_callback_leaves_no_watchdog_or_hook_at_exit(tmp_path):
    (tmp_path / "job.py").write_text(
        "import atexit, threading\n"
        "atexit.register(lambda: print('left:', [one.name for one in threading.enumerate()]))\n"
        "atexit.register(lambda: print('hooks:', len(model._forward_pre_hooks)))\n"
        "import paddle, paddle_qb as qb\n"
        "from paddle_qb.stragglers.remedies import evict\n"
        "model, stragglers = paddle.nn.Linear(2, 2), qb.StragglerCallback(every=1)\n"
        "evict(stragglers, 'eviction')\n"
        "stragglers.step(model), stragglers.step(model)\n"
        "print('running:', threading.active_count())\n"
    )
    log = launch(tmp_path / "job.py", ranks=1).logs[0]
    assert "running: 2" in log and "left: ['MainThread']" in log and "hooks: 0" in log
