"""Pretrain a small DeepSeek-V3 with expert parallelism: as a stock job, and with paddle_qb."""

import argparse
import re
import shutil
import sys
from pathlib import Path

import numpy as np

from examples.expert_parallel.inputs import write_inputs
from examples.expert_parallel.launching import HERE, run_job
from paddle_qb.report import write_report
from paddle_qb.telemetry import read_records

# All run job.yaml. They differ only in the file that becomes their paddle_qb.yaml.
JOBS = {
    "stock": "stock.yaml",
    "placed": "placed.yaml",
    "copies": "copies.yaml",
    "paddle_qb": "paddle_qb.yaml",
}
_MOVE = re.compile(r"Moved \d+ expert.*")
_PROGRESS = re.compile(r"\bloss: ([\d.]+),.* global_step: (\d+),.* moe_rank_peak: ([\d.]+)")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m examples.expert_parallel", description=__doc__)
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=JOBS,
        default=["stock", "paddle_qb"],
        help="stock is only observed, placed moves its experts, copies also copies busy ones, and "
        "paddle_qb is balanced (default: stock paddle_qb)",
    )
    parser.add_argument("--ranks", type=int, default=4, choices=[2, 4, 8], help="the EP degree")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--out", type=Path, default=Path("runs/expert_parallel"), metavar="DIR")
    parser.add_argument("--visualdl", action="store_true", help="also log to DIR/JOB/visualdl")
    options = parser.parse_args()
    if options.steps < 4:
        parser.error("--steps must be at least 4")
    if re.search("[ ,#]", str(options.out)):
        parser.error("PaddleFormers cannot read data from an --out with a space, comma or #")
    return options


def add_paddle_qb(name, folder):
    """Copy the two files that any job needs. Returns its `custom_register_path`."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / JOBS[name], folder / "paddle_qb.yaml")
    return shutil.copy(HERE / "register.py", folder)


def train(name, inputs, options):
    """Run one job and show its progress. Returns the folder of its run log."""
    print(f"{name}: {options.steps} steps on {options.ranks} ranks", flush=True)
    settings = inputs | {
        "custom_register_path": add_paddle_qb(name, options.out / name),
        "output_dir": options.out / name,
        "expert_model_parallel_size": options.ranks,
        "seed": options.seed,
        "max_steps": options.steps,
        "eval_steps": options.steps,
        "max_evaluate_steps": options.steps,  # so a short trial is not mostly evaluation
        "logging_steps": options.steps // 4,
    }
    if options.visualdl:
        settings |= {"report_to": "visualdl", "logging_dir": options.out / name / "visualdl"}
    shown = set()
    for line in run_job(settings, options.ranks):
        if line.startswith(("transport: ", "kernel: ")) and line not in shown:
            shown.add(line)
            print(f"  {line.strip()}", flush=True)
        elif found := _MOVE.search(line):
            print(f"  {found[0]}", flush=True)
        elif found := _PROGRESS.search(line):
            loss, step, peak = map(float, found.groups())
            print(f"  step {step:.0f}: loss {loss:.3f}, busiest rank {peak:.2f}", flush=True)
    return options.out / name / "paddle_qb"


def figures(log):
    """The busiest rank over all steps and over the last quarter, and the held-out loss."""
    peaks = np.array([record["rank_peak"] for record in read_records(log, ["balance"])])
    metrics = [record["values"] for record in read_records(log, ["metrics"])]
    held_out = [values["eval_loss"] for values in metrics if "eval_loss" in values]
    return peaks.mean(), peaks[-(len(peaks) // 4) :].mean(), held_out[-1]


def main():
    options = parse_arguments()
    inputs = write_inputs(options.out)
    logs = {name: train(name, inputs, options) for name in dict.fromkeys(options.jobs)}
    page = options.out / "report.html"
    write_report(list(reversed(logs.values())), page)
    print(f"Wrote {page}\n")
    print(f"{'':12}{'busiest rank / mean rank':27}held-out")
    print(f"{'job':12}{'all steps':12}{'last quarter':15}loss")
    for name, log in logs.items():
        print("{:12}{:<12.2f}{:<15.2f}{:.3f}".format(name, *figures(log)))


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
