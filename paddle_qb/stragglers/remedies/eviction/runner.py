"""`evict`, and the steps of an eviction: checkpoint, self-test, verdict, hook and exit."""

import contextlib
import math
import numbers
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar, runtime_checkable

import paddle
import paddle.distributed as dist

from paddle_qb.log import get_logger, printable
from paddle_qb.parallel.objects import from_rank_0
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.probes.recorder import TrainingProgress
from paddle_qb.stragglers.probes.sdc import self_test
from paddle_qb.stragglers.remedies.eviction.blame import Answer, judge, summary
from paddle_qb.stragglers.remedies.eviction.rendezvous import FileRendezvous
from paddle_qb.stragglers.remedies.eviction.triggers import (
    HEARTBEAT,
    SLOWDOWN,
    SlowRanks,
    Trigger,
    Watchdog,
    with_corruption,
)

EXIT_CODE = 75
"""EX_TEMPFAIL of sysexits.h: try again."""

Save: TypeAlias = Callable[[int], object]
Hook: TypeAlias = Callable[[dict[str, Any]], object]
Result = TypeVar("Result")

_HOOK_SECONDS = 120.0
_SECONDS_WITHOUT_A_TIMEOUT = 3600.0
_INNERMOST_CALLS = 8

_logger = get_logger("evict", all_ranks=True)


@runtime_checkable
class DiagnosisSource(Protocol):
    """All that eviction needs of a `StragglerCallback`."""

    progress: TrainingProgress | None

    def subscribe(self, listener: Callable[[int, Diagnosis], object]) -> None: ...


def evict(
    stragglers: DiagnosisSource,
    folder: str | os.PathLike[str],
    *,
    save: Save | None = None,
    hook: Hook | None = None,
    slowdown: float | None = 1.25,
    lasting: float = 300.0,
    heartbeat_timeout: float | None = 600.0,
) -> None:
    """From now on a lasting slowdown, corruption or a hang ends the job, with exit code 75.

    Every rank calls it once, before training. It returns at once.

    Args:
        stragglers: the job's StragglerCallback, in a Trainer or in your own loop.
        folder: where `verdict.json` goes. All ranks must share it, and no other job may use it.
        save: `save(step)` writes a checkpoint and may return its path. Every rank calls it,
            between two steps, and only if the state is valid.
        hook: `hook(verdict)` tells the cluster. One rank calls it, after the verdict is written.
        slowdown: how many times slower than its peers a rank must be. None turns this check off.
        lasting: for how many seconds in a row the rank must be that slow.
        heartbeat_timeout: the job counts as hung if no rank moves for this many seconds. None
            turns this check off.
    """
    if not isinstance(stragglers, DiagnosisSource):
        raise ValueError(f"stragglers must be a StragglerCallback, not {stragglers!r}")
    if not isinstance(folder, str | os.PathLike):
        raise ValueError(f"folder must be a path, not {folder!r}")
    for name, function in (("save", save), ("hook", hook)):
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function or None, not {function!r}")
    if slowdown is not None and not (_is_finite(slowdown) and slowdown > 1):
        raise ValueError(f"slowdown must be a ratio above 1 or None, not {slowdown!r}")
    if not (_is_finite(lasting) and lasting >= 0):
        raise ValueError(f"lasting must be 0 or more seconds, not {lasting!r}")
    timeout = heartbeat_timeout
    if timeout is not None and not (_is_finite(timeout) and timeout > 0):
        raise ValueError(f"heartbeat_timeout must be above 0 seconds or None, not {timeout!r}")
    settings = EvictionSettings(
        Path(folder).absolute(), save, hook, slowdown or math.inf, lasting, timeout
    )
    runner: EvictionRunner | None = None

    def on_gather(step: int, diagnosis: Diagnosis) -> None:
        nonlocal runner
        assert stragglers.progress is not None
        if runner is None or runner.progress is not stragglers.progress:
            runner = EvictionRunner(stragglers.progress, settings)
        runner.on_gather(diagnosis)

    stragglers.subscribe(on_gather)


class EvictionSettings(NamedTuple):
    folder: Path
    save: Save | None
    hook: Hook | None
    slowdown: float
    lasting: float
    heartbeat_timeout: float | None


