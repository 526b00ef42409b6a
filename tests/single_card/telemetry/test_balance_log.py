import subprocess
import sys

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.telemetry import balance_log, read_records
from paddle_qb.telemetry.balance_log import BalanceLog
from paddle_qb.telemetry.load_sample import read_segments
from tests.support.run_logs import (
    EVEN,
    UNEVEN,
    stats_of,
    stats_of_micro_batches,
    with_max_vio,
    write_run,
)

READS_TO_CPU = ("numpy", "item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__array__")


def column(folder, kind, field):
    return {record["step"]: record[field] for record in read_records(folder, kind)}


def loads_kept(folder, layer):
    return [step for step, layers in column(folder, "loads", "layers").items() if layer in layers]


def test_the_callback_logs_what_its_stats_say(tmp_path):
    paddle.seed(0)
    model = paddle.nn.LayerList([qb.Balancer(8, 2), qb.Balancer(5, 1, method="k3")])
    callback, stats = qb.QuantileBalancingCallback(log_dir=tmp_path, log_every=3), {}
    for step in range(1, 8):
        model[0](paddle.rand([4096, 8]))
        model[1](paddle.rand([4096, 5]))
        stats[step] = callback.step(model, metrics={"loss": paddle.to_tensor(8.0 - step)})
    callback.close()
    assert column(tmp_path, "balance", "steps") == {1: 1, 3: 2, 6: 3, 7: 1}
    for record in read_records(tmp_path, "balance"):
        for field in ("tokens", "max_vio", "idle_experts", "gain", "bias_change"):
            expected = getattr(stats[record["step"]], field)
            np.testing.assert_allclose(record[field], expected, rtol=6e-3, atol=1e-4)
    *_, last = read_records(tmp_path, "loads")
    assert last["load"] == [load.tolist() for load in stats[7].load]
    np.testing.assert_allclose(last["bias"][1], stats[7].bias[1], atol=1e-5)
    assert column(tmp_path, "metrics", "values") == {n: {"loss": 8 - n} for n in range(1, 8)}


def test_the_device_is_read_at_log_steps_only(tmp_path, monkeypatch):
    balancer, steps = qb.Balancer(8, 2), []
    for _ in range(12):
        balancer(paddle.rand([16, 8]))
        steps.append((qb.QuantileBalancingCallback().step(balancer), paddle.rand([])))
    read_at = set()

    def watched(real):
        return lambda *args, **options: (read_at.add(step), real(*args, **options))[1]

    for name in READS_TO_CPU:
        monkeypatch.setattr(paddle.Tensor, name, watched(getattr(paddle.Tensor, name)))
    log = BalanceLog(tmp_path, every=5, groups=[])
    for step, (stats, loss) in enumerate(steps, 1):
        log.record_metrics(step, {"loss": loss})
        log.record(step, stats)
    assert read_at == {5, 10}
    log.close()


def test_a_held_loss_survives_the_trainers_zeroing_it(tmp_path, our_warnings):
    log, loss = BalanceLog(tmp_path, every=10, groups=[]), paddle.to_tensor(2.5)
    log.record_metrics(1, {"loss": loss, "absent": None, "text": "words"})
    loss.zero_()
    log.close()
    assert column(tmp_path, "metrics", "values") == {1: {"loss": 2.5}}
    assert our_warnings() == ["the run log leaves out 'text': it must be a number, but is a str"]


def test_a_loop_that_goes_back_to_a_checkpoint_counts_steps_once(tmp_path):
    log = BalanceLog(tmp_path, every=10, groups=[])
    for load, steps in ((UNEVEN, range(1, 36)), (EVEN, range(21, 31))):
        for step in steps:
            log.record_metrics(step, {"loss": load[0]})
            log.record(step, stats_of({"a": load}))
    log.close()
    assert column(tmp_path, "balance", "max_vio") == {1: [3], 10: [3], 20: [3], 21: [0], 30: [0]}
    losses = [record["values"]["loss"] for record in read_records(tmp_path, "metrics")]
    assert losses == [4000] * 20 + [1000] * 10


