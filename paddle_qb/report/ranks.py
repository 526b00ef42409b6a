"""The load on expert-parallel ranks, each of which holds a run of consecutive experts."""

import numpy as np

_IMAGINED_DEGREES = (8, 4, 2)


def rank_count(experts: int, expert_parallel: int) -> int | None:
    """A run without expert parallelism is shown as it would fare with it, where that divides."""
    if expert_parallel > 1:
        return expert_parallel if experts % expert_parallel == 0 else None
    fitting = (each for each in _IMAGINED_DEGREES if experts % each == 0 and each < experts)
    return next(fitting, None)


def rank_shares(load: np.ndarray, ranks: int) -> np.ndarray:
    """[..., E] loads as [..., ranks] multiples of the mean rank's load."""
    by_rank = load.reshape(*load.shape[:-1], ranks, -1).sum(axis=-1, dtype=np.float64)
    return by_rank / by_rank.mean(axis=-1, keepdims=True)
