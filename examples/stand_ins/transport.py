"""Puts a stand-in in the place of each part of the transport that this machine lacks."""

import functools
import importlib
import sys

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper

from examples.stand_ins import collectives, deep_ep, gloo
from examples.tiny_paddleformers import stand_in_for_gpu_packages


@functools.cache
def provide():
    """Call it on every rank, before importing PaddleFormers. Says what will carry the tokens."""
    stand_in_for_gpu_packages()
    operators = importlib.import_module("paddlefleet_ops")
    if gloo.is_in_use():
        _complete_gloo()
    elif operators.is_deep_ep_available():
        return "NCCL and DeepEP"
    if "paddleformers.transformers.fused_a2a" in sys.modules:
        raise RuntimeError("PaddleFormers has looked for DeepEP already: call provide() earlier")
    operators.deep_ep = sys.modules["paddlefleet_ops.deep_ep"] = deep_ep
    operators.is_deep_ep_available = lambda: True
    return f"{'gloo' if gloo.is_in_use() else 'NCCL'}, with a stand-in for DeepEP"


def allow_paddle_without_muon():
    """Paddle 3.3 has no Muon, and PaddleFormers passes the resulting None to isinstance()."""
    from paddleformers.utils import moe_hybrid_parallel_optimizer as module

    module.MuonShardingOptimizer = module.MuonShardingOptimizer or type("NoMuon", (), {})


def _complete_gloo():
    gloo.patch()
    dist.alltoall_single = collectives.alltoall_single
    dist.stream.alltoall_single = collectives.stream_alltoall_single
    dist.stream.all_gather = collectives.stream_all_gather
    dist.reduce_scatter = dist.stream.reduce_scatter = collectives.reduce_scatter
    paddle._C_ops.c_concat = collectives.c_concat
    # The sharding optimizer refuses a CPU here, where it only chooses its buffers' alignment.
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"
