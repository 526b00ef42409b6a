"""Where a run starts. All that the user gave is checked before anything is written."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import paddle.distributed as dist

from paddle_qb.demo.checkpoint import Checkpoint
from paddle_qb.demo.config import Config, read_config
from paddle_qb.demo.corpus import Corpus
from paddle_qb.demo.model import least_bytes
from paddle_qb.demo.run_folder import RunFolder
from paddle_qb.log import print_rank_0


class Start(NamedTuple):
    config: Config
    corpus: Corpus
    checkpoint: Checkpoint | None  # None: step 0


@contextlib.contextmanager
def new_run(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[Start]:
    folder.require_unused()
    start = _checked(Config(**settings), None)
    with folder.claimed():
        folder.save_config(start.config)
        yield start


@contextlib.contextmanager
def resumed_run(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[Start]:
    """`settings` override the folder's config.yaml, which overrides the checkpoint's."""
    folder.require_run()
    with folder.claimed():
        checkpoint = folder.last_checkpoint()
        edited = read_config(folder.config_file) if folder.config_file.exists() else {}
        saved = checkpoint.config if checkpoint else Config()
        start = _checked(dataclasses.replace(saved, **{**edited, **settings}), checkpoint)
        if checkpoint is None:
            print_rank_0(f"{folder.path} has no whole checkpoint: starting again from step 0")
        folder.save_config(start.config)
        yield start


def end_of_run(path: Path) -> Checkpoint:
    folder = RunFolder(path)
    folder.require_run()
    checkpoint = folder.last_checkpoint()
    if checkpoint is None:
        raise ValueError(f"{path} has no whole checkpoint to compare with")
    return checkpoint


def _checked(config: Config, checkpoint: Checkpoint | None) -> Start:
    _require_fit(config)
    corpus = Corpus(config)
    if checkpoint:
        config.require_same_run(checkpoint.config)
        if config.steps < checkpoint.step:
            raise ValueError(f"the run is at step {checkpoint.step}, past --steps {config.steps}")
        if corpus.digest != checkpoint.text_digest:
            name = config.text or "this Python's reference manual"
            raise ValueError(f"{name} is not the text that the run began with")
    return Start(config, corpus, checkpoint)


def _require_fit(config: Config) -> None:
    ranks = dist.get_world_size()
    if config.batch_size % ranks:
        raise ValueError(f"batch_size {config.batch_size} cannot be split among {ranks} ranks")
    # Beyond this limit, the system would kill the process with no message.
    needed = least_bytes(config, sequences=config.batch_size // ranks)
    if needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise ValueError(
            f"this model and batch_size need over {needed / 1e9:,.0f} GB of memory, "
            "which is more than this machine has"
        )