@pytest.mark.slow
def test_a_loop_that_crashes_or_forgets_close_keeps_its_last_steps(tmp_path):
    script = """
import os, sys, paddle, paddle_qb as qb
def train():
    balancer, callback = qb.Balancer(8, 2), qb.QuantileBalancingCallback(log_dir="run")
    for _ in range(3):
        balancer(paddle.rand([16, 8]))
        callback.step(balancer, metrics={"loss": paddle.ones([])})
os.chdir(sys.argv[1])
train()
if not os.fork():
    sys.exit()
os.wait()
os.chdir("..")
1 / 0
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert run.stderr.endswith(b"ZeroDivisionError: division by zero\n")
    assert list(column(tmp_path / "run", "loads", "load")) == [1, 3]
    assert len((tmp_path / "run" / "metrics-0.jsonl").read_text().splitlines()) == 3


def test_a_failed_rank_exits_without_waiting_for_its_device(tmp_path, monkeypatch):
    log = BalanceLog(tmp_path, every=10, groups=[])
    log.record(1, stats_of({"a": EVEN}))
    monkeypatch.setattr(sys, "last_value", RuntimeError("a peer died"), raising=False)
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 2)
    balance_log._close_forgotten_logs()
    assert not list(tmp_path.glob("*.jsonl"))
    log.close()


def test_a_forgotten_log_gives_way_to_the_next_and_cannot_go_on(tmp_path):
    forgotten = BalanceLog(tmp_path, every=10, groups=[])
    forgotten.record(2, stats_of({"a": UNEVEN}))
    log = BalanceLog(tmp_path, every=1, groups=[])
    log.record(2, stats_of({"a": EVEN}))
    forgotten.close()
    log.close()
    with pytest.raises(ValueError, match="log_dir of its own"):
        forgotten.record(3, stats_of({"a": UNEVEN}))
    assert column(tmp_path, "balance", "max_vio") == {2: [0]}


def run_job(folder, load, steps, monkeypatch, stages=1):
    for stage in range(stages):
        place = {"stage": stage, "stages": stages}
        monkeypatch.setattr(balance_log, "_place_in_job", lambda _, place=place: (True, place))
        log = BalanceLog(folder, every=1, groups=[])
        for step in steps:
            log.record_metrics(step, {"loss": load[0]})
            log.record(step, stats_of_micro_batches({f"layer {stage}": [load]}, ranks=2))
        log.close()


def test_a_job_that_starts_at_step_1_loses_nothing_of_earlier_ones(tmp_path, monkeypatch, caplog):
    jobs = {"earlier-1": (UNEVEN, 5, 3), "earlier-2": (EVEN, 4, 2), ".": ([7] * 8, 2, 2)}
    for load, steps, stages in jobs.values():
        run_job(tmp_path, load, range(1, steps + 1), monkeypatch, stages)
    for name, (load, steps, stages) in jobs.items():
        losses = [each["values"]["loss"] for each in read_records(tmp_path / name, "metrics")]
        assert losses == [load[0]] * steps * stages
        assert len(list(read_records(tmp_path / name, "balance"))) == steps * stages
        sampled = [each.loads[0].tolist() for each in read_segments(tmp_path / name)]
        assert sampled == [[load] * steps] * stages
    assert {line[-11:] for line in caplog.messages} == {"/earlier-1.", "/earlier-2."}


def test_a_resume_moves_nothing(tmp_path, monkeypatch):
    run_job(tmp_path, UNEVEN, [1, 2, 3], monkeypatch)
    run_job(tmp_path, EVEN, [2], monkeypatch)
    assert column(tmp_path, "balance", "max_vio") == {1: [3], 2: [0]}
    assert not list(tmp_path.glob("earlier*"))


def test_figures_of_some_steps_are_logged_as_last_measured(tmp_path):
    def stats_at(step):
        if step != 8:
            return stats_of({"a": UNEVEN}, rerouted=np.array([step / 100]), expert_parallel=2)
        return stats_of_micro_batches({"a": [UNEVEN]}, ranks=2)

    write_run(tmp_path, stats_at, range(1, 21))
    assert column(tmp_path, "balance", "rank_peak") == {1: [None], 10: [1.625], 20: [None]}
    assert column(tmp_path, "balance", "rerouted") == {1: [0.01], 10: [0.1], 20: [0.2]}
    assert set(column(tmp_path, "balance", "expert_parallel").values()) == {2}


def test_a_full_disk_warns_and_training_goes_on(tmp_path, our_warnings):
    (tmp_path / "balance-0.jsonl").symlink_to("/dev/full")
    balancer, callback = qb.Balancer(8, 2), qb.QuantileBalancingCallback(log_dir=tmp_path)
    for _ in range(21):
        balancer(paddle.rand([16, 8]))
        assert callback.step(balancer).updated.all()
    callback.close()
    assert sum("No space left on device" in warning for warning in our_warnings()) == 1


def test_events_between_log_steps_are_added_up(tmp_path):
    def stats_at(step):
        return stats_of(
            {"a": EVEN, "b": [0] * 8}, bad_rows=7 * (step in (3, 4)), skipped=step == 15
        )

    write_run(tmp_path, stats_at, range(1, 21))
    assert column(tmp_path, "balance", "bad_rows") == {1: [0, 0], 10: [14, 14], 20: [0, 0]}
    assert column(tmp_path, "balance", "skipped")[20] == [1, 1]
    assert column(tmp_path, "balance", "updates")[20] == [9, 9]
    assert column(tmp_path, "balance", "max_vio")[20] == [0, None]


@pytest.mark.parametrize("at", [14, 19, 20, 21])
def test_a_spike_keeps_its_layers_loads_and_bias_before_at_and_after(tmp_path, at):
    def stats_at(step):
        return stats_of({"calm": EVEN, "wild": UNEVEN if step == at else EVEN}, bias=[step] * 8)

    write_run(tmp_path, stats_at, range(1, 31))
    assert loads_kept(tmp_path, "calm") == [1, 10, 20, 30]
    assert loads_kept(tmp_path, "wild") == sorted({1, 10, 20, 30, at - 1, at, at + 1})
    assert column(tmp_path, "loads", "load")[at][-1] == UNEVEN
    assert column(tmp_path, "loads", "bias")[at - 1][-1] == [at - 1] * 8
    log_step = -(-at // 10) * 10
    assert column(tmp_path, "balance", "spikes")[log_step] == [["wild", at, 3, 0]]
    assert column(tmp_path, "balance", "peak_max_vio")[log_step] == [0, 3]


def test_noise_is_no_spike_and_a_lasting_rise_is_one(tmp_path):
    random = np.random.default_rng(0)

    def loads_at(step):
        return {"a": random.poisson(40, 8) if step < 250 else UNEVEN}

    write_run(tmp_path, loads_at, range(1, 301))
    spikes = column(tmp_path, "balance", "spikes").values()
    assert [spike[1] for each in spikes for spike in each] == [250]


def test_endless_spikes_are_all_listed_but_only_some_and_the_worst_keep_loads(tmp_path):
    def loads_at(step):
        return {"a": [8000] + [0] * 7 if step == 495 else UNEVEN if step % 10 == 5 else EVEN}

    write_run(tmp_path, loads_at, range(1, 501))
    assert sum(map(len, column(tmp_path, "balance", "spikes").values())) == 50
    kept = [step for step in loads_kept(tmp_path, "a") if step % 10 == 5]
    assert 8 <= len(kept) <= 14
    assert kept[-1] == 495


def test_a_large_models_loads_are_kept_ever_more_rarely(tmp_path):
    stats = stats_of({"a": [10] * 4096})
    write_run(tmp_path, lambda _: stats, range(1, 401))
    expected = [1, *range(10, 80, 10), *range(80, 160, 20), *range(160, 401, 40)]
    assert loads_kept(tmp_path, "a") == expected


def test_the_bias_keeps_its_differences_at_any_scale(tmp_path):
    for bias in (7 + np.arange(8) * 1e-3, np.arange(8) * 1.234e-9):
        write_run(tmp_path, lambda _, bias=bias: stats_of({"a": EVEN}, bias=bias), [1])
        (logged,) = column(tmp_path, "loads", "bias")[1]
        np.testing.assert_allclose(logged, np.float32(bias), atol=np.ptp(bias) * 1e-4, rtol=0)


def test_every_step_is_in_the_log_with_the_last_that_moved_the_bias(tmp_path):
    def stats_at(step):
        loads = {"a": with_max_vio(step / 100), "b": EVEN if step % 5 else [0] * 8}
        return stats_of(loads, updated=step <= 13, skipped=step == 20)

    write_run(tmp_path, stats_at, range(1, 21))
    rows = [row for rows in column(tmp_path, "balance", "each_step").values() for row in rows]
    assert rows == [
        [step, [56_000, 8000 * bool(step % 5)], [step / 100, 0 if step % 5 else None]]
        for step in range(1, 21)
    ]
    assert column(tmp_path, "balance", "last_moved")[20] == [13, 13]
    assert column(tmp_path, "balance", "last_still") == {1: [0, 0], 10: [0, 0], 20: [19, 19]}


def sampled_steps(folder):
    return [int(step) for segment in read_segments(folder) for step in segment.steps[0]]


def test_a_short_run_keeps_every_micro_batch_and_reads_only_at_log_steps(tmp_path, monkeypatch):
    balancer, read_at, counted = qb.Balancer(8, 2), set(), []
    callback = qb.QuantileBalancingCallback(log_dir=tmp_path, expert_parallel=2)

    def watched(real):
        return lambda *args, **options: (read_at.add(step), real(*args, **options))[1]

    for step in range(1, 46):
        chosen = balancer(paddle.rand([64, 8]))
        counted.append(np.bincount(chosen.numpy().ravel(), minlength=8))
        with monkeypatch.context() as patch:
            for name in READS_TO_CPU:
                patch.setattr(paddle.Tensor, name, watched(getattr(paddle.Tensor, name)))
            stats = callback.step(balancer)
        assert (stats.micro_batches is None) == bool(step % 10)
    callback.close()
    assert read_at == {1, 10, 20, 30, 40}
    (segment,) = read_segments(tmp_path)
    np.testing.assert_array_equal(segment.loads[0], counted)
    peaks = [row for rows in column(tmp_path, "balance", "rank_peaks").values() for row in rows]
    assert [step for step, _ in peaks] == list(range(1, 46))
    expected = np.reshape(counted, (45, 2, 4)).sum(-1).max(1) / 64
    np.testing.assert_allclose([peak for _, (peak,) in peaks], expected, atol=1e-4)


def test_the_first_steps_micro_batches_give_way_to_later_ones(tmp_path):
    balancer, callback = qb.Balancer(8, 2), qb.QuantileBalancingCallback(log_dir=tmp_path)
    kept, scores = {}, paddle.rand([16, 8])
    for step in range(1, 201):
        for _ in range(4):
            balancer(scores)
        callback.step(balancer)
        if step in (100, 200):
            kept[step] = sorted(set(sampled_steps(tmp_path)))
    callback.close()
    assert kept[100] == sorted({*range(10, 101, 10), *range(44, 50)})
    assert kept[200] == list(range(10, 201, 10))
