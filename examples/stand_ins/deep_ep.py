"""The part of the DeepEP library that PaddleFormers calls, in NumPy.

A token goes once to each rank that holds any of its experts. Rank r holds the r-th run of experts.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import paddle

from examples.stand_ins.collectives import exchange

_NO_EXPERT = -1
_NEEDS_NO_MEMORY = SimpleNamespace(
    get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0
)


class _Handle(NamedTuple):
    """How one dispatch moved its tokens. Combining and the backward pass follow it."""

    tokens: int
    sent: list[np.ndarray]  # for each rank, the rows that went there
    received: list[int]  # for each rank, how many rows came from it


class Buffer:
    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def get_dispatch_config(num_ranks):
        return _NEEDS_NO_MEMORY

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        ids, ranks = topk_idx.numpy(), self.group.nranks  # [tokens, k]
        if num_experts % ranks or ids.max(initial=0) >= num_experts:
            raise ValueError(f"the ids must be of {num_experts} experts, even on {ranks} ranks")
        owners = ids // (num_experts // ranks)  # negative where a token has no expert
        is_token_in_rank = (owners[..., None] == np.arange(ranks)).any(1)  # [tokens, ranks]
        per_expert = np.bincount(ids[ids != _NO_EXPERT], minlength=num_experts)
        return is_token_in_rank.sum(0), None, per_expert, is_token_in_rank, None

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **layout):
        """The tokens for this rank, with their experts' numbers on this rank and their weights."""
        if handle is not None:
            (rows,), _ = self._send([x], handle.sent)
            return paddle.to_tensor(rows), None, None, None, None, None
        sent = [np.flatnonzero(column) for column in layout["is_token_in_rank"].T]
        (rows, ids, weights), received = self._send([x, topk_idx, topk_weights], sent)
        experts_here = len(layout["num_tokens_per_expert"]) // self.group.nranks
        ids -= self.group.rank * experts_here
        is_here = (ids >= 0) & (ids < experts_here)
        return (
            paddle.to_tensor(rows),
            paddle.to_tensor(np.where(is_here, ids, _NO_EXPERT)),
            paddle.to_tensor(weights * is_here),
            np.bincount(ids[is_here], minlength=experts_here).tolist(),
            _Handle(x.shape[0], sent, received),
            None,
        )

    def combine(self, x, handle, topk_weights=None, **_):
        """Return the rows to the ranks that sent them, and add up each token's."""
        weights = None if topk_weights is None else self._send_back(topk_weights, handle)
        return self._send_back(x, handle), weights, None

    def _send(self, tensors, rows_by_rank):
        """The rows of each tensor that came here, and how many came from each rank."""
        arrays = [tensor.numpy() for tensor in tensors]
        messages = exchange([[each[rows] for each in arrays] for rows in rows_by_rank], self.group)
        joined = [np.concatenate(parts) for parts in zip(*messages, strict=True)]
        return joined, [len(message[0]) for message in messages]

    def _send_back(self, tensor, handle):
        values = tensor.astype("float32").numpy()
        parts = exchange(np.split(values, np.cumsum(handle.received)[:-1]), self.group)
        total = np.zeros([handle.tokens, *values.shape[1:]], values.dtype)
        for rows, part in zip(handle.sent, parts, strict=True):
            total[rows] += part
        return paddle.to_tensor(total).astype(tensor.dtype)
