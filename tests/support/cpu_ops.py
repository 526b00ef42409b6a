"""Plain versions of the operators that ERNIE 4.5 calls and Paddle's CPU build lacks.

Each replaces one operator, below every line of the model's own code.
"""

import importlib
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.incubate.tensor.manipulation
from paddle.incubate.nn import functional as fused


def provide():
    for operator in _OPERATORS:
        setattr(paddle._C_ops, operator.__name__, operator)
    paddle._C_ops.cal_aux_loss = _beside(fused.cal_aux_loss).math_cal_aux_loss
    paddle.base.core.AsyncLoad = lambda: SimpleNamespace(offload=None)
    paddle.incubate.tensor.manipulation._load_reload_impl = _offload


def _beside(function):
    return importlib.import_module(function.__module__)


def _offload(tensor, _copy):
    """The tensor is on the CPU already, so there is nothing to wait for."""
    return tensor.detach(), SimpleNamespace(cpu_wait=lambda: None)


def int_bincount(values, low, high, dtype):
    return paddle.bincount(values.flatten(), minlength=high)[low:high].astype(dtype)


def expand_modality_expert_id(ids, per_rank, group_size, modality, is_grouped):
    """Each rank numbers its text experts, then its vision experts."""
    ids = ids.detach()
    if is_grouped:
        ids = ids + paddle.arange(ids.shape[-1]) * group_size
    return ids + (ids // per_rank + modality) * per_rank if per_rank > 0 else ids


def dispatch(x, weights, ids, capacity, experts, use_pad, first=0, end=np.inf):
    """Gives each choice a row of its expert, in the tokens' order, until the expert is full."""
    ids = ids.numpy()
    chosen = ids.reshape(-1, 1) == np.arange(experts)
    place = (chosen.cumsum(0) - 1)[chosen].reshape(ids.shape)
    is_here = (first <= np.arange(experts)) & (np.arange(experts) < end)
    is_kept = (place < capacity) & is_here[ids]
    wanted = chosen.sum(0)
    sizes = (capacity if use_pad else wanted.clip(max=capacity)) * is_here
    row = np.where(is_kept, (sizes.cumsum() - sizes)[ids] + place, 0)
    token = np.full(sizes.sum(), -1)
    token[row[is_kept]] = is_kept.nonzero()[0]
    rows = paddle.concat([paddle.zeros_like(x[:1]), x]).gather(paddle.to_tensor(token + 1))
    weights = weights * paddle.to_tensor(is_kept).astype(weights.dtype)
    as_int32 = (paddle.to_tensor(each.astype(np.int32)) for each in (row.T, token))
    return rows, weights, *as_int32, paddle.to_tensor(wanted)


def moe_gate_dispatch_partial_nosoftmaxtopk(
    x, weights, ids, k, capacity, experts, use_pad, first, end, reverse_token_drop
):
    """Only the experts `first:end` get rows and weights, but all are counted."""
    assert not reverse_token_drop
    *dispatched, wanted = dispatch(x, weights, ids, capacity, experts, use_pad, first, end)
    is_here = (paddle.arange(experts) >= first) & (paddle.arange(experts) < end)
    return *dispatched, wanted, wanted.clip(max=capacity) * is_here.astype(wanted.dtype)


def moe_gate_dispatch(x, scores, bias, k, capacity, use_pad):
    ids = (scores if bias is None else scores + bias).topk(k)[1]
    weights = scores.take_along_axis(ids, 1)
    rows, weights, row, _, wanted = dispatch(x, weights, ids, capacity, scores.shape[1], use_pad)
    return rows, weights, row, wanted.cumsum(), ids.astype("int32")


def build_src_rank_and_local_expert_id(_, sizes, local_experts):
    expert = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return paddle.to_tensor(expert // local_experts), paddle.to_tensor(expert % local_experts)


def _rows_of(x, row):
    return x.gather(row.flatten()).reshape([*row.shape, -1])


def moe_combine(x, weights, row):
    return (_rows_of(x, row) * weights.unsqueeze(-1)).sum(1)


def moe_combine_grad(x, weights, row, grad):
    """The weights' gradient is left for the caller to sum over the last axis."""
    grad = grad.unsqueeze(1)
    shares = (grad * weights.unsqueeze(-1)).flatten(0, 1)
    return paddle.zeros_like(x).index_add(row.flatten(), 0, shares), grad * _rows_of(x, row)


def cal_aux_loss_grad(scores, tokens, shares, grad, experts, is_grouped, k):
    return (grad * shares * experts / tokens / (k if is_grouped else 1)).expand(scores.shape)


_OPERATORS = (
    cal_aux_loss_grad,
    int_bincount,
    expand_modality_expert_id,
    moe_gate_dispatch_partial_nosoftmaxtopk,
    moe_gate_dispatch,
    build_src_rank_and_local_expert_id,
    moe_combine,
    moe_combine_grad,
)
