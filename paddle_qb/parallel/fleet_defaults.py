"""The context-parallel (CP) group, size and rank, as fleet has set them up."""

from paddle.distributed.communication.group import Group

from paddle_qb._arguments import is_integer
from paddle_qb.parallel.groups import axis_group


def cp_group() -> Group | None:
    """Fleet's CP group, or None.

    It exists only in the expert-parallel topology, with CP above 1.
    """
    return axis_group("cp")


def cp_size_and_rank(size: int | None, rank: int | None) -> tuple[int, int]:
    """Check the CP size and rank. A value that is None is taken from fleet."""
    group = cp_group()
    if size is None:
        if axis_group("sep"):
            raise ValueError(
                "fleet's sep axis splits sequences in a way of the model's choosing: "
                "pass cp_size, cp_rank and layout"
            )
        size = group.nranks if group else 1
    if not is_integer(size) or size < 1:
        raise ValueError(f"cp_size must be a positive integer, not {size!r}")
    if rank is None and size == 1:
        rank = 0
    if rank is None:
        if group is None or group.nranks != size:
            raise ValueError(f"fleet has no context-parallel group of {size}: pass cp_rank")
        rank = group.rank
    if not is_integer(rank) or not 0 <= rank < size:
        raise ValueError(f"cp_rank must be from 0 to {size - 1} with cp_size={size}, not {rank!r}")
    return int(size), int(rank)
