"""Doing a thing once for the whole job."""

from collections.abc import Callable
from typing import TypeVar

import paddle.distributed as dist

T = TypeVar("T")


def on_rank_0(action: Callable[[], T]) -> T:
    """Every rank gets the result, or the user's error: none is left waiting in a collective."""
    if dist.get_world_size() == 1:
        return action()
    outcome: list = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except (ValueError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    result, failure = outcome
    if failure:
        raise failure
    return result
