"""The collectives that Paddle's CPU build lacks, made of those that it has."""

import pickle
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist

_FINISHED = SimpleNamespace(wait=lambda: None)


def exchange(parts, group):
    """Send `parts[r]` to the group's rank r, and return what each rank sent to this one.

    In each round every rank meets one other. Gloo's send and recv time out in a group of more
    than two ranks unless all of them make the same number of calls.
    """
    if group.nranks & (group.nranks - 1):
        raise ValueError(f"this all-to-all needs 2, 4, 8, ... ranks, not {group.nranks}")
    # As bytes, since gloo sends neither bfloat16 nor an empty tensor.
    messages, sizes = [pickle.dumps(part) for part in parts], []
    dist.all_gather(sizes, paddle.to_tensor([len(each) for each in messages]), group)
    for peer in (group.rank ^ distance for distance in range(1, group.nranks)):
        messages[peer] = _swap(messages[peer], sizes[peer].tolist()[group.rank], peer, group)
    return [pickle.loads(each) for each in messages]


def _swap(message, size, peer, group):
    received = paddle.empty([size], paddle.uint8)
    calls = [(dist.send, paddle.to_tensor(np.frombuffer(message, np.uint8))), (dist.recv, received)]
    for call, tensor in calls if group.rank < peer else reversed(calls):
        call(tensor, group.ranks[peer], group=group)
    return received.numpy()


@paddle.no_grad()
def alltoall_single(out, tensor, in_split_sizes=None, out_split_sizes=None, group=None, **_):
    group = group or dist.get_group()
    cuts = group.nranks if in_split_sizes is None else np.cumsum(in_split_sizes)[:-1]
    parts = exchange(np.split(tensor.numpy(), cuts), group)
    sizes = [len(part) for part in parts]
    expected = out_split_sizes or [out.shape[0] // group.nranks] * group.nranks
    if sizes != list(expected):
        raise ValueError(f"all-to-all expected {expected} rows from the ranks, but got {sizes}")
    if out.size:
        rows = np.concatenate(parts).reshape(out.shape)
        out.copy_(paddle.to_tensor(rows), False)
    return _FINISHED


def stream_alltoall_single(out, tensor, out_split_sizes, in_split_sizes, group, **_):
    return alltoall_single(out, tensor, list(in_split_sizes), list(out_split_sizes), group)


def stream_all_gather(
    out, tensor, group=None, sync_op=True, use_calc_stream=False, *, real=dist.stream.all_gather
):
    """Gloo has no stream to run it on."""
    real(out, tensor, group)
    return _FINISHED


@paddle.no_grad()
def reduce_scatter(out, tensor, op=dist.ReduceOp.SUM, group=None, **_):
    group = group or dist.get_group()
    total = tensor.clone()
    if group.nranks > 1:
        dist.all_reduce(total, op=op, group=group)
    # `out` may be a view of the optimizer's flat buffer, so it is written in place.
    out.copy_(total.reshape([group.nranks, *out.shape])[max(group.rank, 0)], False)
    return _FINISHED


def c_concat(tensor, rank, nranks, ring_id, *_):
    """Tensor parallelism joins its ranks' slices of the last axis with this operator."""
    return _Concat.apply(tensor, ring_id)


class _Concat(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, tensor, ring_id):
        group, slices = dist.get_group(ring_id), []
        ctx.rank, ctx.ranks = group.rank, group.nranks
        dist.all_gather(slices, tensor.contiguous(), group)
        return paddle.concat(slices, axis=-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.split(ctx.ranks, axis=-1)[ctx.rank]
