"""Arms a job, so that it ends itself when a machine goes bad."""

import math
import numbers
import os
import time
from pathlib import Path
from typing import Any

from paddle_qb.parallel.objects import from_rank_0
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.remedies.eviction.ending import Ending, Hook, Save, Settings
from paddle_qb.stragglers.remedies.eviction.pulse import Pulse
from paddle_qb.stragglers.remedies.eviction.triggers import SlowSpells, Trigger, with_corruption


def evict(
    stragglers: Any,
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
            between two steps, and only if the state is sound.
        hook: `hook(verdict)` tells the cluster. One rank calls it, after the verdict is written.
        slowdown: how many times slower than its peers a rank must be; None never to evict for it.
        lasting: for how many seconds on end it must be so.
        heartbeat_timeout: the seconds after which a job in which no rank moves is hung; None
            never to evict for it.
    """
    if not callable(getattr(stragglers, "subscribe", None)) or isinstance(stragglers, type):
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
    settings = Settings(Path(folder).absolute(), save, hook, timeout)
    guard: _Guard | None = None

    def on_gather(step: int, diagnosis: Diagnosis) -> None:
        nonlocal guard
        if guard is None or not guard.pulse.is_training:
            guard = _Guard(Pulse(stragglers), settings, SlowSpells(slowdown or math.inf, lasting))
        guard.judge(step, diagnosis)

    stragglers.subscribe(on_gather)


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


class _Guard:
    """Of one training run. Making one is a collective."""

    def __init__(self, pulse: Pulse, settings: Settings, spells: SlowSpells) -> None:
        self.pulse = pulse
        self._ending = Ending(pulse, settings)
        self._spells = spells
        self._slow: Trigger | None = None

    def judge(self, step: int, diagnosis: Diagnosis) -> None:
        if trigger := with_corruption(diagnosis, self._slow):
            self._ending.between_steps(trigger)
        slow = self._spells.update(step, time.monotonic(), diagnosis)
        if diagnosis.slow_ranks:  # Clocks differ, so rank 0's decides.
            self._slow = from_rank_0(slow)
        if self._slow:  # The last check may be long ago, and a corrupt state must not be saved.
            self.pulse.check_next_step()
