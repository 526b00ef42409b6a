"""What a job leaves behind without our callback: console logs and profiler traces."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.cli import main
from paddle_qb.stragglers import Cause, diagnose
from tests.support.launch import launch
from tests.support.simulated_jobs import noisy

ONSET = 18  # of delayed_rank.py
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


def gzipped(folder, copy):
    copy.mkdir()
    for path in folder.iterdir():
        (copy / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    return copy


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("real"), Path(__file__).with_name("delayed_rank.py")
    run = launch(str(script), str(folder), ranks=2, gloo_patches=True)
    (folder / "log").mkdir()
    for rank, text in enumerate(run.logs):
        (folder / "log" / f"workerlog.{rank}").write_text(text, "utf-8")
    return folder


@pytest.mark.slow
def test_a_real_launch_log_shows_when_but_not_who(real, tmp_path):
    diagnosis = diagnose(real / "log")
    assert (diagnosis.slow_ranks, diagnosis.timings.steps.tolist()) == ([], [*range(1, 33)])
    assert any(abs(step - ONSET) <= 2 for step in diagnosis.change_points)
    assert diagnosis.slowdown > 1.3
    assert diagnose(gzipped(real / "log", tmp_path / "zipped")) == diagnosis


@pytest.mark.slow
@pytest.mark.parametrize("job", ["DataParallel", "own all-reduce"])
def test_real_profiler_traces_name_the_delayed_rank(real, tmp_path, capsys, job):
    diagnosis = diagnose(real / job)
    worst = diagnosis.findings[0]
    assert (worst.ranks, worst.cause, worst.bad_worker) == ((1,), Cause.SLOW_COMPUTE, True)
    assert abs(worst.first_step - ONSET) <= 2 and worst.recovered_step is None
    assert diagnose(gzipped(real / job, tmp_path / "zipped")).findings == diagnosis.findings
    assert main(["plan", str(real / job), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["best"] == "replan"


def trainer_line(step, seconds, every=1):
    return (
        f"\rTrain:  7%|▋ | {step}/900\x1b[32m[2026-01-05 10:00:04,878] [    INFO]\x1b[0m - "
        f"loss: nan, learning_rate: 3e-05, global_step: {step}, max_memory_reserved: 7.75, "
        f"interval_runtime: {round(every * seconds, 4)}, interval_samples_per_second: 93.7, "
        f"interval_steps_per_second: {round(1 / seconds, 4)}, progress_or_epoch: 0.25\x1b[0m\n"
        f"[DataLoad global_step: {step}] data_load_time: 0.65 ms\n"
        f"eval_loss: 2.0, eval_runtime: 55.5, global_step: {step}\n"
    )


def megatron_line(step, seconds, batch=512):
    return (
        f"3: [2026-01-05 10:00:04] iteration {step:8d}/{900:8d} | consumed samples: {64:12d} | "
        f"elapsed time per iteration (ms): \x1b[1m{seconds * 1000:.1f}\x1b[0m | learning rate: "
        f"3.000000E-05 | global batch size: {batch:5d} | lm loss: 8.114214E+00 |\n"
        f" validation loss at iteration {step} | lm loss value: 2.0 |\n"
    )


def suite_line(step, seconds):
    return (
        f"[    INFO] - global step {step}, epoch: 0, batch: 3, loss: 11.08, avg_reader_cost: "
        f"0.00014 sec, avg_batch_cost: {seconds:.5f} sec, speed: 0.49 step/s\n"
    )


def write_log(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"step, rank: \xff\xfe warming up\n" + "".join(lines).encode())
    return path


@pytest.mark.parametrize("line", [trainer_line, megatron_line, suite_line])
def test_nine_slowdowns_in_a_console_log_make_one_finding(tmp_path, capsys, line):
    seconds = noisy(900, 1, sigma=0.01)[:, 0]
    episodes = [(start, start + 15 + start // 15) for start in range(40, 850, 95)]
    for (start, stop), factor in zip(episodes, [1.2, 3, 1.5] * 3, strict=True):
        seconds[start:stop] *= factor
    log = write_log(tmp_path / "out.txt", map(line, range(900), seconds.tolist()))
    diagnosis = diagnose(log)
    (finding,) = diagnosis.findings
    assert (finding.ranks, finding.bad_worker) == ((), False)
    np.testing.assert_allclose(finding.episodes, episodes, atol=1)
    assert diagnosis.slowdown == pytest.approx(seconds.mean(), rel=0.01)
    assert main(["stragglers", str(log)]) == 0
    text = capsys.readouterr().out
    assert text.startswith("These times cannot tell who") and "but not who slowed it" in text


def test_a_growing_batch_is_no_slowdown(tmp_path):
    batches = [128 * (1 + step // 50) for step in range(200)]
    seconds = noisy(200, 1)[:, 0] * batches / 128
    log = write_log(tmp_path / "out.txt", map(megatron_line, range(200), seconds, batches))
    assert diagnose(log).verdict == "The job never slowed down."


def test_a_few_lines_give_no_verdict(tmp_path):
    log = write_log(tmp_path / "out.txt", (megatron_line(step, 1.0) for step in range(5)))
    assert diagnose(log).verdict.startswith("No verdict")


def test_a_launch_is_held_to_the_steps_that_led_to_its_checkpoint(tmp_path):
    first = [trainer_line(step, 700.0, 10) for step in range(10, 400, 10)]
    again = [trainer_line(step, 901.5, 10) for step in range(310, 600, 10)]
    write_log(tmp_path / "node0" / "workerlog.0", [*first, first[-1][:150], "\n", *again])
    write_log(tmp_path / "node0" / "workerlog.1", ["no step lines here\n"])
    write_log(tmp_path / "evicted" / "workerlog.0", first)
    diagnosis = diagnose(tmp_path)
    assert diagnosis.timings.seconds[:, 0].tolist() == [700] * 30 + [901.5] * 29
    (finding,) = diagnosis.findings
    assert finding.headline.startswith("the job: 1.29x slower from step 310 of launch 2;")
    assert diagnosis.to_json()["launches"] == [[10, 390], [310, 590]]
    assert "launch 2 ran steps 310 to 590" in diagnosis.notes[0]
    assert "10 steps" in diagnosis.notes[1]


@pytest.mark.parametrize("restart", [1, 500, 1020])
@pytest.mark.parametrize("where", ["file", "folder", "two hosts' folders"])
def test_a_restart_hides_no_slowdown_of_the_steps_that_it_repeats(tmp_path, restart, where):
    seconds, again = noisy(1031, 2, sigma=0.01).T
    episodes = [(start, start + 25) for start in range(80, 1000, 110)]
    for start, stop in episodes:
        seconds[start - 1 : stop - 1] *= 1.5
    first = list(map(trainer_line, range(1, 1031), seconds.tolist()))
    second = list(map(trainer_line, range(restart, restart + 1031), again.tolist()))
    if where == "two hosts' folders":
        write_log(tmp_path / "evicted" / "workerlog.0", first)
        write_log(tmp_path / "new" / "workerlog.0", second)
    else:
        write_log(tmp_path / "workerlog.0", first + second)
    diagnosis = diagnose(tmp_path / "workerlog.0" if where == "file" else tmp_path)
    (finding,) = diagnosis.findings
    assert (list(finding.episodes), len(episodes)) == (episodes, 9)
    assert "in 9 episodes from step 80 of launch 1," in finding.headline
    assert diagnosis.slowdown == pytest.approx((seconds.mean() + 1) / 2, rel=0.005)


def test_a_slowdown_that_a_restart_ended_does_not_last(tmp_path):
    first = [trainer_line(step, 2.0 if step >= 40 else 1.0) for step in range(1, 80)]
    write_log(tmp_path / "workerlog.0", first + [trainer_line(n, 1.0) for n in range(60, 100)])
    (finding,) = diagnose(tmp_path).findings
    assert (finding.episodes, finding.ended_with_launch) == (((40, 80),), True)
    assert "from step 40 of launch 1, until the launch ended" in finding.headline


def test_ranks_that_print_slightly_out_of_order_are_one_launch(tmp_path):
    steps = [step - lag for step in range(2, 100) for lag in (0, 1)]
    diagnosis = diagnose(write_log(tmp_path / "out.txt", (suite_line(n, 1.0) for n in steps)))
    assert (diagnosis.verdict, diagnosis.details) == ("The job never slowed down.", {})


@pytest.mark.parametrize("later", [1.0, 1.09, 1.3])
@pytest.mark.parametrize("restart", [False, True])
def test_warm_up_is_no_episode_whatever_follows(tmp_path, later, restart):
    seconds = noisy(200, 1, sigma=0.005)[:, 0]
    seconds[:44] *= 1.3
    seconds[120:170] *= later
    first = 101 if restart else 1
    before = [megatron_line(step, 1.0) for step in range(1, 120)] * restart
    lines = before + list(map(megatron_line, range(first, first + 200), seconds.tolist()))
    found = diagnose(write_log(tmp_path / "out.txt", lines)).findings
    assert [one.episodes for one in found] == [((first + 120, first + 170),)] * (later > 1)
    for finding in found:
        assert finding.size == pytest.approx(later, abs=0.01)
        assert finding.evidence.endswith(f"or {finding.size:.2f}x.")


def test_a_line_that_repeats_its_fields_is_read_in_one_pass(tmp_path):
    """With gaps in one pattern, each of these lines took minutes."""
    starts = (
        "global_step: 1, interval_runtime: 1.0, ",
        "elapsed iteration 1/ per iteration (ms): x ",
        "avg_batch_cost global step 1 ",
    )
    log = write_log(tmp_path / "out.txt", (start * 2000 + "\n" for start in starts * 20))
    with pytest.raises(ValueError, match="The kinds that can be read"):
        diagnose(log)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.csv.gz", b"step,rank,seconds\n", b"\n"), ("rank0.json.gz", b'{"traceEvents":', b" ")],
)
def test_a_small_file_that_unpacks_to_a_gigabyte_is_refused(tmp_path, name, start, filler):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(filler * 10**6) * 1000)
    with pytest.raises(ValueError, match=f"{name}: it unpacks to far more than timings"):
        diagnose(tmp_path if "json" in name else tmp_path / name)


def test_step_times_alone_get_no_remedy(tmp_path, capsys):
    write_log(
        tmp_path / "workerlog.0", (trainer_line(step, 1.0 + step // 40) for step in range(80))
    )
    assert main(["plan", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["best"], result["step_seconds"]) == ("nothing", 2)
    assert "cannot tell" in result["ruled_out"]["evict"]


def write_profile(path, steps, *, start=0.0, first=0, layer="Decoder", data=0, wait=NCCL):
    """A GPU's trace. `steps` are milliseconds of its own work, and of the whole step."""
    events, now = [{"name": "process_name", "ph": "M", "args": {}}, {}], 1.8e12 + start

    def add(kind, name, offset, length):
        times = {"ts": round((now + offset) * 1000), "dur": length * 1000}
        events.append({"name": f"{name}[{length} ms]", "cat": kind, "ph": "X", **times})

    for step, (own, whole) in enumerate(steps, first):
        add("ProfileStep", f"ProfileStep#{step}", 0, whole)
        add("Forward", layer, data, 5)
        add("Kernel", "cutlass::gemm", data, own / 2)
        add("Kernel", "flash_bwd_kernel", own / 4 + data, own * 0.75 - data)
        add("Kernel", wait, own - 10, whole - own + 10)
        now += whole
    path.write_text(json.dumps({"schemaVersion": "1.0.2", "traceEvents": events}))


