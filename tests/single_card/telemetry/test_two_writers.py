"""No job or callback hides what another has logged to the same folder."""

import contextlib
import subprocess
import sys

import paddle
import pytest

import paddle_qb as qb
from paddle_qb.telemetry import read_records

KINDS = {"balance-0": qb.QuantileBalancingCallback, "stragglers": qb.StragglerCallback}
either_callback = pytest.mark.parametrize("stream", KINDS)
# It leaves a forked child behind, as a killed job may leave its data loaders.
OTHER_JOB = """
import os, pathlib, sys
from paddle_qb.telemetry.claims import Claim
try:
    Claim(pathlib.Path(sys.argv[1]), sys.argv[2], print).hold()
except ValueError:
    sys.exit(print("refused"))
if os.fork():
    print("logging", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def other_job(folder, stream):
    command = [sys.executable, "-c", OTHER_JOB, folder, stream]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        yield job, job.stdout.readline().strip()


def train(callback, steps, balancer=None):
    balancer = balancer or qb.Balancer(4, 1)
    for step in steps:
        balancer(paddle.rand([64, 4]))
        callback.step(balancer, step=step)


def last_step(folder):
    return max(record["step"] for record in read_records(folder))


@either_callback
def test_a_second_job_is_refused_until_the_first_has_died(tmp_path, stream):
    (tmp_path / f"{stream}.jsonl").write_text("the first job's")
    callback = KINDS[stream](log_dir=tmp_path)
    with other_job(tmp_path, stream) as (job, outcome):
        assert outcome == "logging"
        with pytest.raises(ValueError, match="another job is logging"):
            train(callback, [1])
        assert [path.read_text() for path in tmp_path.glob("[!.]*")] == ["the first job's"]
        job.kill()
        job.wait()
        train(callback, [1, 2, 3])
    callback.close()
    assert last_step(tmp_path) == 3


@either_callback
def test_a_folder_is_claimed_from_the_first_step_until_close(tmp_path, stream):
    callback = KINDS[stream](log_dir=tmp_path)
    train(callback, [1])
    with other_job(tmp_path, stream) as (_, outcome):
        assert outcome == "refused"
    callback.close()
    with other_job(tmp_path, stream) as (_, outcome):
        assert outcome == "logging"


@either_callback
def test_the_first_of_two_callbacks_cannot_go_on_whatever_the_folders_name(tmp_path, stream):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    first, second = (KINDS[stream](log_dir=tmp_path / name) for name in ("run", "link"))
    balancer = qb.Balancer(4, 1)
    train(first, range(1, 12), balancer)
    train(second, [1, 2, 3])
    with pytest.raises(ValueError, match="give each callback a log_dir"):
        train(first, [12], balancer)
    for callback in second, first:
        callback.close()
    assert (last_step(tmp_path / "run/earlier-1"), last_step(tmp_path / "run")) == (11, 3)


@either_callback
def test_a_callback_that_trains_again_keeps_its_first_log(tmp_path, stream):
    callback = KINDS[stream](log_dir=tmp_path)
    for steps in 8, 3:
        train(callback, range(1, steps + 1))
        callback.close()
    assert (last_step(tmp_path / "earlier-1"), last_step(tmp_path)) == (8, 3)


@either_callback
def test_a_new_job_is_refused_if_the_earlier_log_cannot_be_moved(tmp_path, stream):
    earlier, callback = (KINDS[stream](log_dir=tmp_path) for _ in range(2))
    train(earlier, [1, 2, 3])
    earlier.close()
    (tmp_path / "earlier-1").symlink_to("nowhere")
    with pytest.raises(ValueError, match="cannot be moved"):
        train(callback, [1])
    callback.close()
    assert last_step(tmp_path) == 3
