"""When to evict, whom to blame, and the hooks of the docs."""

import json
import subprocess
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from examples.eviction import hooks
from paddle_qb.stragglers import Cause, Diagnosis, Finding
from paddle_qb.stragglers.detect.monitor import Monitor
from paddle_qb.stragglers.detect.timings import RankLayout, Timings
from paddle_qb.stragglers.probes import sdc
from paddle_qb.stragglers.remedies import evict
from paddle_qb.stragglers.remedies.eviction import runner
from paddle_qb.stragglers.remedies.eviction.blame import Answer, judge
from paddle_qb.stragglers.remedies.eviction.rendezvous import FileRendezvous
from paddle_qb.stragglers.remedies.eviction.triggers import SlowRanks, Trigger, Watchdog
from tests.support.sleeping_model import SleepingModel, train

LAYOUT = RankLayout(np.arange(8), np.zeros(8, int), tuple("aabbccdd"))


def step_of_eviction(slow_steps, *, factor=2.0, step_seconds=10.0, steps=120):
    """With the real detectors and the default limits. Rank 5 is slow."""
    seconds = step_seconds * np.random.default_rng(0).normal(1, 0.01, (steps, 8))
    seconds[slow_steps, 5] *= factor
    clock, monitor, slow_ranks = (
        seconds.max(axis=1).cumsum(),
        Monitor(),
        SlowRanks(LAYOUT, 1.25, 300),
    )
    for rows in np.arange(steps).reshape(-1, 5):
        diagnosis = monitor.update(Timings(rows, LAYOUT, seconds[rows]))
        if trigger := slow_ranks.update(rows[-1], clock[rows[-1]], diagnosis):
            assert trigger.suspects == {5}
            return rows[-1]
    return None


def test_a_lasting_slowdown_evicts_once_it_has_lasted():
    """300 s are 15 slow steps. Noticing and confirming take 7 each, and gathers are 5 apart."""
    assert 15 + 14 <= step_of_eviction(range(40, 120)) - 40 <= 15 + 14 + 10


@pytest.mark.parametrize(
    "case",
    [
        {"slow_steps": [40], "factor": 1000},
        {"slow_steps": range(40, 54)},
        {"slow_steps": range(40, 46), "step_seconds": 600},
        {"slow_steps": range(40, 50), "step_seconds": 600},
        {"slow_steps": [*range(30, 42), *range(60, 72), *range(90, 102)]},
        {"slow_steps": range(40, 120), "factor": 1.15},
    ],
    ids=["one stall", "280 s", "six long steps", "ten long steps", "three periods", "mild"],
)
def test_a_hiccup_never_evicts(case):
    assert step_of_eviction(**case) is None


@pytest.mark.parametrize(
    ("cause", "bad_worker"), [(Cause.GARBAGE_COLLECTION, True), (Cause.UNEVEN_EXPERTS, False)]
)
def test_what_is_not_the_machines_fault_never_evicts(cause, bad_worker):
    fields = {"ranks": (1,), "first_step": 0, "size": 2, "evidence": ""}
    findings = (Finding(cause=cause, bad_worker=bad_worker, **fields),)
    diagnosis, slow_ranks = Diagnosis(findings=findings, speed={1: 0.5}), SlowRanks(LAYOUT, 1.25, 0)
    assert not any(slow_ranks.update(step, step, diagnosis) for step in range(50))