def test_a_gpu_waits_only_while_a_collective_runs_alone(tmp_path):
    for rank, (host, pid) in enumerate([("n2", 99), ("n2", 100), ("n10", 7), ("n10", 8)]):
        name, steps = f"host_{host}pid_{pid}_time_", [(150 if rank == 2 else 100, 155)] * 3
        write_profile(tmp_path / f"{name}1.paddle_trace.json", steps)
        write_profile(tmp_path / f"{name}2.paddle_trace.json", steps, start=2000, first=10)
    write_profile(tmp_path / "host_n2pid_5_time_0.json", [(900, 900)] * 3, start=-1e6)  # a past run
    diagnosis = diagnose(tmp_path)
    np.testing.assert_allclose(diagnosis.timings.seconds, [[0.1, 0.1, 0.15, 0.1]] * 6, atol=1e-5)
    assert (diagnosis.slow_ranks, diagnosis.timings.layout.hosts[2]) == ([2], "n10")
    assert "name no ranks" in diagnosis.notes[0]


@pytest.mark.parametrize(
    ("kernel", "is_waiting"),
    [
        ("void hybrid_ep::dispatch_kernel<unsigned short, 10, 128>(hybrid_ep::param_t)", True),
        ("void hybrid_ep::combine_kernel<8>(hybrid_ep::combine_kernel_param_t)", True),
        ("hybrid_ep::device_sync_kernel<64>", True),
        ("_ZN9hybrid_ep18device_sync_kernelILi8EEEvPj", True),
        ("void deep_ep::intranode::dispatch<8>", True),
        ("void hybrid_ep::scan<256, 24>", False),
    ],
)
def test_a_dispatcher_waits_in_its_exchanges_and_works_in_the_rest(tmp_path, kernel, is_waiting):
    for rank in range(4):
        steps = [(150 if rank == 2 else 100, 155)] * 5
        write_profile(tmp_path / f"rank{rank}.json", steps, wait=kernel)
    assert diagnose(tmp_path).slow_ranks == [2] * is_waiting


