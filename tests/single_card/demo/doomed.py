"""A training process that is killed at a chosen point."""

import os
import signal
import sys

from paddle_qb.demo.run_folder import RunFolder
from tests.single_card.demo.tiny import train


def train_until_killed(out, options, printed, part, calls, saves):
    """SIGKILL at the `calls`-th Python call into a file whose path holds `part`.

    Counting begins once `saves` checkpoints are written.
    """

    def count(frame, event, _):
        nonlocal calls, saves
        saves -= event == "return" and frame.f_code is RunFolder.save.__code__
        calls -= saves <= 0 and event == "call" and part in frame.f_code.co_filename
        if not calls:
            os.kill(os.getpid(), signal.SIGKILL)

    with printed.open("w") as sys.stdout:
        sys.setprofile(count)
        os._exit(train(out, *options))