def suspects_among_256(slow, *, throttled=(), ep=64, factor=1.5):
    """Those that eviction settles on, with the real detectors. A host has 8 ranks."""
    ranks = np.arange(256)
    hosts = tuple(f"host{rank // 8}" for rank in ranks)
    layout = RankLayout(ranks, 0 * ranks, hosts, {"ep": ranks // ep} if ep else {})
    seconds = np.random.default_rng(0).normal(1, 0.01, (60, 256))
    seconds[20:, slow] *= factor
    clock = np.full_like(seconds, 1980)
    clock[20:, list(throttled)] = 1200
    timings = Timings(np.arange(60), layout, seconds, data=0 * seconds, gc=0 * seconds)
    timings = replace(timings, gpu_clock=clock if throttled else None)
    monitor, slow_ranks = Monitor(), SlowRanks(layout, 1.25, 0)
    for rows in np.arange(60).reshape(-1, 10):
        diagnosis = monitor.update(timings.rows(rows))
        trigger = slow_ranks.update(rows[-1], rows[-1], diagnosis)
    assert diagnosis.slow_ranks
    return sorted(trigger.suspects) if trigger else []


@pytest.mark.parametrize("ep", [64, None], ids=["fleet's group", "the model's own group"])
def test_ranks_that_wait_unseen_for_a_slow_gpu_are_spared(ep, our_warnings):
    assert suspects_among_256(range(64, 128), throttled=[70], ep=ep) == [70]
    assert suspects_among_256(range(64, 128), ep=ep) == []
    assert suspects_among_256(range(64, 128), ep=ep, factor=1.25) == []  # half are past the limit
    assert "may only wait for one rank" in our_warnings()[0]


@pytest.mark.parametrize(
    ("slow", "ep"), [([3, 40, 70, 200], 64), ([3, 40, 70, 200], None), (range(8, 16), 8)]
)
def test_scattered_slow_ranks_or_one_whole_host_are_still_evicted(slow, ep):
    assert suspects_among_256(slow, ep=ep) == list(slow)


def verdict_on(reason, suspects=(), *, silent=(), odd=None, **usual):
    """`odd` has, by rank, what its answer differs in."""
    usual = {"step": 7, "device": "cpu", "self_test": {"passed": True}} | usual
    ranks = [rank for rank in range(8) if rank not in silent]
    answers = {rank: Answer(**usual | (odd or {}).get(rank, {})) for rank in ranks}
    return judge(Trigger(reason, [], frozenset(suspects)), answers, LAYOUT)


@pytest.mark.parametrize(
    ("answers", "hosts"),
    [
        ({"silent": [2, 3], "waiting": True}, ["b"]),
        ({"waiting": True, "odd": {6: {"waiting": False}}}, ["d"]),
        ({"stack": ["loss"], "odd": {4: {"stack": ["loader"]}}}, ["c"]),
        ({"self_test": {"passed": None}, "odd": {0: {"self_test": {"passed": False}}}}, ["a"]),
        ({"waiting": True}, []),
        ({"silent": [1, 2], "waiting": True}, []),
        ({"silent": range(1, 8)}, []),
    ],
)
def test_a_hang_blames_one_host_or_none(answers, hosts):
    verdict = verdict_on("heartbeat", **answers)
    assert (verdict["exclude_hosts"], verdict["checkpoint"]) == (hosts, None)


def test_most_of_a_job_is_never_excluded():
    assert verdict_on("corruption", range(4))["exclude_hosts"] == ["a", "b"]
    assert verdict_on("corruption", range(5))["exclude_hosts"] == []
    assert verdict_on("corruption", self_test={"passed": False})["exclude_hosts"] == []


def test_a_checkpoint_counts_only_if_every_rank_saved_and_is_sound():
    assert verdict_on("slowdown", [2], saved_to="x")["checkpoint"] == {"step": 7, "path": "x"}
    assert verdict_on("slowdown", [2], silent=[4])["checkpoint"] is None
    verdict = verdict_on("slowdown", [2], odd={7: {"self_test": {"passed": False}}})
    assert (verdict["checkpoint"], verdict["exclude_ranks"]) == (None, [2, 7])


def end_in_corruption(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sdc, "computes_right", lambda: False)
        stragglers = qb.StragglerCallback(check_every=2)
        evict(stragglers, folder, heartbeat_timeout=20)
        with pytest.raises(SystemExit, match="75"):
            train(SleepingModel(work=0), stragglers, 4)


@pytest.mark.slow
def test_a_self_test_that_is_stuck_tells_nothing(tmp_path, monkeypatch):
    assert sdc.self_test()["passed"] is True
    freed = threading.Event()
    monkeypatch.setattr(runner, "self_test", freed.wait)
    end_in_corruption(tmp_path, monkeypatch)
    freed.set()
    (rank,) = json.loads((tmp_path / "verdict.json").read_text())["ranks"]
    assert rank["answer"]["self_test"] == {"passed": None, "detail": "not finished after 2.5 s"}


def test_a_verdict_outlasts_the_launchers_own_restarts_but_not_a_new_launch(
    tmp_path, monkeypatch, our_warnings
):
    def verdicts_after_a_healthy_run():
        stragglers = qb.StragglerCallback(every=1)
        evict(stragglers, tmp_path)
        train(SleepingModel(work=0), stragglers, 3)
        return sorted(path.name for path in tmp_path.glob("*.json"))

    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("POD_NAME", "first")
    end_in_corruption(tmp_path, monkeypatch)
    assert verdicts_after_a_healthy_run() == ["verdict.json"]
    assert "still stands" in our_warnings()[-1]
    end_in_corruption(tmp_path, monkeypatch)
    assert verdicts_after_a_healthy_run() == ["verdict-1.json", "verdict.json"]
    monkeypatch.setenv("POD_NAME", "second")
    assert verdicts_after_a_healthy_run() == ["verdict-1.json", "verdict-2.json"]


def test_a_wrong_product_ends_one_process_and_earlier_verdicts_are_kept(tmp_path, monkeypatch):
    monkeypatch.delenv("POD_NAME", raising=False)
    right = paddle.matmul
    monkeypatch.setattr(paddle, "matmul", lambda *factors: right(*factors) + 1)
    for _ in range(3):
        stragglers = qb.StragglerCallback(check_every=2)
        evict(stragglers, tmp_path, save=pytest.fail)
        with pytest.raises(SystemExit, match="75"):
            train(SleepingModel(work=0), stragglers, 4)
    names = ["verdict-1.json", "verdict-2.json", "verdict.json"]
    assert sorted(path.name for path in tmp_path.glob("*.json")) == names
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (verdict["reason"], verdict["exclude_ranks"]) == ("corruption", [0])
    assert verdict["ranks"][0]["answer"]["self_test"]["passed"] is False


class Slow(paddle.nn.Layer):
    def forward(self, seconds):
        time.sleep(seconds)


def write(file, size):
    file.write_bytes(bytes(size))
    time.sleep(0.01)


def read(file):
    if not file.exists():
        file.write_bytes(bytes(1 << 18))
    file.read_bytes()
    time.sleep(0.01)


def write_in_a_child(file):
    """The parent only waits, as it does for an upload or for a worker that saves."""
    script = 'for n in $(seq 100); do head -c 262144 /dev/zero > "$0"; sleep 0.01; done'
    subprocess.run(["sh", "-c", script, file], check=True)


@pytest.mark.parametrize(
    ("work", "is_hang"),
    [
        (lambda file, hung: write(file, 1 << 18), False),
        (lambda file, hung: write_in_a_child(file), False),
        (lambda file, hung: read(file), False),
        (lambda file, hung: Slow()(0.01), False),
        (lambda file, hung: write(file, 10), True),
        (lambda file, hung: type("Stuck", (Slow,), {"forward": lambda _: hung.wait(60)})()(), True),
    ],
    ids=[
        "a save",
        "a child's save",
        "a load",
        "another model's passes",
        "a log's lines",
        "a pass that is stuck",
    ],
)
def test_only_work_that_makes_no_progress_is_a_hang(tmp_path, monkeypatch, work, is_hang):
    monkeypatch.setattr("paddle_qb.stragglers.remedies.eviction.triggers._force_exit_after", id)
    hung, timeout = threading.Event(), 0.5
    watchdog = Watchdog(SimpleNamespace(ticks=0), FileRendezvous(tmp_path), timeout, hung.set)
    watchdog.start()
    deadline = time.monotonic() + (60 if is_hang else 3 * timeout)
    while time.monotonic() < deadline and not hung.is_set():
        work(tmp_path / "file", hung)
    watchdog.stop()
    assert hung.is_set() == is_hang


def test_closing_the_callback_waits_for_the_watchdog_to_end(tmp_path):
    model, stragglers, watchdogs = SleepingModel(work=0), qb.StragglerCallback(every=1), set()
    evict(stragglers, tmp_path, heartbeat_timeout=5)
    stragglers.subscribe(
        lambda *_: watchdogs.update(one for one in threading.enumerate() if "watchdog" in one.name)
    )
    before = set(threading.enumerate())
    train(model, stragglers, 3)
    (watchdog,) = watchdogs - before
    assert not watchdog.is_alive()
    assert not any(layer._forward_pre_hooks for layer in model.sublayers(include_self=True))


@pytest.mark.parametrize(
    "bad",
    [
        {"stragglers": qb.StragglerCallback},
        {"stragglers": None},
        {"folder": None},
        {"save": "checkpoints/"},
        {"hook": "kubectl cordon"},
        {"slowdown": 0.25},
        {"slowdown": "2"},
        {"lasting": -1},
        {"lasting": float("nan")},
        {"heartbeat_timeout": 0},
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_once(bad, tmp_path):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        evict(**{"stragglers": qb.StragglerCallback(), "folder": tmp_path} | bad)


def test_a_folder_that_cannot_be_made_is_refused_at_the_first_gather(tmp_path):
    (tmp_path / "file").touch()
    stragglers = qb.StragglerCallback(every=1)
    evict(stragglers, tmp_path / "file")
    with pytest.raises(ValueError, match="cannot write to its folder"):
        train(SleepingModel(work=0), stragglers, 3)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Stand-ins for kubectl and scontrol are all that is on PATH. They note their arguments."""
    for name in ("kubectl", "scontrol"):
        (tmp_path / name).write_text(
            "#!/bin/sh\n"
            f'printf "%s\\t" {name} "$@" >>calls; echo >>calls\n'
            'case "$1 $5" in "get gone") exit 1 ;; get*) printf "node of %s" "$5" ;; esac\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda: [line.split("\t")[:-1] for line in (tmp_path / "calls").read_text().splitlines()]


ODD_HOST = "-n $(echo x); 'y' z"


def test_the_kubernetes_hook_cordons_each_pods_node(calls):
    hooks.cordon_kubernetes_nodes({"exclude_hosts": ["worker-3", ODD_HOST]})
    ask = ["kubectl", "get", "pod", "--output=jsonpath={.spec.nodeName}", "--"]
    assert calls() == [
        [*ask, "worker-3"],
        ["kubectl", "cordon", "--", "node of worker-3"],
        [*ask, ODD_HOST],
        ["kubectl", "cordon", "--", f"node of {ODD_HOST}"],
    ]
    with pytest.raises(subprocess.CalledProcessError):
        hooks.cordon_kubernetes_nodes({"exclude_hosts": ["gone"]})


def test_the_slurm_hook_drains_each_node(calls):
    hosts = ["gpu7.example", ODD_HOST]
    hooks.drain_slurm_nodes({"exclude_hosts": hosts, "reason": "slowdown", "step": 9})
    rest = ["State=DRAIN", "Reason=paddle_qb: slowdown at step 9"]
    assert calls() == [
        ["scontrol", "update", f"NodeName={node}", *rest] for node in ("gpu7", ODD_HOST)
    ]
