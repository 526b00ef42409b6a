"""What rank 0 does after a gather: write the log, analyse, warn, and schedule the next gather."""

import math
import os
import statistics
from collections import deque
from collections.abc import Mapping

from paddle_qb.log import get_logger, printable, warn_on_error
from paddle_qb.stragglers.detect.corruption import SdcCheck, find_corruption
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.detect.monitor import Monitor, is_same
from paddle_qb.stragglers.detect.timings import Timings, usual_step
from paddle_qb.stragglers.files.straggler_log import StragglerLog

SHORTEST_INTERVAL = 5

_LONGEST_INTERVAL = 200
_SHARE_OF_THE_TIME = 0.0015
_MOST_WARNINGS = 10


class OnlineAnalysis:
    def __init__(self, log_dir: str | os.PathLike[str] | None) -> None:
        self.diagnosis = Diagnosis()
        self.interval = SHORTEST_INTERVAL
        """The steps between gathers that keep their cost small enough."""
        self._log = None if log_dir is None else StragglerLog(log_dir)
        self._costs: deque[float] = deque(maxlen=5)
        self._monitor = Monitor()

    def open_log(self, step: int) -> None:
        """Open the log at the end of `step`. A log_dir in use raises; a failed write only warns."""
        if self._log:
            self._log.open(step + 1)

    def update(self, timings: Timings, checks: Mapping[int, SdcCheck], gather_cost: float) -> None:
        """Analyse the new timings. This never raises, since all other ranks wait for the result."""
        step = int(timings.steps[-1])
        corruption = find_corruption(step, checks)
        if self._log:
            with warn_on_error("writing the straggler log"):
                self._log.write(timings, corruption)
        with warn_on_error("the straggler analysis"):
            before, self.diagnosis = self.diagnosis, self._monitor.update(timings, corruption)
            _log_changes(step, before, self.diagnosis)
            if not math.isnan(gather_cost):
                self._costs.append(gather_cost)  # One slow gather does not move the median.
                self.interval = _interval(statistics.median_low(self._costs), usual_step(timings))

    def close(self) -> None:
        if self._log:
            with warn_on_error("writing the straggler log"):
                self._log.close()


def _log_changes(step: int, before: Diagnosis, now: Diagnosis) -> None:
    logger = get_logger("stragglers")
    new = [one for one in now.findings if not any(is_same(one, old) for old in before.findings)]
    for finding in new[:_MOST_WARNINGS]:
        logger.warning(printable(str(finding)))
    if new[_MOST_WARNINGS:]:
        logger.warning("... and %d more findings", len(new) - _MOST_WARNINGS)
    still = {(finding.bad_worker, rank) for finding in now.findings for rank in finding.ranks}
    for old in before.findings[:_MOST_WARNINGS]:
        if not any((old.bad_worker, rank) in still for rank in old.ranks):
            logger.info("%s: back to normal by step %d", printable(old.subject), step)


def _interval(cost: float, step_seconds: float) -> int:
    if not step_seconds > 0:
        return _LONGEST_INTERVAL
    steps = math.ceil(cost / (_SHARE_OF_THE_TIME * step_seconds))
    return min(max(steps, SHORTEST_INTERVAL), _LONGEST_INTERVAL)
