"""The balancing callback's run log: who writes it, and when the device is read."""

import atexit
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_qb.balance.stats import StepStats
from paddle_qb.log import rank, warn_once
from paddle_qb.parallel.groups import TokenGroup, hybrid_group
from paddle_qb.telemetry import model_record
from paddle_qb.telemetry.balance_stream import BalanceStream, EarlySteps
from paddle_qb.telemetry.claims import Claim
from paddle_qb.telemetry.earlier_jobs import set_aside_stage
from paddle_qb.telemetry.model_record import ModelRecord
from paddle_qb.telemetry.reduce import as_number
from paddle_qb.telemetry.run_log import RunLogWriter, run_folder

_unclosed: set["BalanceLog"] = set()
os.register_at_fork(after_in_child=_unclosed.clear)


class BalanceLog:
    """Holds each step's stats on the device, and writes them out every `every` steps.

    Every rank may call it. One rank of each pipeline stage writes, and the others do nothing.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: int,
        groups: Sequence[TokenGroup],
        model: ModelRecord | None = None,
    ) -> None:
        if every < 1:
            raise ValueError(f"the steps between log writes must be at least 1, but are {every}")
        self._folder = run_folder(folder)
        self._every = every
        self._model = model
        self._is_writer, self._place = _place_in_job(groups)
        self._held_stats: list[tuple[int, StepStats, EarlySteps]] = []
        self._held_metrics: list[tuple[int, dict[str, Any]]] = []
        self._last_step: int | None = None
        self._last_metrics_step = 0
        self._is_at_start = False
        self._stream: BalanceStream | None = None
        self._metrics_writer = self._new_writer("metrics")
        self._claim = Claim(self._folder, f"balance-{self._place['stage']}", self.close)
        if self._is_writer:
            self._open()

    def record(self, step: int, stats: StepStats, early: EarlySteps = ()) -> None:
        if not self._is_writer:
            return
        self._open()
        self._keep_earlier_job(step)
        if self._last_step is not None and step <= self._last_step:
            self._end_stream()  # A loop that goes back to a checkpoint is a resume too.
        before = step - 1 if self._last_step is None else self._last_step
        self._last_step = step
        if stats.names:
            self._held_stats.append((step, stats, early))
        if step // self._every > before // self._every:
            self._read_stats(last_is_log_step=True)
            self._write_metrics()

    def record_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Numbers or tensors of one element, such as the loss, as the writing rank has them."""
        if not self._is_writer:
            return
        self._open()
        self._keep_earlier_job(step)
        if step < self._last_metrics_step:
            self._end_metrics()
        self._last_metrics_step = step
        self._held_metrics.append((step, {str(k): _kept(value) for k, value in metrics.items()}))
        if step % self._every == 0:
            self._write_metrics()

    def record_move(self, step: int, move: Mapping[str, Any]) -> None:
        """A move covers all stages, so only the first writes it."""
        if self._is_writer and self._place["stage"] == 0:
            self._write_metrics()
            self._metrics_writer.append("move", step, **move)

    def flush(self) -> None:
        """Write all that is held, which waits for the device."""
        self._read_stats(last_is_log_step=False)
        self._write_metrics()
        if self._stream:
            self._stream.write_balance()

    def close(self) -> None:
        _unclosed.discard(self)
        self._end_stream()
        self._end_metrics()
        self._claim.release()

    def _open(self) -> None:
        self._claim.hold()
        _unclosed.add(self)

    def _keep_earlier_job(self, step: int) -> None:
        """Move an earlier job's log aside, since a job that starts at step 1 would replace it."""
        if step <= 1 and not self._is_at_start:
            self._end_stream()
            self._end_metrics()
            set_aside_stage(self._folder, self._place["stage"], self._place["stages"])
        self._is_at_start = step <= 1

    def _new_writer(self, name: str) -> RunLogWriter:
        return RunLogWriter(self._folder, f"{name}-{self._place['stage']}")

    def _new_stream(self, step: int, first: StepStats) -> BalanceStream:
        writer = self._new_writer("balance")
        if self._model:
            writer.append(model_record.KIND, step, **self._place, **self._model.to_dict())
        return BalanceStream(writer, first, every=self._every, place=self._place)

    def _end_stream(self) -> None:
        self._read_stats(last_is_log_step=False)
        if self._stream:
            self._stream.close()
        self._stream = self._last_step = None

    def _end_metrics(self) -> None:
        self._write_metrics()
        self._metrics_writer.close()
        self._metrics_writer = self._new_writer("metrics")

    def _read_stats(self, *, last_is_log_step: bool) -> None:
        held, self._held_stats = self._held_stats, []
        for step, stats, early in held:
            if self._stream and self._stream.names != stats.names:
                self._stream.close()
                self._stream = None
            self._stream = self._stream or self._new_stream(step, stats)
            is_log_step = last_is_log_step and step == held[-1][0]
            self._stream.add(step, stats, is_log_step=is_log_step, early=early)

    def _write_metrics(self) -> None:
        held, self._held_metrics = self._held_metrics, []
        for step, metrics in held:
            if values := _numbers(metrics):
                self._metrics_writer.append("metrics", step, values=values)


@atexit.register  # registered after Paddle's handlers, so it runs before them
def _close_forgotten_logs() -> None:
    # A rank that has failed must exit, and its device may be waiting for a dead peer.
    if hasattr(sys, "last_value") and paddle.distributed.get_world_size() > 1:
        return
    for log in list(_unclosed):
        log.close()


def _place_in_job(groups: Sequence[TokenGroup]) -> tuple[bool, dict[str, int]]:
    """Whether this rank writes, and what a reader must know of the job's layout."""
    hybrid = hybrid_group()
    if hybrid is None:
        # The job may have its own kind of pipeline, so each group's first rank writes as a stage.
        is_first = all(each.group.rank == 0 for each in groups)
        return is_first, {"stage": rank(), "stages": 0}
    return 0 in hybrid.get_pipe_parallel_group().ranks, {
        "stage": hybrid.get_stage_id(),
        "stages": hybrid.get_pipe_parallel_world_size(),
    }


def _kept(value: Any) -> Any:
    """A detached copy of the value, since trainers zero their loss in place."""
    if isinstance(value, paddle.Tensor):
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            if value is not None:
                numbers[name] = as_number(value)
        except ValueError as error:
            warn_once(f"metric {name}", f"the run log leaves out {name!r}: {error}", this_rank=True)
    return numbers
