"""The steps of an eviction: checkpoint, self-test, verdict, hook and exit."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

import paddle
import paddle.distributed as dist

from paddle_qb.log import get_logger
from paddle_qb.stragglers.remedies.eviction.meeting import Meeting
from paddle_qb.stragglers.remedies.eviction.pulse import Pulse
from paddle_qb.stragglers.remedies.eviction.self_test import self_test
from paddle_qb.stragglers.remedies.eviction.triggers import HEARTBEAT, SLOWDOWN, Trigger
from paddle_qb.stragglers.remedies.eviction.verdict import Answer, judge, summary
from paddle_qb.stragglers.remedies.eviction.watchdog import Watchdog

EXIT_CODE = 75
"""EX_TEMPFAIL of sysexits.h: try again."""

Save: TypeAlias = Callable[[int], object]
Hook: TypeAlias = Callable[[dict[str, Any]], object]

_HOOK_SECONDS = 120.0
_SECONDS_WITHOUT_A_TIMEOUT = 3600.0
_INNERMOST_CALLS = 8

_logger = get_logger("evict", all_ranks=True)


class Settings(NamedTuple):
    folder: Path
    save: Save | None
    hook: Hook | None
    heartbeat_timeout: float | None


class Ending:
    """Make it on the training thread of every rank. It starts the watchdog."""

    def __init__(self, pulse: Pulse, settings: Settings) -> None:
        self._pulse = pulse
        self._settings = settings
        self._meeting = Meeting(settings.folder)
        self._device = paddle.get_device()
        self._training_thread = threading.get_ident()
        self._trigger: Trigger | None = None
        self._concluding = threading.Lock()
        self._timeout = settings.heartbeat_timeout or _SECONDS_WITHOUT_A_TIMEOUT
        self._grace = min(max(self._timeout / 4, 5.0), 60.0)
        self._watchdog = Watchdog(pulse, self._meeting, self._timeout, self._in_a_hang)
        if settings.heartbeat_timeout:
            self._watchdog.start()

    def between_steps(self, trigger: Trigger) -> NoReturn:
        self._trigger = trigger
        report = self._save() if trigger.reason == SLOWDOWN else {}
        with self._concluding:
            self._watchdog.dismissed.set()
            self._conclude(trigger, self._timeout + self._grace, **report)
        raise SystemExit(EXIT_CODE)

    def _in_a_hang(self) -> None:
        """On the watchdog's thread. The training thread cannot be woken, so nothing unwinds."""
        with self._concluding:
            if self._watchdog.dismissed.is_set():
                return
            # A peer's exit makes the stuck collective raise, and that must not cut this short.
            atexit.register(self._watchdog.join)
            report: dict[str, Any] = {"waiting": self._pulse.is_waiting, "stack": self._stack()}
            if self._trigger:
                report["save_error"] = f"save stood still for {self._timeout:g} s"
            hang = Trigger(HEARTBEAT, [f"No rank has moved for {self._timeout:g} s."])
            try:
                self._conclude(self._trigger or hang, self._grace, **report)
                with contextlib.suppress(OSError, ValueError):
                    sys.stdout.flush()
            finally:
                os._exit(EXIT_CODE)

    def _save(self) -> dict[str, str]:
        if self._settings.save is None:
            return {"save_error": "evict was given no save function"}
        try:
            path = self._settings.save(self._pulse.step)
        except Exception as error:  # The bad host must go all the same.
            _logger.exception("The checkpoint failed.")
            return {"save_error": repr(error)}
        return {"saved_to": os.fsdecode(path)} if isinstance(path, str | os.PathLike) else {}

    def _conclude(self, trigger: Trigger, patience: float, **report: Any) -> None:
        tested = self_test(self._grace / 2)
        answer = Answer(step=self._pulse.step, device=self._device, self_test=tested, **report)
        try:
            present = self._meeting.answer(answer, patience)
            chair = min(present, key=lambda rank: (rank in trigger.suspects, rank), default=None)
            if chair == dist.get_rank() and self._meeting.take_the_chair():
                self._preside(trigger)
            outcome = self._meeting.outcome(self._grace + _HOOK_SECONDS + patience)
        except OSError as error:
            outcome = f"The job ends, but its folder failed: {error}. {' '.join(trigger.evidence)}"
        _logger.error("%s", outcome or f"The job ends ({trigger.reason}), and no verdict came.")

    def _preside(self, trigger: Trigger) -> None:
        verdict = judge(trigger, self._meeting.answers(), self._pulse.layout)
        outcome = summary(verdict)
        try:
            outcome += f" See {self._meeting.write_verdict(verdict)}."
        except OSError as error:
            outcome += f" The verdict could not be written: {error}."
        if self._settings.hook and (failure := _call(self._settings.hook, verdict)):
            outcome += f" The hook {failure}."
        self._meeting.adjourn(outcome)

    def _stack(self) -> list[str]:
        frame = sys._current_frames().get(self._training_thread)
        calls = traceback.extract_stack(frame, _INNERMOST_CALLS) if frame else []
        return [f"{call.filename}:{call.lineno} in {call.name}" for call in calls]


def _call(hook: Hook, verdict: dict[str, Any]) -> str | None:
    """What went wrong, if anything. A hook that fails or hangs must not keep the job alive."""
    failures: list[str | None] = [f"did not return within {_HOOK_SECONDS:g} s"]

    def run() -> None:
        try:
            hook(verdict)
            failures.append(None)
        except BaseException as error:
            _logger.exception("The hook failed.")
            failures.append(f"raised {error!r}")

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_HOOK_SECONDS)
    return failures[-1]
