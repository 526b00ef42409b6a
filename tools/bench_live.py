"""Times a job whose experts move and are copied, and prints tables for docs/benchmarks.md.

    python tools/bench_live.py FOLDER [--ranks 2 8]

FOLDER holds `granite-logits.npz`. The job is PaddleFormers' Trainer on a Qwen3 with large experts,
whose gates get a trained Granite router's logits. No token is used twice, so each step runs on a
placement that was fitted on other text. The jobs train a step each in turn, since a shared
machine's speed drifts by more than they differ. Where the ranks outnumber the cores, their experts
compute in turn too, and the wall time is left out.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.expert_time import ExpertTime, Turns, cpu_time_in, route_by  # noqa: E402
from tests.support.launch import launch  # noqa: E402

EXPERTS, TOP_K, HIDDEN, WIDTH = 32, 8, 128, 512
TOKENS = 512  # of a micro-batch, over the EP group
MICRO_BATCHES = 4
JOBS = {
    "stock": None,
    "`place=True`": {"place": True},
    "`spare=1`": {"place": True, "spare": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8], choices=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=48, help="at most 48")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job is not None:
        measure_as_rank(options.folder, options.steps, options.job)
        return
    for ranks in options.ranks:
        compare(options.folder.resolve(), ranks, options.steps)


def compare(folder: Path, ranks: int, steps: int) -> None:
    stop = threading.Event()

    def run(job: int) -> Any:
        program = [Path(__file__).resolve(), folder, f"--steps={steps}", f"--job={job}"]
        try:
            return launch(*program, ranks=ranks, timeout=3000, cwd=scratch, stop=stop)
        except BaseException:
            stop.set()  # The others would wait for its turn to end.
            raise

    with (
        tempfile.TemporaryDirectory() as scratch,
        Turns.pipes(Path(scratch), len(JOBS), ranks),
        ThreadPoolExecutor(len(JOBS)) as pool,
    ):
        runs = list(pool.map(run, range(len(JOBS))))
    lines = [line for each in runs for line in each.logs[0].splitlines() if line.startswith("{")]
    print_table(ranks, runs[0].backend, dict(zip(JOBS, map(json.loads, lines), strict=True)))


def print_table(ranks: int, backend: str | None, jobs: dict[str, dict[str, Any]]) -> None:
    stock = jobs["stock"]
    rows = {
        "Busiest rank's rows / mean rank's": lambda job: f"{job['peak']:.3f}",
        "The same in the second half": lambda job: f"{job['late_peak']:.3f}",
        "Busiest rank's expert time, s": lambda job: f"{job['experts']:.2f}",
        "Mean rank's expert time, s": lambda job: f"{job['mean_experts']:.2f}",
        "Moves, s": lambda job: f"{job['moves']:.2f}",
        "Copies' weights and gradients, s": lambda job: f"{job['copies']:.2f}",
        "Rows saved": lambda job: f"{saved(job, stock, 'rows'):.1%}",
        "Expert time saved": lambda job: f"{saved(job, stock, 'experts'):.1%}",
        "The same with moves and copies": lambda job: f"{saved(job, stock, 'total'):.1%}",
        "Wall time, s": lambda job: f"{job['wall']:.1f}",
        "Wall time saved": lambda job: f"{saved(job, stock, 'wall'):.1%}",
        "Last loss": lambda job: f"{job['loss']:.5f}",
    }
    if takes_turns(ranks):
        rows = {name: figure for name, figure in rows.items() if not name.startswith("Wall")}
    print(f"\n| {ranks} ranks on {backend} | {' | '.join(jobs)} |\n{'|---' * (len(jobs) + 1)}|")
    for name, figure in rows.items():
        print(f"| {name} | {' | '.join(map(figure, jobs.values()))} |")


def takes_turns(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


def saved(job: dict[str, Any], stock: dict[str, Any], name: str) -> float:
    return 1 - job[name] / stock[name]


def granite_batches(folder: Path, ranks: int, rank: int) -> np.ndarray:
    """`[micro-batches, layers, tokens, experts]`. A micro-batch has one domain, in any order."""
    logits = np.load(folder / "granite-logits.npz")["logits"]
    batches = logits.reshape(len(logits), -1, ranks, TOKENS // ranks, EXPERTS)[:, :, rank]
    return np.random.default_rng(0).permutation(batches.swapaxes(0, 1)).astype(np.float32)


def measure_as_rank(folder: Path, steps: int, job: int) -> None:
    import paddle
    import paddle.distributed as dist

    from examples.stand_ins import transport
    from tests.support import real_ep

    transport.provide()
    dist.init_parallel_env()
    arguments = real_ep.start({"expert_model_parallel_size": dist.get_world_size()})
    batches = paddle.to_tensor(granite_batches(folder, dist.get_world_size(), dist.get_rank()))
    lock = Path("turn" if takes_turns(dist.get_world_size()) else f"turn.{dist.get_rank()}")
    with tempfile.TemporaryDirectory() as output, lock.open("w") as turn:
        vars(arguments).update(output_dir=output, gradient_accumulation_steps=MICRO_BATCHES)
        train(arguments, batches, turn, None, steps=2)  # The first job of a process is slow.
        options, turns = [*JOBS.values()][job], Turns(Path.cwd(), job, len(JOBS))
        print(f"\n{json.dumps(train(arguments, batches, turn, options, steps, turns))}")
    dist.barrier()


def train(
    arguments: Any, batches: Any, turn: Any, options: dict | None, steps: int, turns: Any = None
) -> dict[str, float]:
    import paddle.distributed as dist

    import paddle_qb as qb
    from examples.tiny_paddleformers import counting_data
    from paddle_qb.moving.copies import Copies
    from paddle_qb.moving.stage import Stage
    from tests.support import formers, real_ep
    from tests.support.ranks import from_every_rank

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS}
    sizes |= {"num_hidden_layers": batches.shape[1], "num_experts_per_tok": TOP_K}
    model = real_ep.build_model("qwen3-deepep", arguments, max_position_embeddings=TOKENS, **sizes)
    blocks = real_ep.moe_layers(model)
    for layer, block in enumerate(blocks):
        route_by(block.gate, batches[:, layer])
    timers = [ExpertTime(block.token_dispatcher, turn) for block in blocks]
    arguments.max_steps, arguments.logging_steps = steps, min(steps, 8)
    data = counting_data(len(batches) * dist.get_world_size(), batches.shape[2])
    trainer = formers.make_trainer(model, None, arguments=arguments, data=data)
    if not turns:
        trainer.train()
        return {}
    trainer.add_callback(turns)
    if options:
        qb.install(trainer, observe=True, **options)
    with (
        cpu_time_in(Stage, "_move") as moves,
        cpu_time_in(Copies, "send_weights", "return_gradients") as copies,
        turns.taken(),
    ):
        trainer.train()
    # [ranks, layers, micro-batches]. Each layer's exchange of tokens waits for the last rank.
    rows = np.array(from_every_rank([each.rows for each in timers]))
    passes = np.array(from_every_rank([[each.forward, each.backward] for each in timers]))
    late = rows[..., rows.shape[-1] // 2 :]
    figures = {
        "rows": rows.max(0).sum(),
        "peak": rows.max(0).sum() / rows.mean(0).sum(),
        "late_peak": late.max(0).sum() / late.mean(0).sum(),
        "experts": passes.max(0).sum(),
        "mean_experts": passes.mean(0).sum(),
        "moves": max(from_every_rank(sum(moves))),
        "copies": max(from_every_rank(sum(copies))),
        "wall": turns.seconds,
        "loss": trainer.history["loss"][-1],
    }
    figures["total"] = figures["experts"] + figures["moves"] + figures["copies"]
    return {name: float(each) for name, each in figures.items()}


if __name__ == "__main__":
    main()
