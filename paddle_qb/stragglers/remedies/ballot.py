"""Checks that ranks make the same call, through the job's store and with no collective.

A collective would wait for the late rank. The store lets a rank wait for only some of the others.
"""

import time
import zlib
from collections import defaultdict
from collections.abc import Sequence

import paddle.distributed as dist

from paddle_qb._compat import job_store
from paddle_qb.log import name_ranks

# A vote is one number: the call, then the late rank, then a checksum of the tensor's description.
_CALLS, _RANKS, _CHECKSUMS = 1 << 8, 1 << 22, 1 << 32
_REFUSED = _RANKS - 1
_LONGEST_POLL = 0.002
_SECONDS_TO_GIVE_UP = 1800.0  # as NCCL does

# By group: this rank's calls so far, and its votes in the last even and odd call.
_calls: dict[tuple[int, ...], int] = defaultdict(int)
_posted: dict[str, int] = defaultdict(int)


class Ballot:
    """One call's votes. Creating a ballot posts this rank's vote.

    A rank reads every vote before it ends a call, so no rank gets two calls ahead. Two keys for
    each rank are therefore enough for the whole job.
    """

    def __init__(self, members: Sequence[int], late_rank: int, tensor: str) -> None:
        self._members, self._store = tuple(members), job_store()
        _calls[self._members] += 1
        call = _calls[self._members]
        self._call = call % (_CALLS - 1) + 1  # A key that was never written reads as 0.
        self._prefix = f"paddle_qb/late/{zlib.crc32(repr(self._members).encode())}/{call % 2}"
        checksum = zlib.crc32(tensor.encode())
        self._own = (self._call * _RANKS + late_rank) * _CHECKSUMS + checksum
        self._votes = {dist.get_rank(): self._own}
        self._tensor = tensor
        key = f"{self._prefix}/{dist.get_rank()}"
        self._store.add(key, self._own - _posted[key])
        _posted[key] = self._own

    @classmethod
    def refusing(cls, members: Sequence[int]) -> "Ballot":
        """The vote of a rank whose own arguments are bad, so that the others do not wait for it."""
        return cls(members, _REFUSED, "")

    def agrees(self, ranks: Sequence[int]) -> bool:
        """Whether these ranks voted as this one did. It waits for their votes."""
        return all(self._vote_of(rank) == self._own for rank in ranks)

    def agreed_without_me(self) -> list[int]:
        """The other members, if they all voted the same and named this rank as the late one."""
        rank = dist.get_rank()
        others = [member for member in self._members if member != rank]
        votes = set(map(self._vote_of, others))
        return others if len(votes) == 1 and _late_rank(votes.pop()) == rank else []

    def require_agreement(self) -> None:
        votes = {rank: self._vote_of(rank) for rank in self._members}
        named = defaultdict(list)
        for rank, vote in votes.items():
            named[_late_rank(vote)].append(rank)
        if refused := named.get(_REFUSED):
            raise ValueError(f"all_reduce_around refused its arguments on {name_ranks(refused)}")
        if len(named) > 1:
            choices = "; ".join(f"{late} on {name_ranks(ranks)}" for late, ranks in named.items())
            raise ValueError(f"late_rank must be the same on every rank, but it is {choices}")
        if others := [rank for rank, vote in votes.items() if vote != self._own]:
            raise ValueError(
                f"the tensor must have the same size and dtype on every rank, but it has "
                f"{self._tensor} here, unlike on {name_ranks(others)}"
            )

    def _vote_of(self, rank: int) -> int:
        began = time.monotonic()
        while rank not in self._votes:
            vote = self._store.add(f"{self._prefix}/{rank}", 0)  # `get` would block.
            if vote // (_RANKS * _CHECKSUMS) == self._call:
                self._votes[rank] = vote
            elif (waited := time.monotonic() - began) > _SECONDS_TO_GIVE_UP:
                raise TimeoutError(
                    f"rank {rank} has not called all_reduce_around in {waited:.0f} s"
                )
            else:
                time.sleep(min(waited / 10, _LONGEST_POLL))
        return self._votes[rank]


def _late_rank(vote: int) -> int:
    return vote // _CHECKSUMS % _RANKS
