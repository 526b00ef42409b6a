"""A stand-in for PaddleFleet's router and callback, or the real ones where they import.

It has the router's attributes, seams and guards: counting only while grad is enabled, -1 for
padding, and groups masked with 0. Its fused branch bypasses the top-k methods, masks groups with
-inf, and runs the Paddle ops that the real one runs around its Triton kernel.
"""

import importlib.util
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F

IS_REAL = importlib.util.find_spec("paddlefleet") is not None
HIDDEN, EXPERTS, TOP_K = 16, 8, 2
RANGE_FORMS = {
    "floats": float,
    "0-D buffers": lambda end: paddle.full([], end),
    "[1] buffers": lambda end: paddle.full([1], end),
}
_SCORES = {"sigmoid": F.sigmoid, "tanh": F.tanh}
_DEFAULTS = {
    "hidden_size": HIDDEN,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "topk_method": "quantile_balancing",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "qb_n_bins": 1000,
    "pad_token_id": 0,
    "moe_topk_fusion": False,
    "moe_n_hash_layers": 0,
    "actual_vocab_size": 16,
    "moe_router_load_balancing_type": "none",
    "router_aux_loss_coef": 0.0,
    "gpt_model_use_experimental_version": False,  # makes the bias [1, E]
    "sequence_parallel": False,
    "expert_model_parallel_size": 1,
    "moe_token_dispatcher_type": "deepep",
}


class Config(SimpleNamespace):
    def get(self, name, default=None):
        return getattr(self, name, default)


