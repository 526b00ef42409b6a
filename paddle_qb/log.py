"""Rank-aware logging on the standard `logging` module, the same with or without a launcher."""

import contextlib
import functools
import logging
import numbers
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

__all__ = ["get_logger", "print_rank_0", "step_line"]

_PACKAGE = "paddle_qb"
_SECONDS_FOR_RANK_0 = 2.0
_MOST_RANGES = 8
_CAUSE_CHARACTERS = 400  # Paddle's errors begin with a C++ traceback

_warned: set[str] = set()
_times_forgotten = 0


def rank() -> int:
    """This process's global rank, known before Paddle is imported; 0 without a launcher."""
    return int(os.environ.get("PADDLE_TRAINER_ID") or 0)


def get_logger(role: str = _PACKAGE, *, all_ranks: bool = False) -> logging.Logger:
    """A logger that prefixes time, rank and `role`. Only rank 0 prints, unless `all_ranks`."""
    logger = _package_logger().getChild(f"{'all_ranks' if all_ranks else 'rank_0'}.{role}")
    if not logger.filters:
        logger.addFilter(_RankFilter(role, all_ranks))
    return logger


def print_rank_0(*values: object, **options: Any) -> None:
    """`print`, flushed, on rank 0 only."""
    if rank() == 0:
        print(*values, **{**options, "flush": True})


def step_line(step: int, metrics: Mapping[str, object]) -> str:
    """A step's numbers as `step:3 - loss:1.2`. Values that are not one number are left out."""
    shown = {name: _number_text(value) for name, value in metrics.items() if name != "step"}
    return " - ".join([f"step:{step}", *(f"{name}:{text}" for name, text in shown.items() if text)])


def name_ranks(ranks: Iterable[int]) -> str:
    """Text like "rank 3" or "ranks 0-7, 12", shortened if there are many ranges."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    shown = runs[:_MOST_RANGES]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in shown)
    left_out = sum(map(len, runs[_MOST_RANGES:]))
    more = f" and {left_out} more" if left_out else ""
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}{more}"


def printable(line: str) -> str:
    """Escape control characters, so that names from users' files cannot control the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def warn_once(key: str, message: str, *, this_rank: bool = False) -> None:
    """Warn about `key` once for the whole job, or with `this_rank` once on each rank that calls."""
    if key in _warned:
        return
    _warned.add(key)
    if this_rank or _warns_for_the_job(key):
        get_logger(all_ranks=True).warning("\n".join(map(printable, message.split("\n"))))


@contextlib.contextmanager
def warn_on_error(what: str) -> Iterator[None]:
    """Turn an error in this block into a warning, since a measurement must never stop a job."""
    try:
        yield
    except Exception as error:
        warn_of_error(what, error)


def warn_of_error(what: str, error: Exception) -> None:
    """Warn as `warn_on_error` does. Hot code calls this from a `try`, which costs no time."""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[-_CAUSE_CHARACTERS:]}"
    warn_once(what, f"Training goes on without {what}. {cause}", this_rank=True)


def forget_warnings() -> None:
    """Let every warning appear again. For tests; in a job, every rank must call it."""
    global _times_forgotten
    _times_forgotten += 1
    _warned.clear()


@functools.cache
def _package_logger() -> logging.Logger:
    logger = logging.getLogger(_PACKAGE)
    if not logger.handlers:
        logger.addHandler(_Console())
    logger.setLevel(logger.level or logging.INFO)
    return logger


def _warns_for_the_job(key: str) -> bool:
    """Whether this rank prints a warning that should appear once for the job.

    Rank 0 always does, since the launcher shows only its output. But rank 0 may never meet the
    cause, for example if it is in another pipeline stage. So the other ranks wait briefly for rank
    0, and then the first one to claim the warning in the job's store prints it.
    """
    claim = f"{_PACKAGE}/warned/{_times_forgotten}/{key}"
    try:
        store = _job_store()
        if store is None:  # Until the job is set up, all ranks run the same code.
            return rank() == 0
        deadline = time.monotonic() + _SECONDS_FOR_RANK_0
        while rank() != 0 and store.add(claim, 0) == 0 and time.monotonic() < deadline:
            time.sleep(0.05)
        return store.add(claim, 1) == 1 or rank() == 0
    # The store is gone. A repeated warning is better than none.
    except (OSError, RuntimeError, ValueError):
        return True


def _job_store() -> Any:
    distributed = sys.modules.get("paddle.distributed")
    if distributed is None or not distributed.is_initialized() or distributed.get_world_size() < 2:
        return None
    from paddle_qb import _compat  # here, since it imports Paddle

    return _compat.job_store()


def _number_text(value: Any) -> str | None:
    if hasattr(value, "item") and all(size == 1 for size in value.shape):
        value = value.item()
    if isinstance(value, numbers.Integral):
        return str(int(value))
    return f"{float(value):.6g}" if isinstance(value, numbers.Real) else None


class _RankFilter(logging.Filter):
    def __init__(self, role: str, all_ranks: bool) -> None:
        super().__init__()
        self._role = role
        self._all_ranks = all_ranks

    def filter(self, record: logging.LogRecord) -> bool:
        record.rank, record.role = rank(), self._role
        return self._all_ranks or rank() == 0


class _Console(logging.Handler):
    """Writes to whatever `sys.stderr` is now, and flushes, so that a killed rank loses no line."""

    def __init__(self) -> None:
        super().__init__()
        line = "[%(asctime)s] [rank %(rank)s] [%(role)s] %(levelname)s: %(message)s"
        defaults = {"rank": rank(), "role": _PACKAGE}
        self.setFormatter(logging.Formatter(line, "%Y-%m-%d %H:%M:%S", defaults=defaults))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)
        # Importing Paddle gives the root logger a console, which would print the record again.
        record.shown_by_paddle_qb = True
        for handler in logging.getLogger().handlers:
            if _is_console(handler):
                handler.addFilter(_not_yet_shown)


def _is_console(handler: logging.Handler) -> bool:
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in consoles


def _not_yet_shown(record: logging.LogRecord) -> bool:
    return not hasattr(record, "shown_by_paddle_qb")