@pytest.mark.parametrize(
    "event",
    [
        {"cat": "user_annotation", "name": "ProfilerStep#3"},
        {"cat": "Operator", "name": "ProfilerStep#3"},  # of older releases
        {"cat": "cpu_op", "name": "aten::mm"},  # without a schedule
    ],
)
def test_a_trace_of_pytorch_is_named_as_that(tmp_path, event):
    trace = {"schemaVersion": 1, "traceEvents": [{"ph": "X", "ts": 1, "dur": 5, **event}]}
    (tmp_path / "host_7.1700.pt.trace.json").write_text(json.dumps(trace))
    with pytest.raises(ValueError, match=r"pt\.trace\.json: it is a trace of PyTorch's profiler"):
        diagnose(tmp_path)


def test_a_slow_loader_shows_before_the_forward_pass(tmp_path):
    write_profile(tmp_path / "rank0_time_1.json", [(100, 165)] * 5)
    write_profile(tmp_path / "rank8_time_1.json", [(160, 165)] * 5, data=60)
    (finding,) = diagnose(tmp_path).findings
    assert (finding.ranks, finding.cause) == ((8,), Cause.DATA_LOADING)


def test_ranks_that_run_other_layers_are_no_peers(tmp_path):
    for rank in range(4):
        own, layer = (150, "LMHead") if rank > 1 else (100, "Embedding")
        write_profile(tmp_path / f"worker_{rank}.json", [(own, 200)] * 5, layer=layer)
    (finding,) = diagnose(tmp_path).findings
    assert (finding.cause, finding.ranks) == (Cause.HEAVY_STAGE, (2, 3))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-40], "is not a whole trace"),
        (lambda text: "", "is not a whole trace"),
        (lambda text: text.replace('"ts"', '"at"'), "is not a whole trace"),
        (lambda text: text.replace('"ProfileStep"', '"Other"'), "no whole ProfileStep"),
    ],
)
def test_a_trace_that_cannot_be_read_is_named(tmp_path, spoil, cause):
    write_profile(path := tmp_path / "rank3.paddle_trace.json", [(100, 105)] * 3)
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=rf"rank3\.paddle_trace\.json.*{cause}"):
        diagnose(tmp_path)
