"""Gives a job its spare slots, and says what they cost."""

from __future__ import annotations

import os
from collections.abc import Sequence

import paddle

from paddle_qb.log import get_logger
from paddle_qb.moving.experts import Experts
from paddle_qb.parallel.objects import from_every_rank


def add_spare_slots(
    experts: Sequence[Experts], spare: int, ranks_per_node: int | None, unfit: Sequence[str]
) -> None:
    """Allocates the slots now, so that a lack of memory ends the job before its first step.

    Args:
        unfit: the classes of this rank's layers that cannot compute with copies.
    """
    size, refusal = spare * sum(each.bytes_of_a_copy for each in experts), None
    try:
        if unfit:
            raise ValueError(
                f"{unfit[0]} cannot compute with copies. PaddleFormers' ModularMoELayer and "
                "MoEFlexTokenLayer can"
            )
        if size > (free := _free_memory()):
            raise ValueError(f"they take {_in_mb(size)} on a rank that has {_in_mb(free)} free")
        for each in experts:
            each.add_spare_slots(spare, ranks_per_node)
    except (ValueError, MemoryError) as error:
        refusal = str(error)
    if refusal := next(filter(None, from_every_rank(refusal)), None):
        raise ValueError(f"paddle_qb cannot add spare slots: {refusal}. Leave out `spare`")
    weights = spare * sum(array.bytes_of_an_expert for each in experts for array in each.weights())
    get_logger().info(
        "The spare slots take %s on each rank of this stage. With all of them in use, a rank "
        "receives %s of weights in each step, and sends %s of gradients back.",
        *map(_in_mb, (size, weights, size - weights)),
    )


def _free_memory() -> int:
    """An upper bound, since activations and the optimizer's state are yet to come."""
    if paddle.get_device().startswith("gpu"):
        cuda = paddle.device.cuda
        return cuda.get_device_properties().total_memory - cuda.memory_allocated()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _in_mb(size: int) -> str:
    return f"{size / 1e6:,.{1 if size >= 1e6 else 3}f} MB"