class StandInRouter(paddle.nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.topk_method, self.scoring_func = config.topk_method, config.scoring_func
        self.num_experts = experts = config.n_routed_experts
        self.num_experts_per_tok = config.num_experts_per_tok
        self.n_group, self.topk_group = config.n_group, config.topk_group
        self.weight = self.create_parameter([experts, config.hidden_size])
        shape = [1, experts] if config.gpt_model_use_experimental_version else [experts]
        self.norm_topk_prob, self.is_hash_layer = config.norm_topk_prob, False
        if self.topk_method != "greedy":
            self.register_buffer("e_score_correction_bias", paddle.zeros(shape))
            self.expert_usage = paddle.zeros([experts], "int64")
        if self.topk_method == "quantile_balancing":
            self.qb_n_bins = config.qb_n_bins
            self.qb_histogram = paddle.zeros([experts, self.qb_n_bins], "int32")
            self.register_buffer("qb_bin_min", paddle.full([], -1.0))
            self.register_buffer("qb_bin_max", paddle.full([], 1.0))

    def set_layer_number(self, number):
        self.is_hash_layer = number < self.config.moe_n_hash_layers
        if self.is_hash_layer:
            del self.e_score_correction_bias, self.expert_usage
            ids, places = paddle.arange(self.config.actual_vocab_size), self.num_experts_per_tok
            table = (ids.unsqueeze(1) + paddle.arange(places)) % self.num_experts
            self.register_buffer("tid2eid", table)

    def forward(self, hidden, input_ids=None):
        logits = hidden.reshape([-1, hidden.shape[-1]]) @ self.weight.T
        gates = self.gate_score_func(logits)
        valid = None
        if input_ids is not None:
            valid = (input_ids != self.config.pad_token_id).reshape([-1, 1])
            gates = gates * valid.astype("float32")
        sizes = self.num_experts_per_tok, self.n_group, self.topk_group
        is_fused = self.config.moe_topk_fusion and not self.is_hash_layer
        is_normalized = self.norm_topk_prob and is_fused and self.topk_method == "noaux_tc"
        if self.is_hash_layer:
            weights, indices = self._hash_routing(logits, input_ids.flatten())
            weights = weights * valid.astype("float32")
        elif is_fused:
            bias = self.e_score_correction_bias
            biased = gates + (bias if bias.ndim == 2 else bias.unsqueeze(0))
            weights, indices = FusedTopK.apply(gates, biased, sizes, is_normalized)
            self._count_if_grad(gates, valid)
        else:
            weights, indices = self._choose_eagerly(gates, sizes, valid)
        chosen = F.one_hot(indices, self.num_experts).sum(1)
        if valid is not None:
            chosen = chosen * valid.astype("float32")
            indices = indices.masked_fill(~valid, -1)
        if self.norm_topk_prob and not is_normalized:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if paddle.is_grad_enabled() and hasattr(self, "expert_usage"):
            self.expert_usage += chosen.sum(0).astype("int64")
        return None, weights, indices

    def gate_score_func(self, logits):
        return _SCORES[self.scoring_func](logits)

    def _hash_routing(self, logits, flat_ids):
        indices = self.tid2eid.gather(flat_ids)
        return _SCORES[self.scoring_func](logits).take_along_axis(indices, 1), indices

    def _choose_eagerly(self, gates, sizes, valid):
        return self._call_topk_method(self.topk_method, gates, *sizes, valid_mask=valid)

    def _call_topk_method(self, method, gates, k, n_group=None, topk_group=None, valid_mask=None):
        if method == "greedy":
            return gates.topk(k)
        self._count_if_grad(gates, valid_mask)
        return self._topk_noaux_tc(gates, k, n_group, topk_group)

    def _topk_noaux_tc(self, scores, k, n_group, topk_group):
        biased = (scores + self.e_score_correction_bias).numpy()
        indices = paddle.to_tensor(_best(biased, k, n_group, topk_group, excluded=0))
        return paddle.take_along_axis(scores, indices, 1), indices

    def _count_if_grad(self, gates, valid):
        if self.topk_method == "quantile_balancing" and paddle.is_grad_enabled():
            biased = gates + self.e_score_correction_bias
            self._accumulate_qb_histogram(gates, biased, self.num_experts_per_tok, valid)

    def _accumulate_qb_histogram(self, raw_scores, biased_scores, k, valid_mask=None, alpha=None):
        cutoff = np.sort(biased_scores.numpy(), -1)[:, -k - 1, None]
        low, width = map(np.float32, _bin_range(self))
        place = (cutoff - raw_scores.numpy() - low) / width * np.float32(self.qb_n_bins)
        bins = place.astype(np.int64).clip(0, self.qb_n_bins - 1)
        if valid_mask is not None:
            bins = bins[valid_mask.numpy().ravel()]
        counts = [np.bincount(column, minlength=self.qb_n_bins) for column in bins.T]
        self.qb_histogram = self.qb_histogram + paddle.to_tensor(np.array(counts, np.int32))


class RouterBeforeMasks(StandInRouter):
    """Versions without quantile balancing do not tell their top-k methods about padding."""

    def _choose_eagerly(self, gates, sizes, valid):
        return self._call_topk_method(self.topk_method, gates, *sizes)

    def _call_topk_method(self, method, gates, k, n_group=None, topk_group=None):
        return self._topk_noaux_tc(gates, k, n_group, topk_group)


class MoEQuantileBalancingCallback:
    """The framework's update, on one rank, one expert at a time."""

    def on_optimizer_end(self, args=None, state=None, control=None, *, model):
        for router in model.sublayers(include_self=True):
            if hasattr(router, "expert_usage") and router.qb_histogram.numpy().any():
                self._update(router)

    def _update(self, router):
        low, width = _bin_range(router)
        places = [self._place(router, counts) for counts in router.qb_histogram.numpy()]
        bias = (low + np.array(places) * width / router.qb_n_bins).astype(np.float32)
        bias -= bias.mean()
        set_bias(router, bias)
        for name, end in ("qb_bin_min", bias.min() - 1.0), ("qb_bin_max", bias.max() + 1.0):
            if isinstance(getattr(router, name), paddle.Tensor):
                getattr(router, name).fill_(float(end))
            else:
                setattr(router, name, float(end))
        router.qb_histogram.zero_()
        router.expert_usage.zero_()

    def _place(self, router, counts):
        share = max(1, int(counts.sum()) * router.num_experts_per_tok // router.num_experts)
        before = 0
        for index, count in enumerate(counts):
            if before + count > share or index == len(counts) - 1:
                return index + min((share - before) / max(count, 1), 1)
            before += count
        raise AssertionError("a histogram has at least one bin")


class FusedTopK(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, gates, biased, sizes, normalize):
        shape = len(gates), sizes[0]
        indices, weights = paddle.empty(shape, "int32"), paddle.empty(shape)
        if normalize:
            paddle.empty(shape[:1])  # where the kernel keeps the sums
        ctx.saved = FusedTopK.launch(gates, biased, sizes, normalize, indices, weights)
        return weights, indices.astype("int64")

    @staticmethod
    def launch(gates, biased, sizes, normalize, indices, weights):
        """NumPy takes the place of the one Triton kernel. Returns what backward needs."""
        scores, biased = (np.array(each.get_tensor()) for each in (gates, biased))
        best = _best(biased, *sizes, excluded=-np.inf)
        picked = np.take_along_axis(scores, best, 1)
        total = picked.sum(1, keepdims=True).clip(min=1e-12) if normalize else np.float32(1)
        for output, values in (indices, best.astype(np.int32)), (weights, picked / total):
            output.get_tensor().set(values, paddle.CPUPlace())
        return scores.shape, best, picked / total * normalize, total

    @staticmethod
    def backward(ctx, grad, _):
        shape, best, shares, total = ctx.saved
        grad, dense = grad.numpy(), np.zeros(shape, np.float32)
        np.put_along_axis(dense, best, (grad - (grad * shares).sum(1, keepdims=True)) / total, 1)
        return paddle.to_tensor(dense), None


def _best(biased, k, n_group, topk_group, *, excluded):
    if n_group > 1:
        strength = np.sort(biased.reshape(len(biased), n_group, -1), -1)[..., -2:].sum(-1)
        allowed = np.argsort(-strength, -1, kind="stable").argsort(-1) < topk_group
        biased = np.where(allowed.repeat(biased.shape[1] // n_group, -1), biased, excluded)
    return np.argsort(-biased, -1, kind="stable")[:, :k]


def _bin_range(router):
    low, high = (np.asarray(end).item() for end in (router.qb_bin_min, router.qb_bin_max))
    return low, high - low if high - low >= 1e-8 else 2.0


def make_router(*, seed=0, range_form=None, stand_in=None, **settings):
    """A router whose experts differ in popularity. `stand_in` insists on that class."""
    settings = _DEFAULTS | settings
    if IS_REAL and stand_in is None:
        from paddlefleet.transformer.moe.moe_router import TopKRouter
        from paddlefleet.transformer.transformer_config import TransformerConfig

        config = TransformerConfig(num_hidden_layers=1, hidden_size=HIDDEN, num_attention_heads=1)
        vars(config).update(settings)
        router = TopKRouter(config)
    else:
        router = (stand_in or StandInRouter)(Config(**settings))
    router.set_layer_number(0)
    weight = np.random.default_rng(seed).standard_normal(router.weight.shape) / HIDDEN**0.5
    router.weight.set_value(weight.astype(np.float32))
    if range_form:
        del router.qb_bin_min, router.qb_bin_max
        for name, end in ("qb_bin_min", -1.0), ("qb_bin_max", 1.0):
            setattr(router, name, RANGE_FORMS[range_form](end))
    return router


def framework_callback(router):
    if isinstance(router, StandInRouter):
        return MoEQuantileBalancingCallback()
    from paddlefleet.transformer.moe import qb_callback

    return qb_callback.MoEQuantileBalancingCallback()


def hidden_states(tokens=256, seed=0, size=HIDDEN):
    """`[1, tokens, size]`, with a common direction that unbalances the experts."""
    values = np.random.default_rng(seed).standard_normal((1, tokens, size)) + 0.7
    return paddle.to_tensor(values.astype(np.float32), stop_gradient=False)


def bias_of(router):
    return router.e_score_correction_bias.numpy().ravel()


def set_bias(router, values):
    bias = router.e_score_correction_bias
    bias.set_value(np.asarray(values, np.float32).reshape(bias.shape))


def max_vio(router, hidden):
    with paddle.no_grad():
        was_training = router.training
        router.eval()
        load = np.bincount(router(hidden)[2].numpy().ravel(), minlength=router.num_experts)
        router.training = was_training
    return load.max() / load.mean() - 1
