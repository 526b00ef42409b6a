"""A stand-in for PaddleFleet's MoE layer, with its seams and its three dispatchers.

What each dispatcher reads is as in PaddleFleet: DeepEP only the indices, and HybridEP and alltoall
the dense map. Below that, all three share one all-to-all.
"""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from tests.support.fleet_router import StandInRouter, make_router


class _AllToAll(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.back = received, sent, group
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx, grad):
        return _exchange(grad, *ctx.back)


def _exchange(rows, sent, received, group):
    out = paddle.empty([sum(received), *rows.shape[1:]], rows.dtype)
    dist.alltoall_single(out, rows, sent, received, group=group)
    return out


class _Transport:
    """Rank r computes the r-th run of the dense map's columns."""

    def __init__(self, group):
        self.group = group

    def dispatch(self, hidden, routing_map, probs):
        experts, self.tokens = np.nonzero(routing_map.numpy().T)
        self.weights = probs.flatten().gather(
            paddle.to_tensor(self.tokens * probs.shape[1] + experts)
        )
        counts = []
        dist.all_gather_object(counts, routing_map.numpy().sum(0).astype(int), self.group)
        counts = np.reshape(counts, [self.group.nranks, self.group.nranks, -1])
        mine = counts[:, self.group.rank]  # [senders, experts here]
        self.sizes = counts[self.group.rank].sum(1).tolist(), mine.sum(1).tolist()
        self.order = np.argsort(np.indices(mine.shape)[1].repeat(mine.ravel()), kind="stable")
        self.zeros = paddle.zeros_like(hidden)
        rows = _AllToAll.apply(
            hidden.gather(paddle.to_tensor(self.tokens)), *self.sizes, self.group
        )
        return rows.gather(paddle.to_tensor(self.order)), mine.sum(0).tolist()

    def combine(self, rows):
        rows = rows.gather(paddle.to_tensor(np.argsort(self.order)))
        rows = _AllToAll.apply(rows, *self.sizes[::-1], self.group) * self.weights.unsqueeze(1)
        return self.zeros.index_add(paddle.to_tensor(self.tokens), 0, rows)


def _dense(indices, weights, experts):
    """An index of -1 chooses nothing."""
    chosen = (indices.unsqueeze(-1) == paddle.arange(experts)).astype("float32")
    return chosen.sum(1), (chosen * weights.unsqueeze(-1)).sum(1)


class _Manager:
    def __init__(self, experts, reads_dense_map):
        self.num_experts, self.reads_dense_map = experts, reads_dense_map

    def setup_metadata(self, routing_map, probs, topk_weights=None, topk_indices=None):
        self.routing_map, self.routing_probs = routing_map, probs
        self.token_probs, self.token_indices = topk_weights, topk_indices

    def routes(self):
        if self.reads_dense_map and self.routing_map is not None:
            return self.routing_map, self.routing_probs
        return _dense(self.token_indices, self.token_probs, self.num_experts)


class MoEFlexTokenDispatcher:
    def __init__(self, experts, kind):
        self._comm_manager = _Manager(experts, reads_dense_map=kind == "hybridep")

    def dispatch_preprocess(
        self, hidden_states, probs, routing_map, topk_weights=None, topk_indices=None
    ):
        self._comm_manager.setup_metadata(routing_map, probs, topk_weights, topk_indices)
        return hidden_states

    def dispatch_preprocess_overlap(self, hidden_states, token_probs, token_indices):
        manager = self._comm_manager
        manager.routing_map = manager.routing_probs = None
        manager.token_probs, manager.token_indices = token_probs, token_indices
        return hidden_states

    def routes(self):
        return self._comm_manager.routes()


class AllToAllTokenDispatcher(paddle.nn.Layer):
    def dispatch_preprocess(self, hidden_states, probs, mask, topk_weights=None, topk_indices=None):
        vars(self).update(routing_map=mask, probs=probs)
        return hidden_states

    def routes(self):
        return self.routing_map, self.probs


