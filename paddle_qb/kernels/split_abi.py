"""The ctypes bindings of csrc/qb_split.h. Nothing here needs Paddle."""

import ctypes
from itertools import accumulate, chain

import numpy as np

from paddle_qb.kernels.abi import Library
from paddle_qb.kernels.split_network import EMPTY, Network

MOST_CHOICES = 2**31 - 1


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class NetworkArgs(ctypes.Structure):
    """QbNetwork. Pointers are set as integer addresses, and None is null."""

    _fields_ = (
        ("words", ctypes.c_void_p),
        *_fields(ctypes.c_int32, "experts ranks width node_size copied branches holders arcs"),
    )

    @classmethod
    def of(cls, network: Network, address_of_words: int) -> "NetworkArgs":
        table = network.experts, network.ranks, network.width, network.node_size
        copied, holders = len(network.copied), len(network.holders)
        arcs = sum(map(len, network.arcs))
        return cls(address_of_words, *table, copied, network.branches, holders, arcs)


class SplitArgs(ctypes.Structure):
    _fields_ = (
        ("network", NetworkArgs),
        *_fields(ctypes.c_void_p, "ids own_counts counts slots workspace stream"),
        ("choices", ctypes.c_int64),
        *_fields(ctypes.c_int32, "rank index_bytes device"),
    )


class PeaksArgs(ctypes.Structure):
    _fields_ = (
        ("network", NetworkArgs),
        *_fields(ctypes.c_void_p, "loads peaks workspace"),
        ("micro_batches", ctypes.c_int64),
    )


def words_of(network: Network) -> np.ndarray:
    """QbNetwork's `words`."""
    targets, by_slot = network.owners.copy(), np.argsort(network.owners)
    targets[network.copied] = ~np.arange(len(network.copied))
    rest = [
        *(*network.copied, *network.first_branch, *network.first_holder, *network.holders),
        *accumulate(map(len, network.arcs), initial=0),
        *chain.from_iterable(chain.from_iterable(network.arcs)),
    ]
    alone = np.where(targets[by_slot] < 0, EMPTY, by_slot)
    return np.concatenate([targets, alone, rest]).astype(np.int32)


def workspace_words(library: Library, network: NetworkArgs) -> int:
    return library.value("qb_split_workspace_words", network)
