"""Runs a case through a library that works on host memory: the CPU's, or CUDA's emulated."""

import numpy as np

from paddle_qb.kernels.abi import RouteArgs
from tests.support.reference import Routed


def blank_outputs(case):
    r = case.routing
    return Routed(
        indices=np.full((case.tokens, r.top_k), -1, np.int64),
        histogram=np.zeros((r.num_experts, r.num_bins), np.int32),
        load=np.zeros(r.num_experts, np.int32),
        bad_rows=np.zeros(1, np.int32),
    )


def route_case(library, case, *, into=None, **fields):
    """The outputs, which are added to those of `into`. `fields` override the ABI's arguments."""
    outputs = into or blank_outputs(case)
    arrays = vars(case.inputs()) | outputs._asdict()
    addresses = {name: array.ctypes.data for name, array in arrays.items() if array is not None}
    args = RouteArgs.of(case.routing, case.dtype, tokens=case.tokens, threads=1, **addresses)
    for name, value in fields.items():
        setattr(args, name, value)
    workspace = np.full(library.workspace_bytes(args), 0xA5, np.uint8)
    args.workspace = workspace.ctypes.data
    library.route(args)
    return outputs
