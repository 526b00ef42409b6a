"""Measures the straggler detectors and the callback, and prints the tables of docs/benchmarks.md.

python tools/bench_stragglers.py {accuracy,scale,cost}
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from paddle_qb.stragglers.detect.analysis import analyse  # noqa: E402
from tests.support.simulated_jobs import noisy, simulate  # noqa: E402

FIRST_SEED = 1_000_000  # The thresholds were chosen on seeds below 2,000.


def accuracy() -> dict[str, str]:
    right = false_alarms = changes = found = reported = true = 0
    for seed in range(FIRST_SEED, FIRST_SEED + 2000):
        job = simulate(seed, faulty=seed % 2 == 1)
        diagnosis = analyse(job.timings)
        right += diagnosis.slow_ranks == job.slow_ranks
        false_alarms += bool(diagnosis.slow_ranks and not job.slow_ranks)
        near = np.abs(np.subtract.outer([*job.changes], diagnosis.change_points)) <= 3
        changes, found = changes + len(near), found + near.any(axis=1).sum()
        reported, true = reported + near.shape[1], true + near.any(axis=0).sum()
    delays = np.array([_delay(seed) for seed in range(2 * FIRST_SEED, 2 * FIRST_SEED + 300)])
    return {
        "Jobs with exactly the right `slow_ranks`": f"{right:,} of 2,000",
        "Healthy jobs with a false alarm": f"{false_alarms} of 1,000",
        "Onsets and recoveries placed within 3 steps": f"{found:,} of {changes:,}",
        "Reported change points within 3 steps of one": f"{true:,} of {reported:,}",
        "1.3x slowdowns found within 10 steps": f"{(delays <= 10).sum()} of {len(delays)}",
        "Steps until then, median": f"{np.median(delays):.0f}",
    }


def _delay(seed: int) -> float:
    job = simulate(seed, faulty=True, factor=1.3, fault="sudden")
    for steps in range(5, 50):
        if analyse(job.timings.rows(slice(job.onset + steps))).slow_ranks == job.slow_ranks:
            return steps
    return np.inf


def scale() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "timings.csv"
        slow = _write_large_csv(path, steps=1000, ranks=10_000)
        command = [sys.executable, "-m", "paddle_qb", "stragglers", str(path), "--json"]
        began = time.perf_counter()
        output = subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout
        seconds, megabytes = time.perf_counter() - began, path.stat().st_size / 1e6
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    named = set(json.loads(output)["slow_ranks"])
    return {
        "CSV of 10,000 ranks x 1,000 steps, six columns": f"{megabytes:.0f} MB",
        "`paddle-qb stragglers`: time, CPU time": (
            f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s"
        ),
        "Peak memory": f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        "Slow ranks named, healthy ones named": (
            f"{len(named & slow)} of {len(slow)}, {len(named - slow)}"
        ),
    }


def _write_large_csv(path: Path, *, steps: int, ranks: int) -> set[int]:
    rng = np.random.default_rng(FIRST_SEED)
    factors = dict.fromkeys(range(4000, 4008), 1.3) | {17: 1.1, 9001: 2.0}
    places = [f"{rank},{rank * 8 // ranks},node{rank // 8}" for rank in range(ranks)]
    with path.open("w") as file:
        file.write("step,rank,stage,host,tokens,seconds\n")
        for step in range(steps):
            tokens = rng.integers(7500, 8193, ranks)
            seconds = noisy(1, ranks, sigma=0.03, seed=step)[0] * tokens / 8192
            if step >= steps // 2:
                seconds[list(factors)] *= list(factors.values())
            rows = zip(places, tokens.tolist(), seconds.tolist(), strict=True)
            file.writelines(f"{step},{place},{n},{time:.6f}\n" for place, n, time in rows)
    return set(factors)


def cost() -> dict[str, str]:
    from tests.support.launch import launch

    with tempfile.TemporaryDirectory() as folder:
        launch(__file__, "cost-on-a-rank", ranks=2, cwd=Path(folder), timeout=200)
        return json.loads((Path(folder) / "cost.json").read_text())


def cost_on_a_rank() -> dict[str, str]:
    """Steps of 100 ms of sleep, so that the callback finds caches as cold as after real work."""
    import paddle

    import paddle_qb as qb
    from tests.support.sleeping_model import SleepingModel

    paddle.distributed.init_parallel_env()
    model, plain = (paddle.DataParallel(SleepingModel(0.05)) for _ in range(2))
    callback = qb.StragglerCallback(log_dir="run")
    _time_steps(model, callback.step, 160)  # until its window is full
    watched = _time_steps(model, callback.step, 200)
    in_step, gathers = watched[:, 1].mean(axis=0), watched[:, 2, 0].sum()
    # The hooks cost less than the machine drifts in a second, so the two models take turns.
    extra = [
        _time_steps(model, callback.step, 1) - _time_steps(plain, lambda model: None, 1)
        for _ in range(120)
    ]
    callback.close()
    in_hooks = np.median(np.concatenate(extra)[:, 0], axis=0)
    ms_a_step = "{:.2f} ms a step, {:.2f} ms of CPU".format
    figures = {
        "Steps between gathers, as the callback chose": f"{len(watched) / gathers:.0f}",
        "In `step()`, with the gathers, the log and the analysis": ms_a_step(*in_step * 1e3),
        "In the hooks": ms_a_step(*in_hooks * 1e3),
        "Share of a 100 ms step": "{:.2%}, {:.2%} of CPU".format(*(in_step + in_hooks) / 0.1),
    }
    if paddle.distributed.get_rank() == 0:
        Path("cost.json").write_text(json.dumps(figures))
    return figures


def _time_steps(model, end_step, steps: int) -> np.ndarray:
    """[steps, 3, 2]: wall and CPU seconds of the passes and of `end_step`, and if it gathered."""
    import paddle

    def now() -> tuple[float, float]:
        return time.perf_counter(), time.process_time()

    rows, batch = [], paddle.ones([2, 8])
    for _ in range(steps):
        began = now()
        model(batch).backward()
        passed = now()
        gathered = end_step(model) is not None
        rows.append([*np.diff([began, passed, now()], axis=0), [gathered] * 2])
    return np.array(rows)


def main() -> None:
    parts = {"accuracy": accuracy, "scale": scale, "cost": cost, "cost-on-a-rank": cost_on_a_rank}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, metavar="{accuracy,scale,cost}")
    figures = parts[parser.parse_args().part]()
    print("| Measure | Result |\n|---|---|")
    for measure, result in figures.items():
        print(f"| {measure} | {result} |")


if __name__ == "__main__":
    main()
