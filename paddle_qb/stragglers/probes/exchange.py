"""The collectives of a gather. On one rank they do nothing."""

import pickle
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist


def gather_arrays(mine: np.ndarray) -> np.ndarray:
    """[...] -> [ranks, ...]."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return mine[None]
    everyone = paddle.empty([ranks * mine.size], mine.dtype)
    dist.stream.all_gather(everyone, paddle.to_tensor(mine.ravel()))
    return everyone.numpy().reshape(ranks, *mine.shape)


def gather_objects(mine: Any) -> list[Any]:
    if dist.get_world_size() == 1:
        return [mine]
    everyone: list[Any] = []
    dist.all_gather_object(everyone, mine)
    return everyone


def from_rank_0(number: int, news: Any) -> tuple[int, Any]:
    """Rank 0's arguments, on every rank. It takes one small broadcast if `news` is None."""
    if dist.get_world_size() == 1:
        return number, news
    pickled = b"" if news is None else pickle.dumps(news)
    number, size = _broadcast(np.array([number, len(pickled)], np.int64)).tolist()
    if not size:
        return number, None
    padded = np.frombuffer(pickled.ljust(size, b"\0"), np.uint8)
    return number, pickle.loads(_broadcast(padded).tobytes())


def _broadcast(values: np.ndarray) -> np.ndarray:
    tensor = paddle.to_tensor(values)
    dist.broadcast(tensor, src=0)
    return tensor.numpy()
