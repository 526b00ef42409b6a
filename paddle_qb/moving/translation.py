"""Turns the gate's choice of experts into a choice of slots, on the device."""

from __future__ import annotations

import numpy as np
import paddle


class Translation:
    """While every expert is in its own slot, it launches nothing."""

    def __init__(self) -> None:
        self.is_needed = False
        self._tables: dict[paddle.dtype, paddle.Tensor] = {}
        self._experts: paddle.Tensor | None = None

    def follow(self, slots: np.ndarray) -> None:
        """`slots` holds the expert in each slot."""
        self.is_needed = bool((slots != np.arange(len(slots))).any())
        self._experts = paddle.to_tensor(slots)
        # Padding has the index -1, which selects the -1 at the end of the table.
        slot_of = np.append(np.argsort(slots), -1)
        self._tables = {x: paddle.to_tensor(slot_of, x) for x in (paddle.int32, paddle.int64)}

    def of_ids(self, ids: paddle.Tensor) -> paddle.Tensor:
        """`[tokens, k]`"""
        if not ids.size:
            return ids
        return self._tables[ids.dtype].index_select(ids.flatten()).reshape(ids.shape)

    def of_columns(self, by_expert: paddle.Tensor) -> paddle.Tensor:
        """`[..., experts]` -> `[..., slots]`"""
        return by_expert.index_select(self._experts, -1)

    def by_expert(self, by_slot: paddle.Tensor) -> paddle.Tensor:
        """`[slots]` -> `[experts]`"""
        return by_slot.index_select(self._tables[paddle.int64][:-1])
