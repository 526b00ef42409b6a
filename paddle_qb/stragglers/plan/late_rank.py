"""The schedule of an all-reduce around a late rank (StragglAR, arXiv 2505.23523).

Of n ranks the last is late, and the tensor is cut into n - 1 chunks. While they wait, the others
reduce-scatter: rank c ends with their sum of chunk c. In round c after the arrival it swaps that
chunk with the late rank, so both hold the full sum, while all other ranks pass finished chunks on.
In a round each rank sends one chunk at most, and receives one at most.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

NOBODY = -1


class Round(NamedTuple):
    """One round's transfers. Each field has shape [ranks], indexed by the receiving rank."""

    source: np.ndarray
    chunk: np.ndarray
    adds: np.ndarray
    """True: add the chunk to the rank's own, after the rank has sent. False: replace it."""

    @classmethod
    def idle(cls, ranks: int) -> "Round":
        return cls(np.full(ranks, NOBODY), np.full(ranks, NOBODY), np.zeros(ranks, bool))


def before_arrival(ranks: int) -> Iterator[Round]:
    """A ring's reduce-scatter among all but the last rank."""
    late = ranks - 1
    punctual = np.arange(late)
    for hops in range(1, late):
        round_ = Round.idle(ranks)
        round_.source[:late] = (punctual - 1) % late
        round_.chunk[:late] = (punctual - 1 - hops) % late
        round_.adds[:late] = True
        yield round_


def after_arrival(ranks: int) -> Iterator[Round]:
    """The swaps with the late rank, and the spreading of their results."""
    late = ranks - 1
    spread = _Spread(ranks)
    for now in count():
        if now >= late and not spread.unfinished:
            return
        swapping = [now, late] if now < late else []
        round_ = spread.pass_on(now, busy=swapping)
        if swapping:
            round_.source[swapping] = late, now
            round_.chunk[swapping] = now
            round_.adds[swapping] = True
            spread.begin(now, holders=swapping)
        yield round_


@cache
def rounds_after_arrival(ranks: int) -> int:
    """The number of rounds. Each sends 1 / (ranks - 1) of the tensor over one link."""
    return sum(1 for _ in after_arrival(ranks))


def turns(source: np.ndarray) -> np.ndarray:
    """For blocking sends: in which turn of its round each transfer goes. Both are [rounds, ranks].

    No rank has two transfers in one turn, so ranks that go turn by turn cannot deadlock. If two
    transfers meet at a rank, the one to an even rank goes first, so an even ring takes two turns.
    """
    ranks = source.shape[1]
    turn = np.full(source.shape, NOBODY)
    round_, receiver = (source != NOBODY).nonzero()
    for now in count():
        if not len(round_):
            break
        sender, place = source[round_, receiver], receiver + ranks * (receiver % 2)
        as_sender, as_receiver = np.full((2, *source.shape), 2 * ranks)
        as_sender[round_, sender] = as_receiver[round_, receiver] = place
        goes = (place < as_sender[round_, receiver]) & (place < as_receiver[round_, sender])
        turn[round_[goes], receiver[goes]] = now
        round_, receiver = round_[~goes], receiver[~goes]
    return turn


class _Spread:
    """Who holds which fully summed chunk. Ideally a chunk's holders double in every round."""

    def __init__(self, ranks: int) -> None:
        self.unfinished: dict[int, np.ndarray] = {}
        """For each chunk that some rank lacks, oldest first: whether each rank holds it."""
        self._ranks = ranks
        self._doublings = (ranks - 1).bit_length()
        self._newest = np.full(ranks, NOBODY)

    def begin(self, chunk: int, holders: list[int]) -> None:
        self.unfinished[chunk] = np.zeros(self._ranks, bool)
        self._give(chunk, np.array(holders))

    def pass_on(self, now: int, busy: list[int]) -> Round:
        """Plan one round. The newest chunk is the rarest, so it gets the links first."""
        round_ = Round.idle(self._ranks)
        may_send, may_receive = np.ones((2, self._ranks), bool)
        may_send[busy] = may_receive[busy] = False
        for chunk, holds in reversed(list(self.unfinished.items())):
            senders, lacking = (holds & may_send).nonzero()[0], (may_receive & ~holds).nonzero()[0]
            if len(senders) and len(lacking):
                receivers = self._best_first(lacking, chunk, now)[: len(senders)]
                senders = senders[: len(receivers)]
                may_send[senders] = may_receive[receivers] = False
                round_.source[receivers], round_.chunk[receivers] = senders, chunk
                self._give(chunk, receivers)
        return round_

    def _best_first(self, lacking: np.ndarray, chunk: int, now: int) -> np.ndarray:
        """Prefer the ranks that have nothing new to pass on, and whose own swap is not due soon."""
        swaps_soon = (now < lacking) & (lacking < chunk + self._doublings)
        return lacking[np.lexsort((self._newest[lacking], swaps_soon))]

    def _give(self, chunk: int, ranks: np.ndarray) -> None:
        self._newest[ranks] = np.maximum(self._newest[ranks], chunk)
        self.unfinished[chunk][ranks] = True
        if self.unfinished[chunk].all():
            del self.unfinished[chunk]
