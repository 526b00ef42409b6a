"""What the tests of balancing on real ranks share."""

import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_qb as qb
from tests.support import reference
from tests.support.balancing import bias_bytes, state_bytes, step
from tests.support.scores import Gate


def from_every_rank(value):
    values = []
    dist.all_gather_object(values, value)
    return values


@functools.cache
def alone():
    """A group of this rank only. Every rank must ask for it at the same point."""
    return dist.new_group([dist.get_rank()])


@contextmanager
def watched_all_reduces():
    """Yields a list that gains each all-reduce's ranks and dtype. The collectives stay real."""
    calls, real = [], dist.all_reduce

    def watch(tensor, *args, group=None, **options):
        calls.append((list((group or dist.get_group()).ranks), tensor.dtype))
        return real(tensor, *args, group=group, **options)

    with mock.patch.object(dist, "all_reduce", watch):
        yield calls


def assert_two_rounds_over(groups, model):
    with watched_all_reduces() as calls:
        step(model)
    assert calls == [(list(group.ranks), paddle.int64) for group in groups] * 2


def uneven_shards(gate, shards):
    """Scores for each shard, of odd and unequal sizes. The second is empty."""
    return [gate.scores(0 if shard == 1 else 37 + 22 * shard) for shard in range(shards)]


def assert_as_one_process(shards_by_layer, seed=0):
    """Three steps on ranks give the counts and state of one process that sees the whole batch.

    `shards_by_layer` has (this rank's shard, number of shards, sequence_parallel) for each layer.
    Returns the bytes of the biases.
    """
    kinds = [(method, *layer) for layer in shards_by_layer for method in ("margin", "k3")]
    spread, whole = (
        [qb.Balancer(16, 3, method=kind[0], sequence_parallel=kind[3]) for kind in kinds]
        for _ in range(2)
    )
    gate = Gate(16, seed)
    for _ in range(3):
        loads = []
        for part, one, (_, shard, shards, _) in zip(spread, whole, kinds, strict=True):
            pieces = uneven_shards(gate, shards)
            batch = np.concatenate(pieces)
            loads.append(reference.route(batch, one.bias.numpy(), one.routing).load)
            one(paddle.to_tensor(batch))
            for micro_batch in np.array_split(pieces[shard], 2):
                part(paddle.to_tensor(micro_batch))
        stats = step(spread)
        qb.QuantileBalancingCallback(group=alone()).step(whole)
        np.testing.assert_array_equal(stats.load, loads)
        assert stats.updated.all()
        assert list(map(state_bytes, spread)) == list(map(state_bytes, whole))
    return list(map(bias_bytes, spread))
