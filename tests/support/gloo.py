"""`python -m tests.support.gloo SCRIPT...` (or `-m MODULE...`) runs it with the gloo patches."""

import runpy
import sys
from pathlib import Path

from examples.stand_ins.gloo import patch


def avoid_missing_collectives(strategy):
    """Set a fleet.DistributedStrategy to use only what gloo has."""
    strategy.hybrid_configs["mp_configs"].need_broadcast_data = False
    strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
    strategy.pipeline_configs = {"enable_partial_send_recv": False}


if __name__ == "__main__":
    patch()
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")
