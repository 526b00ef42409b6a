"""One layer's counts between two optimizer steps, and whether a pass adds to them."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_qb._compat import Place, is_capturing_cuda_graph, to_device
from paddle_qb.balance.backward import in_backward
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing
from paddle_qb.log import warn_once

# A token adds at most one to any counter, so up to here int32 cannot overflow.
MAX_TOKENS = 2**31 - 1
# A step is unlikely to have more. Later calls still count, but get no micro-batch row.
MAX_MICRO_BATCHES = 1024
_FIRST_MICRO_BATCHES = 64


class TokenCounter:
    """Keeps the numbers of calls and tokens in Python, so that no decision waits for the device."""

    # Increases whenever a counter may have been added to a model or removed. Checking it is cheaper
    # than walking the layers.
    changes = 0

    def __init__(self, routing: Routing, *, histogram: bool) -> None:
        # Not buffers: sharding would broadcast one rank's counts to the others.
        self.counts = Counts.zeros(routing, rows=_FIRST_MICRO_BATCHES, histogram=histogram)
        self.tokens = 0
        self.micro_batches = 0  # the rows of `counts.micro_batches` that are in use
        self.last_row: int | None = None  # the row of the last call that counted, if it got one
        self.pauses = 0
        self.has_callback = False
        self._capacity = _FIRST_MICRO_BATCHES
        self._has_left_out_tokens = False
        TokenCounter.changes += 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has no callback yet.

        It is not paused, since no `with` block would end the pause.
        """
        vars(self).update(state, pauses=0, has_callback=False)
        TokenCounter.changes += 1

    def is_counting(self, training: bool) -> bool:
        return training and not self.pauses and not in_backward()

    def admit(self, tokens: int) -> tuple[Counts | None, int | None]:
        """The counts and the micro-batch row for a call to add to. Each is None if it is full."""
        row, self.last_row = self.micro_batches, None
        if not self.has_callback:
            self._remind_of_callback(tokens)
        if self.tokens + tokens > MAX_TOKENS:
            self._has_left_out_tokens = True  # This only matters if the counts are ever read.
            return None, None
        self.tokens += tokens
        # A CUDA graph is replayed without Python, and would put every micro-batch in one row.
        if row == MAX_MICRO_BATCHES or is_capturing_cuda_graph():
            return self.counts, None
        if row == self._capacity:
            self._grow()
        self.micro_batches, self.last_row = row + 1, row
        return self.counts, row

    def clear(self) -> None:
        self.counts.clear()
        self._has_left_out_tokens = False
        self.note_cleared()

    def note_cleared(self) -> None:
        """Call it after the update kernel has cleared the tensors.

        It raises if tokens were lost.
        """
        self.tokens = self.micro_batches = 0
        self.last_row = None
        if self._has_left_out_tokens:
            self._has_left_out_tokens = False
            raise ValueError(
                f"a router was given more than {MAX_TOKENS:,} tokens on this rank since the "
                "callback's last step, which its counts cannot hold: call step(model) more often, "
                "or run the passes that need no counting under paddle_qb.paused(model)"
            )

    def move_to(self, place: Place) -> None:
        moved = (None if each is None else to_device(each, place) for each in self.counts)
        self.counts = Counts(*moved)

    def _grow(self) -> None:
        rows = self.counts.micro_batches
        doubled = paddle.concat([rows, paddle.zeros_like(rows)])
        self.counts, self._capacity = self.counts._replace(micro_batches=doubled), len(doubled)

    def _remind_of_callback(self, tokens: int) -> None:
        if not self.micro_batches:
            TokenCounter.changes += 1  # The router may be old, but newly added to a model.
        is_overdue = self.micro_batches == MAX_MICRO_BATCHES or self.tokens + tokens > MAX_TOKENS
        if is_overdue and self.counts.histogram is not None:  # An observer has no bias to update.
            warn_once(
                "no callback",
                "A router is counting tokens, but its counts have never been read, so its bias "
                "has never been updated. Register a QuantileBalancingCallback, or call its "
                "step(model) after each optimizer step.",
            )
