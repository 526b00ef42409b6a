"""The pipeline model: which operations of a step wait for which, and so when each one ends.

What-if replay feeds it traced operations, and the planners feed it planned ones. It follows
"Understanding Stragglers in Large Model Training Using What-if Analysis" (OSDI 2025).
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import NamedTuple

import numpy as np


class StepGraph:
    """Operations 0..N-1, in sync groups: a send with its receive, a collective, or a single pass.

    A group starts when every operation that its members wait for has ended. Each member then takes
    its own duration.
    """

    def __init__(self, waits_for: Sequence[Sequence[int]], sync_groups: Sequence[Sequence[int]]):
        self.size, self.sync_groups = len(waits_for), sync_groups
        group_of = {op: group for group, members in enumerate(sync_groups) for op in members}
        self._awaited = [[other for op in ops for other in waits_for[op]] for ops in sync_groups]
        sorter = TopologicalSorter(
            {group: map(group_of.__getitem__, ops) for group, ops in enumerate(self._awaited)}
        )
        try:
            sorter.prepare()
        except CycleError:
            raise CycleError("the operations wait for one another in a circle") from None
        self._levels = []  # groups that do not wait for one another
        while ready := sorter.get_ready():
            self._levels.append(ready)
            sorter.done(*ready)

    def ends(self, durations: Sequence[float]) -> list[float]:
        """When each operation ends. For one scenario this is quicker than `step_times`."""
        ends = [0.0] * self.size
        for group in chain.from_iterable(self._levels):
            start = max([ends[other] for other in self._awaited[group]], default=0.0)
            for op in self.sync_groups[group]:
                ends[op] = start + durations[op]
        return ends

    def step_times(self, durations: np.ndarray) -> np.ndarray:
        """durations [operations, scenarios] -> the length of the step [scenarios]."""
        ends = np.zeros((self.size + 1, durations.shape[1]))  # the last row is the step's start
        for awaited, offsets, operations, group in self._arrays:
            starts = np.maximum.reduceat(ends[awaited], offsets)
            ends[operations] = starts[group] + durations[operations]
        return ends.max(axis=0)

    @cached_property
    def _arrays(self) -> list[tuple[np.ndarray, ...]]:
        """For each level: the awaited ops, each group's offset in them, its ops, their groups."""
        arrays: list[tuple[np.ndarray, ...]] = []
        for level in self._levels:
            awaited = [self._awaited[group] or [self.size] for group in level]
            members = [self.sync_groups[group] for group in level]
            offsets = np.cumsum([0, *map(len, awaited[:-1])])
            groups = np.repeat(np.arange(len(level)), [len(ops) for ops in members])
            arrays.append((np.concatenate(awaited), offsets, np.concatenate(members), groups))
        return arrays


class Kind(IntEnum):
    """What an operation does, in the order in which a worker first meets each."""

    ALL_GATHER = 0
    FORWARD_RECV = 1
    FORWARD = 2
    FORWARD_SEND = 3
    BACKWARD_RECV = 4
    BACKWARD = 5
    BACKWARD_SEND = 6
    GC = 7
    NORM_ALL_REDUCE = 8
    EMBEDDING_ALL_REDUCE = 9
    REDUCE_SCATTER = 10
    GRADIENT_ALL_REDUCE = 11
    CLIP = 12
    OPTIMIZER = 13


class Operation(NamedTuple):
    kind: Kind
    stage: int
    replica: int = 0
    chunk: int = 0  # of an interleaved pipeline, counted within the stage


class Direction(NamedTuple):
    recv: Kind
    compute: Kind
    send: Kind
    hop: int  # from the sender's stage to the receiver's


FORWARDS = Direction(Kind.FORWARD_RECV, Kind.FORWARD, Kind.FORWARD_SEND, +1)
BACKWARDS = Direction(Kind.BACKWARD_RECV, Kind.BACKWARD, Kind.BACKWARD_SEND, -1)
PASSES = (Kind.FORWARD, Kind.BACKWARD)
TRANSFERS = (Kind.FORWARD_RECV, Kind.FORWARD_SEND, Kind.BACKWARD_RECV, Kind.BACKWARD_SEND)
GRADIENT_SYNC = (Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.GRADIENT_ALL_REDUCE)

_DP_STREAM = (Kind.ALL_GATHER, Kind.REDUCE_SCATTER)
_AFTER_BACKWARD = frozenset(kind for kind in Kind if kind > Kind.GC) - {Kind.REDUCE_SCATTER}
_RECEIVED_BY = {way.send: way for way in (FORWARDS, BACKWARDS)}

