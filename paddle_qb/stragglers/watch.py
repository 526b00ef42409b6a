"""Rank 0's part of a gather: it keeps the log, judges, warns, and times the next gather."""

import math
import os
import statistics
from collections import deque
from collections.abc import Mapping

from paddle_qb.log import get_logger, warn_once
from paddle_qb.stragglers.detect.analysis import Monitor, is_same
from paddle_qb.stragglers.detect.corruption import Check, find_corruption
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.detect.timings import Timings, usual_step
from paddle_qb.stragglers.files.run_log import StragglerLog

SHORTEST_INTERVAL = 5

_LONGEST_INTERVAL = 200
_SHARE_OF_THE_TIME = 0.0015
_MOST_WARNINGS = 10


class Watch:
    def __init__(self, log_dir: str | os.PathLike[str] | None) -> None:
        self.interval = SHORTEST_INTERVAL
        """The steps over which a gather's cost is small enough."""
        self._log = None if log_dir is None else StragglerLog(log_dir)
        self._costs: deque[float] = deque(maxlen=5)
        self._monitor = Monitor()
        self._diagnosis = Diagnosis()

    def judge(self, timings: Timings, checks: Mapping[int, Check]) -> Diagnosis:
        step = int(timings.steps[-1])
        corruption = find_corruption(step, checks)
        if self._log:
            self._log.write(timings, corruption)
        try:
            diagnosis = self._monitor.update(timings, corruption)
        except Exception as error:  # All other ranks wait for an answer, and training must go on.
            warn_once("straggler analysis", f"The straggler analysis failed: {error!r}")
            diagnosis = self._diagnosis
        self._tell(step, diagnosis)
        self._diagnosis = diagnosis
        return diagnosis

    def pace(self, timings: Timings, cost: float) -> None:
        """`cost` is the seconds that the gather before took, or NaN. One slow one moves nothing."""
        if cost == cost:
            self._costs.append(cost)
            self.interval = _interval(statistics.median_low(self._costs), usual_step(timings))

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _tell(self, step: int, diagnosis: Diagnosis) -> None:
        logger, before, now = get_logger("stragglers"), self._diagnosis.findings, diagnosis.findings
        new = [finding for finding in now if not any(is_same(finding, old) for old in before)]
        for finding in new[:_MOST_WARNINGS]:
            logger.warning("%s", finding)
        if new[_MOST_WARNINGS:]:
            logger.warning("... and %d more findings", len(new) - _MOST_WARNINGS)
        still = {(finding.bad_worker, rank) for finding in now for rank in finding.ranks}
        for old in before[:_MOST_WARNINGS]:
            if not any((old.bad_worker, rank) in still for rank in old.ranks):
                logger.info("%s: back to normal by step %d", old.subject, step)


def _interval(cost: float, step_seconds: float) -> int:
    if not step_seconds > 0:
        return _LONGEST_INTERVAL
    steps = math.ceil(cost / (_SHARE_OF_THE_TIME * step_seconds))
    return min(max(steps, SHORTEST_INTERVAL), _LONGEST_INTERVAL)