class GroupedMLPExpert(paddle.nn.Layer):
    def __init__(self, experts, hidden, width, group):
        super().__init__()
        self.ep_group = group
        self.weight1 = self.create_parameter([experts, hidden, width])
        self.weight2 = self.create_parameter([experts, width, hidden])

    def forward(self, chunks):
        pairs = zip(chunks, self.weight1.unbind(), self.weight2.unbind(), strict=True)
        return [(rows @ up).tanh() @ down for rows, up, down in pairs]

    def sharded_state_dict(self, structured_name_prefix=""):
        """Each stack is folded to two axes, and a rank holds one run of its rows."""
        sharded = {}
        for name, stack in self.state_dict().items():
            folded, key = stack.reshape([-1, stack.shape[-1]]), structured_name_prefix + name
            folded.name = stack.name
            sharded[key] = dist.shard_weight(key, folded, 0, self.ep_group)
        return sharded


def _expert(hidden, width):
    linear = paddle.nn.Linear
    return paddle.nn.Sequential(linear(hidden, width), paddle.nn.Tanh(), linear(width, hidden))


def mark_as_an_experts(weight):
    group = fleet.get_hybrid_communicate_group().get_moe_sharding_parallel_group()
    weight.color = {"color": "moe_expert", "group": group}
    weight.is_moe_param = weight.no_sync = weight.expert = weight.is_distributed = True


class MoELayer(paddle.nn.Layer):
    """Every eighth token is padding, whose index is -1.

    Args:
        overlap: take the path of the overlap scheduler, which passes only the indices.
    """

    def __init__(self, hidden, experts, top_k, *, kind, stacked, overlap=False, **settings):
        super().__init__()
        hybrid = fleet.get_hybrid_communicate_group()
        self.moe_group = group = hybrid.get_expert_parallel_group()
        self.moe_token_dispatcher_type, self.overlap, self.num_experts = kind, overlap, experts
        sizes = {"hidden_size": hidden, "n_routed_experts": experts, "num_experts_per_tok": top_k}
        settings |= sizes | {"topk_method": "noaux_tc", "moe_token_dispatcher_type": kind}
        self.gate = make_router(stand_in=StandInRouter, **settings)
        self.config, self.here = self.gate.config, experts // group.nranks
        self.token_dispatcher = (
            AllToAllTokenDispatcher()
            if kind == "alltoall"
            else MoEFlexTokenDispatcher(experts, kind)
        )
        if stacked:
            held = self.grouped_gemm_experts = GroupedMLPExpert(self.here, hidden, 16, group)
        else:
            is_here = np.arange(experts) // self.here == group.rank
            held = self.experts = paddle.nn.LayerList(
                (x and _expert(hidden, 16)) or None for x in is_here
            )
        for weight in held.parameters():
            mark_as_an_experts(weight)

    def forward(self, hidden_states):
        hidden = hidden_states.reshape([-1, hidden_states.shape[-1]])
        ids = (paddle.arange(len(hidden)) % 8).reshape(hidden_states.shape[:2])
        _, weights, indices = self.gate(hidden_states, input_ids=ids)
        if self.overlap:
            self.token_dispatcher.dispatch_preprocess_overlap(hidden, weights, indices)
        else:
            mask, probs = _dense(indices, weights, self.num_experts)
            self.token_dispatcher.dispatch_preprocess(hidden, probs, mask, weights, indices)
        transport = _Transport(self.moe_group)
        rows, sizes = transport.dispatch(hidden, *self.token_dispatcher.routes())
        output = transport.combine(paddle.concat(self._run_experts(rows.split(sizes))))
        return output.reshape(hidden_states.shape), None

    def _run_experts(self, chunks):
        if hasattr(self, "grouped_gemm_experts"):
            return self.grouped_gemm_experts(chunks)
        first = self.moe_group.rank * self.here
        return [self.experts[first + number](rows) for number, rows in enumerate(chunks)]