_Edges = Iterator[tuple[int, int]]  # (an operation, one that it waits for)


def step_graph(operations: Sequence[Operation], *, blocking: bool = False) -> StepGraph:
    """The graph of one step, whose operations are listed in the order each worker issues them.

    A worker has a compute stream, a DP stream and one for each of the four kinds of
    transfer. With `blocking`, the transfers take their turn on the compute stream instead.
    """
    stages = 1 + max(operation.stage for operation in operations)
    parts = stages * (1 + max(operation.chunk for operation in operations))
    workers: dict[tuple[int, int], dict[int, Operation]] = defaultdict(dict)
    for index, operation in enumerate(operations):
        workers[operation.replica, operation.stage][index] = operation

    waits_for: list[list[int]] = [[] for _ in operations]
    for worker in workers.values():
        for edges in (
            _stream_order(worker, blocking),
            _transfer_order(worker, FORWARDS, stages, parts),
            _transfer_order(worker, BACKWARDS, stages, parts),
            _gradient_sync_order(worker),
        ):
            for waiter, awaited in edges:
                waits_for[waiter].append(awaited)
    return StepGraph(waits_for, _sync_groups(operations, stages))


def link_of(operation: Operation) -> int:
    """The link that a transfer crosses: link s joins stages s and s + 1."""
    return operation.stage - (operation.kind in (Kind.FORWARD_RECV, Kind.BACKWARD_SEND))


def _stream_order(worker: dict[int, Operation], blocking: bool) -> _Edges:
    last: dict[Kind, int] = {}
    for index, operation in worker.items():
        if operation.kind in _DP_STREAM:
            stream = Kind.ALL_GATHER
        elif operation.kind in TRANSFERS and not blocking:
            stream = operation.kind
        else:
            stream = Kind.FORWARD
        if stream in last:
            yield index, last[stream]
        last[stream] = index


def _transfer_order(
    worker: dict[int, Operation], way: Direction, stages: int, parts: int
) -> _Edges:
    """A receive precedes its pass, and a pass its send, except at the model's two ends."""
    passes = {i: op.stage + op.chunk * stages for i, op in worker.items() if op.kind is way.compute}
    for kind, peer in ((way.recv, -way.hop), (way.send, way.hop)):
        transfers = [index for index, operation in worker.items() if operation.kind is kind]
        linked = [index for index, part in passes.items() if 0 <= part + peer < parts]
        if len(transfers) != len(linked):
            where = next(iter(worker.values()))
            raise ValueError(
                f"stage {where.stage} of replica {where.replica} needs {len(linked)} "
                f"{kind.name.lower().replace('_', '-')} operations but has {len(transfers)}"
            )
        pair = (linked, transfers) if kind is way.recv else (transfers, linked)
        yield from zip(*pair, strict=True)


def _gradient_sync_order(worker: dict[int, Operation]) -> _Edges:
    """Ties the DP stream to the compute stream."""
    last: dict[tuple[Kind, int], int] = {}
    closing = scattered = None
    for index, (kind, _, _, chunk) in worker.items():
        awaited: list[int | None] = []
        if kind is Kind.FORWARD and (Kind.FORWARD, chunk) not in last:
            awaited = [last.get((Kind.ALL_GATHER, chunk))]
        elif kind is Kind.REDUCE_SCATTER:
            awaited, scattered = [last.get((Kind.BACKWARD, chunk)), closing], index
        elif kind in _AFTER_BACKWARD:
            awaited, closing = [scattered], index
        elif kind is Kind.GC:
            closing = index
        yield from ((index, other) for other in awaited if other is not None)
        last[kind, chunk] = index


def _sync_groups(operations: Sequence[Operation], stages: int) -> list[list[int]]:
    """The n-th operation of a kind on one worker syncs with the n-th on each of its peers."""
    issued: dict[tuple[Kind, int, int], int] = defaultdict(int)
    sync_groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (kind, stage, replica, _) in enumerate(operations):
        place: Hashable = (kind, stage, replica)
        issued[kind, stage, replica] += 1
        if way := _RECEIVED_BY.get(kind):
            place = (way.recv, (stage + way.hop) % stages, replica)
        elif kind in GRADIENT_SYNC:
            place = (kind, stage)
        elif kind is Kind.EMBEDDING_ALL_REDUCE:
            place = (kind, replica)
        elif kind is Kind.CLIP:
            place = kind
        sync_groups[place, issued[kind, stage, replica]].append(index)
    return list(sync_groups.values())
