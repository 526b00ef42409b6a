"""The collectives that Paddle's CPU build lacks, made of those that it has."""

from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist

_FINISHED = SimpleNamespace(wait=lambda: None)


def exchange(parts, group):
    """Send `parts[r]` to the group's rank r, and return what each rank sent to this one.

    Every rank receives all parts and keeps its own. That wastes bandwidth, but gloo's send and
    recv time out in a group of more than two ranks unless all of them make the same calls.
    """
    parts_by_sender = []
    dist.all_gather_object(parts_by_sender, list(parts), group)
    return [sent[group.rank] for sent in parts_by_sender]


@paddle.no_grad()
def alltoall_single(out, tensor, in_split_sizes=None, out_split_sizes=None, group=None, **_):
    """In each round every rank meets one other, so all make the same number of calls."""
    group = group or dist.get_group()
    if group.nranks & (group.nranks - 1):
        raise ValueError(f"this all-to-all needs 2, 4, 8, ... ranks, not {group.nranks}")
    cuts = group.nranks if in_split_sizes is None else np.cumsum(in_split_sizes)[:-1]
    parts = np.split(tensor.numpy(), cuts)
    sizes = exchange(map(len, parts), group)
    expected = out_split_sizes or [out.shape[0] // group.nranks] * group.nranks
    if sizes != list(expected):
        raise ValueError(f"all-to-all expected {expected} rows from the ranks, but got {sizes}")
    for peer in (group.rank ^ distance for distance in range(1, group.nranks)):
        parts[peer] = _swap(parts[peer], (sizes[peer], *out.shape[1:]), peer, group)
    if out.size:
        out.copy_(paddle.to_tensor(np.concatenate(parts)), False)
    return _FINISHED


def _swap(part, shape, peer, group):
    """As bytes, and one more, since gloo sends neither bfloat16 nor an empty tensor."""
    sent = paddle.to_tensor(np.append(part.ravel().view(np.uint8), np.uint8(0)))
    received = paddle.empty([int(np.prod(shape)) * part.itemsize + 1], paddle.uint8)
    calls = [(dist.send, sent), (dist.recv, received)]
    for call, message in calls if group.rank < peer else reversed(calls):
        call(message, group.ranks[peer], group=group)
    return received.numpy()[:-1].view(part.dtype).reshape(shape)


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
