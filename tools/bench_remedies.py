"""Measures re-planning and reshaped schedules, and prints tables for docs/benchmarks.md.

    python tools/bench_remedies.py [planners] [redeal] [reshape]

`redeal` and `reshape` run on real ranks, with sleeps as the work and as the link's delay.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from paddle_qb.stragglers.plan.job import Job  # noqa: E402
from paddle_qb.stragglers.plan.replan import current_plan, rearrange, reassign  # noqa: E402
from paddle_qb.stragglers.plan.reshape import plan_schedule  # noqa: E402
from tests.single_card.stragglers import brute_force  # noqa: E402
from tests.support.launch import launch  # noqa: E402

PLANS, SCHEDULES = 70, 16
LARGE_LAYOUTS = [(16, 8, 8), (64, 16, 1), (32, 32, 1), (1024, 1, 1)]


def table(header: str, rows: list[str]) -> None:
    print("\n".join([header, "|---" * (header.count("|") - 1) + "|", *rows]), end="\n\n")


def planners() -> None:
    jobs = map(brute_force.small_job, range(PLANS))
    gaps = {
        "re-plan": [rearrange(job).seconds / brute_force.best_plan_seconds(job) for job in jobs]
    }
    for name, overlap in (("overlapped", True), ("blocking", False)):
        gaps[f"schedule, transfers {name}"] = [
            plan_schedule(times, count, max_in_flight=limit, overlap=overlap).seconds
            / brute_force.best_schedule_seconds(times, count, limit, overlap)
            for times, count, limit in map(brute_force.small_pipeline, range(SCHEDULES))
        ]
    table(
        "| Planner | Random small cases | At the optimum | Worst, over the optimum |",
        [
            f"| {name} | {len(its)} | {sum(gap < 1 + 1e-6 for gap in its)} | {max(its) - 1:.2%} |"
            for name, its in gaps.items()
        ],
    )
    table(
        "| 1,024 ranks: dp x pp x tp | Step as it is | Re-dealt | Rearranged | CPU time to plan |",
        [_large_plan(shape) for shape in LARGE_LAYOUTS],
    )


def _large_plan(shape: tuple[int, int, int]) -> str:
    """32 ranks are 1.1 to 4 times slower. Steps are relative to the job with none slow."""
    rng, (replicas, stages, _) = np.random.default_rng(0), shape
    healthy = {
        "ranks": np.arange(1024).reshape(shape),
        "hosts": {rank: str(rank // 8) for rank in range(1024)},
        "stage_seconds": np.ones(stages),
        "layers": [6] * stages,
        "micro_batches": 64 * replicas,
    }
    slow = rng.choice(1024, 32, replace=False).tolist()
    job = Job(**healthy, slowness={rank: rng.uniform(1.1, 4) for rank in slow})
    start = time.process_time()
    best = rearrange(job)
    took = time.process_time() - start
    ideal = current_plan(Job(**healthy, slowness={})).seconds
    steps = " | ".join(
        f"{p.seconds / ideal:.2f}x" for p in (current_plan(job), reassign(job), best)
    )
    return f"| {' x '.join(map(str, shape))} | {steps} | {took:.1f} s |"


def on_ranks(name: str, ranks: int) -> list[tuple[str, float, float]]:
    """(what ran, predicted milliseconds, median measured milliseconds), as rank 0 reports them."""
    script = ROOT / "tools" / "bench_remedies_ranks.py"
    log = launch(script, name, ranks=ranks, timeout=200, cwd=ROOT, gloo_patches=True).logs[0]
    rows = [json.loads(line[4:]) for line in log.splitlines() if line.startswith("row ")]
    return [(what, 1e3 * plan, 1e3 * statistics.median(steps)) for what, plan, steps in rows]


def redealt() -> None:
    rows = on_ranks("redeal", 4)
    best = rows[-1][1]
    table(
        "| Micro-batches | Sleeps alone | Measured step | Over the best deal's sleeps |",
        [f"| {what} | {p:.0f} ms | {m:.0f} ms | {m / best - 1:+.1%} |" for what, p, m in rows],
    )


def reshaped() -> None:
    rows = on_ranks("reshape", 2)
    usual = rows[0][2]
    table(
        "| Schedule | Predicted | Measured step | Over the prediction | Speed-up |",
        [
            f"| {what} | {p:.0f} ms | {m:.0f} ms | {m / p - 1:+.1%} | {usual / m:.2f}x |"
            for what, p, m in rows
        ],
    )


PARTS = {"planners": planners, "redeal": redealt, "reshape": reshaped}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    for part in parts:
        PARTS[part]()
