"""PaddleFleet routers with as little as any version has: no gate, and scores as their input."""

from types import SimpleNamespace

import numpy as np
import paddle

from tests.support.fleet_router import EXPERTS, RANGE_FORMS, TOP_K, StandInRouter


class BareRouter(paddle.nn.Layer):
    """It chooses inside `forward`, so `_accumulate_qb_histogram` is all there is to replace."""

    topk_method = "quantile_balancing"
    num_experts, num_experts_per_tok = EXPERTS, TOP_K
    _accumulate_qb_histogram = StandInRouter._accumulate_qb_histogram

    def __init__(self, *, fused=False, bins=1000, range_form="floats", shape=(EXPERTS,)):
        super().__init__()
        self.config = SimpleNamespace(sequence_parallel=False, expert_model_parallel_size=1)
        self.fused = fused  # not where paddle_qb would look for it
        self.register_buffer("e_score_correction_bias", paddle.zeros(shape))
        self.qb_n_bins = bins
        self.qb_histogram = paddle.zeros([EXPERTS, bins], "int32")
        self.expert_usage = paddle.zeros([EXPERTS], "int64")
        self.qb_bin_min, self.qb_bin_max = map(RANGE_FORMS[range_form], (-1.0, 1.0))

    def forward(self, scores, valid=None):
        if valid is not None:
            scores = scores * valid.astype("float32")
        indices = self._choose_inline(scores, valid) if self.fused else self._choose(scores, valid)
        weights = paddle.take_along_axis(scores, indices, 1)
        if valid is not None:
            indices = indices.masked_fill(~valid, -1)
        if paddle.is_grad_enabled() and hasattr(self, "expert_usage"):
            usage = np.bincount(indices.numpy().ravel() + 1, minlength=EXPERTS + 1)[1:]
            self.expert_usage += paddle.to_tensor(usage)
        return None, weights, indices

    def _choose(self, scores, valid):
        return self._choose_inline(scores, valid)

    def _choose_inline(self, scores, valid):
        self._count(scores, valid)
        return self._best(scores)

    def _best(self, scores):
        biased = (scores + self.e_score_correction_bias).numpy()
        return paddle.to_tensor(np.argsort(-biased, -1, kind="stable")[:, :TOP_K])

    def _count(self, scores, valid):
        if self.topk_method == "quantile_balancing" and paddle.is_grad_enabled():
            biased = scores + self.e_score_correction_bias
            self._accumulate_qb_histogram(scores, biased, TOP_K, valid_mask=valid, alpha=None)


class RouterWithTopK(BareRouter):
    """It has a top-k method, but no `_call_topk_method`."""

    def _choose(self, scores, valid):
        return self._topk_quantile_balancing(scores, TOP_K, 1, 1, valid_mask=valid)[1]

    def _topk_quantile_balancing(self, scores, k, n_group, topk_group, valid_mask=None):
        return None, self._choose_inline(scores, valid_mask)


class RouterThatCountsAfterwards(BareRouter):
    def _choose(self, scores, valid):
        indices = self._call_topk_method(self.topk_method, scores, TOP_K)[1]
        self._count(scores, valid)
        return indices

    def _call_topk_method(self, topk_method, gates, k, n_group=None, topk_group=None):
        return None, self._best(gates)


class RouterWithNewArguments(BareRouter):
    def _choose(self, scores, valid):
        return self._call_topk_method(self.topk_method, scores, TOP_K, 1, 1, valid, new=True)[1]

    def _call_topk_method(self, topk_method, gates, k, n_group, topk_group, valid_mask, new):
        return None, self._choose_inline(gates, valid_mask)


class SignRuleRouter(BareRouter):
    topk_method = "noaux_tc"

    def __init__(self, **options):
        super().__init__(**options)
        del self.qb_histogram, self.qb_bin_min, self.qb_bin_max

    def _choose(self, scores, valid):
        return self._topk_noaux_tc(scores, TOP_K, 1, 1)[1]

    def _topk_noaux_tc(self, scores, k, n_group, topk_group):
        return None, self._best(scores)


QUANTILE_ROUTERS = BareRouter, RouterWithTopK, RouterThatCountsAfterwards, RouterWithNewArguments


def uneven_scores(tokens=256, seed=0):
    logits = np.random.default_rng(seed).standard_normal((tokens, EXPERTS))
    scores = 1 / (1 + np.exp(np.linspace(-1, 1, EXPERTS) - logits))
    return paddle.to_tensor(scores.astype(np.float32), stop_gradient=False)


def first_rows(real, tokens):
    return paddle.arange(tokens).unsqueeze(1) < real
