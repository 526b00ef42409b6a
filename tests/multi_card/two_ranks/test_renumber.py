"""A flex checkpoint that two ranks saved, in each way that they can share a tensor."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import ModelRecord
from tests.support.checkpoints import restored, shuffled

PLACEMENT = shuffled(1, model=ModelRecord({}, "qwen3_moe"))


def this_ranks_state(order):
    """By folder, with the experts in this order."""
    rng, rank = np.random.default_rng(0), dist.get_rank()
    gate, stack = (rng.standard_normal(shape, "f4")[order] for shape in [(8, 6), (8, 6, 4)])

    def share(key, whole, axis=None, values=None):
        box = whole if axis is None else np.split(whole, 2, axis)[rank]
        corner = tuple(rank * box.shape[each] * (each == axis) for each in range(whole.ndim))
        local = paddle.to_tensor(box if values is None else box.ravel()[values])
        flat = values is not None
        return {key: dist.ShardedWeight(key, local, box.shape, whole.shape, corner, flat, values)}

    weights = share("mlp.gate.weight", gate)
    weights |= share("mlp.grouped_gemm_experts.weight1", stack.reshape(48, 4), axis=0)  # EP
    weights |= share("mlp.grouped_gemm_experts.weight2", stack, axis=2)  # TP
    # Sharding cuts the flattened states anywhere.
    states = share("mlp.gate.weight.moment1_0", gate, values=[slice(0, 13), slice(13, 48)][rank])
    cut = [slice(0, 50), slice(50, 192)][rank]
    states |= share("mlp.grouped_gemm_experts.weight2.moment1_0", stack, values=cut)
    masters = {}
    for expert in range(8):
        if expert // 4 == rank:
            weights |= share(f"mlp.experts.{expert}.weight", stack[expert])
        cut = [slice(0, 1 + expert), slice(1 + expert, 24)][rank]
        masters |= share(f"mlp.experts.{expert}.weight.w_0", stack[expert], values=cut)
    return {"model_state": weights, "optimizer_state": states, "master_weight": masters}


@pytest.mark.parametrize("save_replicas", [False, True])
def test_it_becomes_what_the_ranks_would_have_saved(save_replicas, shared_folder):
    source, placed, expected, back = (shared_folder / name for name in "abcd")
    for folder, order in (source, np.arange(8)), (expected, PLACEMENT.slots[0]):
        for name, state in this_ranks_state(order).items():
            dist.save_state_dict(state, str(folder / name), save_replicas=save_replicas)
    dist.barrier()
    if dist.get_rank() == 0:
        renumber(source, placed, PLACEMENT)
        renumber(placed, back, Numbering())
        assert restored(back) == restored(source)
        files = [file.relative_to(expected) for file in expected.rglob("*.distcp")]
        assert len(files) == 6
        for file in files:
            found, wanted = (
                paddle.load(str(f / file), return_numpy=True) for f in (placed, expected)
            )
            np.testing.assert_equal(found, wanted)
