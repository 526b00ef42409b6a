"""One `paddle-qb train` from start to end: what to run, the loop, and what it prints."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from paddle_qb.demo.checkpoint import Checkpoint
from paddle_qb.demo.config import Config, read_config
from paddle_qb.demo.corpus import Corpus
from paddle_qb.demo.model import least_bytes
from paddle_qb.demo.progress import ProgressBar
from paddle_qb.demo.ranks import on_rank_0
from paddle_qb.demo.run_folder import RunFolder
from paddle_qb.demo.summary import max_vio, summary
from paddle_qb.demo.training import Training
from paddle_qb.kernels.dispatch import describe
from paddle_qb.log import print_rank_0


class _Start(NamedTuple):
    config: Config
    corpus: Corpus
    checkpoint: Checkpoint | None  # to resume from
    other: Checkpoint | None  # to compare with


def train(
    out: Path, settings: Mapping[str, Any], *, resume: bool = False, compare: Path | None = None
) -> None:
    """`settings` override the defaults, or on a resume those of the run."""
    if dist.get_world_size() > 1 and not dist.is_initialized():
        dist.init_parallel_env()
    folder = RunFolder(out)
    with contextlib.ExitStack() as cleanup:
        start = on_rank_0(lambda: _prepare(folder, settings, resume, compare, cleanup))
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
    print_rank_0(summary(last, start.other))


def _prepare(
    folder: RunFolder,
    settings: Mapping[str, Any],
    resume: bool,
    compare: Path | None,
    cleanup: contextlib.ExitStack,
) -> _Start:
    """Check all that the user gave before anything is written."""
    other = _finished_run(RunFolder(compare)) if compare else None
    if resume:
        folder.require_run()
        cleanup.enter_context(folder.claimed())
        config, corpus, checkpoint = _resumed(folder, settings)
        _require_fit(config)
    else:
        folder.require_unused()
        config, checkpoint = Config(**settings), None
        corpus = Corpus(config)
        _require_fit(config)
        cleanup.enter_context(folder.claimed())
    folder.save_config(config)
    return _Start(config, corpus, checkpoint, other)


def _resumed(
    folder: RunFolder, settings: Mapping[str, Any]
) -> tuple[Config, Corpus, Checkpoint | None]:
    checkpoint = folder.last_checkpoint()
    if checkpoint is None:
        print_rank_0(f"{folder.path} has no whole checkpoint: starting again from step 0")
        saved = read_config(folder.config_file) if folder.config_file.exists() else {}
        config = Config(**{**saved, **settings})
        return config, Corpus(config), None
    config = dataclasses.replace(checkpoint.config, **settings)
    config.require_same_run(checkpoint.config)
    if config.steps < checkpoint.step:
        raise ValueError(f"the run is at step {checkpoint.step}, past --steps {config.steps}")
    corpus = Corpus(config)
    if corpus.digest != checkpoint.text_digest:
        name = config.text or "this Python's reference manual"
        raise ValueError(f"{name} is not the text that the run began with")
    return config, corpus, checkpoint


def _require_fit(config: Config) -> None:
    ranks = dist.get_world_size()
    if config.batch_size % ranks:
        raise ValueError(f"batch_size {config.batch_size} cannot be split among {ranks} ranks")
    # Past this, the system would kill the process without a word.
    needed = least_bytes(config, sequences=config.batch_size // ranks)
    if needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise ValueError(
            f"this model and batch_size need over {needed / 1e9:,.0f} GB of memory, "
            "which is more than this machine has"
        )


def _finished_run(folder: RunFolder) -> Checkpoint:
    folder.require_run()
    checkpoint = folder.last_checkpoint()
    if checkpoint is None:
        raise ValueError(f"{folder.path} has no whole checkpoint to compare with")
    return checkpoint


def _introduction(training: Training) -> str:
    config, balancer = training.config, training.balancers[0]
    weights = sum(math.prod(weight.shape) for weight in training.model.parameters())
    lines = [
        f"model:   {config.num_layers} layers, top {config.top_k} of {config.num_experts} experts, "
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
    with contextlib.closing(ProgressBar(training.steps_done, config.steps)) as bar:
        for step in range(training.steps_done + 1, config.steps + 1):
            loss = training.step()
            _require_finite(loss, step)
            bar.show(step, loss, max_vio(training.recent_loads[-1]).mean())
            if step % config.checkpoint_every == 0 or step == config.steps:
                checkpoint = training.checkpoint()
                _save(checkpoint, training, folder)
    return checkpoint


def _save(checkpoint: Checkpoint, training: Training, folder: RunFolder) -> None:
    _require_finite(checkpoint.held_out_loss, checkpoint.step)
    training.callback.close()  # flushes the log, as a resume will not write these steps again
    on_rank_0(lambda: folder.save(checkpoint))


def _require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise ValueError(f"the loss is {loss} at step {step}: lower learning_rate")