class EvictionRunner:
    """Handles eviction for one training run.

    Creating it is a collective, and starts the watchdog.
    """

    def __init__(self, progress: TrainingProgress, settings: EvictionSettings) -> None:
        self.progress = progress
        self._settings = settings
        self._rendezvous = FileRendezvous(settings.folder)
        self._slow_ranks = SlowRanks(progress.layout, settings.slowdown, settings.lasting)
        self._trigger: Trigger | None = None
        self._is_saving = False
        self._device = paddle.get_device()
        self._training_thread = threading.get_ident()
        self._timeout = timeout = settings.heartbeat_timeout or _SECONDS_WITHOUT_A_TIMEOUT
        self._grace = min(max(timeout / 4, 5.0), 60.0)
        self._watchdog = Watchdog(progress.stopwatch, self._rendezvous, timeout, self._end_hung_job)
        if settings.heartbeat_timeout:
            progress.tick_in_evaluation()
            self._watchdog.start()
            progress.on_close.callback(self._watchdog.stop)

    def on_gather(self, diagnosis: Diagnosis) -> None:
        if trigger := with_corruption(diagnosis, self._trigger):
            self._end_between_steps(trigger)
        slow = self._slow_ranks.update(self.progress.step, monotonic(), diagnosis)
        if diagnosis.slow_ranks:  # Clocks differ, so rank 0's decides.
            self._trigger = from_rank_0(slow)
        if self._trigger:  # The last check may be old, and a corrupt state must not be saved.
            self.progress.check_requested = True

    def _end_between_steps(self, trigger: Trigger) -> NoReturn:
        self._is_saving = trigger.reason == SLOWDOWN
        if not self._settings.heartbeat_timeout:
            self._watchdog.start()  # Its heartbeat makes the others wait for a long save.
        report = self._save() if self._is_saving else {}
        self._watchdog.stop()
        self._conclude(trigger, self._timeout + self._grace, **report)
        raise SystemExit(EXIT_CODE)

    def _end_hung_job(self) -> None:
        """Runs on the watchdog's thread.

        The training thread cannot be woken, so it cleans up nothing.
        """
        try:
            report: dict[str, Any] = {"waiting": self.progress.is_waiting, "stack": self._stack()}
            trigger = Trigger(HEARTBEAT, [f"No rank has moved for {self._timeout:g} s."])
            if self._is_saving and self._trigger:
                trigger = self._trigger
                report["save_error"] = f"save stood still for {self._timeout:g} s"
            self._conclude(trigger, self._grace, **report)
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
        finally:
            os._exit(EXIT_CODE)

    def _save(self) -> dict[str, str]:
        if self._settings.save is None:
            return {"save_error": "evict was given no save function"}
        try:
            path = self._settings.save(self.progress.step)
        except Exception as error:  # The bad host must still be evicted.
            _logger.exception("The checkpoint failed.")
            return {"save_error": repr(error)}
        return {"saved_to": os.fsdecode(path)} if isinstance(path, str | os.PathLike) else {}

    def _conclude(self, trigger: Trigger, wait_seconds: float, **report: Any) -> None:
        # An unfinished test proves nothing: a healthy GPU also queues behind a stuck transfer.
        unfinished = {"passed": None, "detail": f"not finished after {self._grace / 2:g} s"}
        tested = _within(self._grace / 2, self_test, unfinished)
        answer = Answer(step=self.progress.step, device=self._device, self_test=tested, **report)
        try:
            present = self._rendezvous.answer(asdict(answer), wait_seconds)
            leader = min(present, key=lambda rank: (rank in trigger.suspects, rank), default=None)
            if leader == dist.get_rank() and self._rendezvous.elect_leader():
                self._rendezvous.publish_result(self._decide(trigger))
            result = self._rendezvous.wait_for_result(self._grace + _HOOK_SECONDS + wait_seconds)
        except OSError as error:
            result = f"The job ends, but its folder failed: {error}. {' '.join(trigger.evidence)}"
        _logger.error(printable(result) or f"The job ends ({trigger.reason}), and no verdict came.")

    def _decide(self, trigger: Trigger) -> str:
        """On the leader: write the verdict, call the hook, and say how that went."""
        answers = {rank: Answer(**one) for rank, one in self._rendezvous.answers().items()}
        verdict = judge(trigger, answers, self.progress.layout)
        result = summary(verdict)
        try:
            result += f" See {self._rendezvous.write_verdict(verdict)}."
        except OSError as error:
            result += f" The verdict could not be written: {error}."
        hung = f" The hook did not return within {_HOOK_SECONDS:g} s."
        return result + _within(_HOOK_SECONDS, lambda: self._call_hook(verdict), hung)

    def _call_hook(self, verdict: dict[str, Any]) -> str:
        try:
            if self._settings.hook:
                self._settings.hook(verdict)
        except BaseException as error:
            _logger.exception("The hook failed.")
            return f" The hook raised {error!r}."
        return ""

    def _stack(self) -> list[str]:
        frame = sys._current_frames().get(self._training_thread)
        calls = traceback.extract_stack(frame, _INNERMOST_CALLS) if frame else []
        return [f"{call.filename}:{call.lineno} in {call.name}" for call in calls]


def _within(seconds: float, function: Callable[[], Result], default: Result) -> Result:
    """The function's result, or `default` if it takes longer. It must not keep the job alive."""
    results = [default]
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[-1]


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
