"""A progress bar: redrawn in place on a terminal, and ten plain lines in a log."""

import shutil
import sys
import time

from paddle_qb.log import print_rank_0

_WIDTH = 20
_LINES_IN_A_LOG = 10
_SECONDS_BETWEEN_DRAWS = 0.1


class ProgressBar:
    def __init__(self, first_step: int, steps: int) -> None:
        self._first_step, self._steps = first_step, steps
        self._on_terminal = sys.stdout.isatty()
        self._started = self._drawn = time.monotonic()
        self._line_is_open = False

    def show(self, step: int, loss: float, max_vio: float) -> None:
        now = time.monotonic()
        if not self._is_due(step, now):
            return
        self._drawn = now
        filled = "#" * (_WIDTH * step // self._steps)
        left = (now - self._started) / (step - self._first_step) * (self._steps - step)
        line = (
            f"[{filled:.<{_WIDTH}}] {step:>{len(str(self._steps))}}/{self._steps}  "
            f"loss {loss:.3f}  MaxVio {max_vio:.2f}  {left:.0f} s left"
        )
        if self._on_terminal:
            print_rank_0(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="")
            self._line_is_open = True
        else:
            print_rank_0(line)

    def close(self) -> None:
        if self._line_is_open:
            print_rank_0()

    def _is_due(self, step: int, now: float) -> bool:
        if self._on_terminal:
            return step == self._steps or now - self._drawn >= _SECONDS_BETWEEN_DRAWS
        return step * _LINES_IN_A_LOG // self._steps > (step - 1) * _LINES_IN_A_LOG // self._steps
