"""One `paddle-qb train` from start to end: the loop, and what it prints."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from tqdm import tqdm

from paddle_qb.demo.checkpoint import Checkpoint
from paddle_qb.demo.run_folder import RunFolder
from paddle_qb.demo.start import end_of_run, new_run, resumed_run
from paddle_qb.demo.summary import mean_max_vio, placement_forecast, summary
from paddle_qb.demo.training import Training
from paddle_qb.kernels.dispatch import describe
from paddle_qb.log import print_rank_0
from paddle_qb.parallel.objects import on_rank_0


def train(
    out: Path, settings: Mapping[str, Any], *, resume: bool = False, compare: Path | None = None
) -> None:
    """`settings` override the defaults, or on a resume those of the run."""
    if dist.get_world_size() > 1 and not dist.is_initialized():
        dist.init_parallel_env()
    folder = RunFolder(out)
    other = on_rank_0(lambda: end_of_run(compare)) if compare else None
    begin = resumed_run if resume else new_run
    with contextlib.ExitStack() as cleanup:
        start = on_rank_0(lambda: cleanup.enter_context(begin(folder, settings)))
        try:
            training = Training(start.config, start.corpus, log_dir=out)
            cleanup.callback(training.callback.close)
            if start.checkpoint:
                training.restore(start.checkpoint)
            print_rank_0(_introduction(training))
            last = _run_steps(training, folder) or start.checkpoint
        except MemoryError:
            raise ValueError("out of memory: choose a smaller model or batch_size") from None
    assert last is not None
    if forecast := on_rank_0(lambda: placement_forecast(out)):
        print_rank_0(forecast)
    print_rank_0(summary(last, other))


def _introduction(training: Training) -> str:
    config, balancer = training.config, training.balancers[0]
    weights = sum(math.prod(weight.shape) for weight in training.model.parameters())
    lines = [
        f"model:   top {config.top_k} of {config.num_experts} experts, depth {config.num_layers}, "
        f"{weights:,} weights",
        f"text:    {config.text or 'the Python reference manual'}, "
        f"{config.batch_size * config.sequence_length:,} bytes a step",
        f"balance: {config.balance}",
        f"kernel:  {describe(balancer.routing, paddle.float32, balancer.bias.place)}",
    ]
    if dist.get_world_size() > 1:
        lines.append(f"ranks:   {dist.get_world_size()}, data-parallel")
    if training.steps_done:
        lines.append(f"resumed: after step {training.steps_done} of {config.steps}")
    return "\n".join(lines)


def _run_steps(training: Training, folder: RunFolder) -> Checkpoint | None:
    """Returns the last checkpoint, or None if no step was left."""
    config, checkpoint = training.config, None
    disable = True if dist.get_rank() else None  # None: show the bar only on a terminal
    with tqdm(initial=training.steps_done, total=config.steps, unit="step", disable=disable) as bar:
        for step in range(training.steps_done + 1, config.steps + 1):
            loss = training.step()
            _require_finite(loss, step)
            imbalance = mean_max_vio(training.recent_loads[-1])
            bar.set_postfix_str(f"loss {loss:.3f}, MaxVio {imbalance:.2f}", refresh=False)
            bar.update()
            if step % config.checkpoint_every == 0 or step == config.steps:
                checkpoint = training.checkpoint()
                _save(checkpoint, training, folder)
    return checkpoint


def _save(checkpoint: Checkpoint, training: Training, folder: RunFolder) -> None:
    _require_finite(checkpoint.held_out_loss, checkpoint.step)
    training.callback.flush()  # a resume will not write these steps again
    on_rank_0(lambda: folder.save(checkpoint))


def _require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise ValueError(f"the loss is {loss} at step {step}: lower learning_rate")
