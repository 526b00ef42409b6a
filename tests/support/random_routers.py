"""Routers with scores of every kind, and how they end with a bias and with none."""

from typing import NamedTuple

import numpy as np
import paddle

import paddle_qb as qb

SCORES = {
    "logits": lambda logits: logits,
    "sigmoid": paddle.nn.functional.sigmoid,
    "softmax": paddle.nn.functional.softmax,
    "sqrt-softplus": lambda logits: paddle.nn.functional.softplus(logits).sqrt(),
    "relu": lambda logits: (logits - 1.9 * logits.std()).clip(min=0),
}


def logit_batches(tokens, experts, scale, skew=0.2, seed=0):
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal([12, tokens, experts], "float32")
    offset = skew * rng.standard_normal(experts, "float32")
    return paddle.to_tensor((noise + offset) * scale, "float32").unbind()


def final_max_vio(router, batches, steps=80, mask=None, last=30):
    callback, history = qb.QuantileBalancingCallback(), []
    for number in np.random.default_rng(0).integers(len(batches), size=steps):
        router(batches[number], mask)
        history.append(callback.step(router).max_vio[0])
    return np.mean(history[-last:])


def unbalanced(batches, top_k, steps=80, mask=None, last=30, **options):
    balancer = qb.Balancer(batches[0].shape[-1], top_k, **options)
    balancer.frozen = True
    return final_max_vio(balancer, batches, steps, mask, last)


def is_worse(with_bias, without):
    """Other routes give other sampling noise, even where they are just as even."""
    return not with_bias <= 1.05 * without + 0.01


class Router(NamedTuple):
    batches: list
    top_k: int
    mask: paddle.Tensor | None
    options: dict

    def with_and_without_bias(self, steps=80):
        """Mean MaxVio after the first 50 steps."""
        run = steps, self.mask, steps - 50
        balancer = qb.Balancer(self.batches[0].shape[-1], self.top_k, **self.options)
        ours = final_max_vio(balancer, self.batches, *run)
        assert np.isfinite(balancer.bias.numpy()).all()
        return ours, unbalanced(self.batches, self.top_k, *run, **self.options)


def any_router(seed):
    rng = np.random.default_rng(seed)
    experts, tokens = (int(rng.choice(sizes)) for sizes in ([4, 16, 64], [16, 256, 1024, 2048]))
    top_k, score = int(rng.integers(1, min(experts, 9))), rng.choice(list(SCORES))
    scale = 10 ** (rng.uniform(-15, 9) if score == "logits" else rng.uniform(-2, 1.5))
    logits = logit_batches(tokens, experts, scale, float(rng.choice([0, 0.05, 0.3, 1, 3])), seed)
    mask = paddle.to_tensor(rng.random(tokens) < rng.choice([0.5, 0.9, 1]))
    options = {"jitter": bool(rng.random() < 0.2)}
    if top_k < experts // 4 and rng.random() < 0.4:
        options |= {"num_groups": 4, "top_groups": int(rng.integers(1, 4))}
    return Router(list(map(SCORES[score], logits)), top_k, mask, options)


def saturated_router_in_one_group(seed):
    """The hardest kind: the histograms do not see that a tiny change can move a whole group."""
    rng = np.random.default_rng(seed)
    experts, tokens = (int(rng.choice(sizes)) for sizes in ([32, 64], [512, 1024]))
    scale, skew = 10 ** rng.uniform(0.7, 1.5), float(rng.choice([0, 0.05, 0.2]))
    score = SCORES[rng.choice(["sigmoid", "softmax"])]
    batches = list(map(score, logit_batches(tokens, experts, scale, skew, seed)))
    return Router(batches, int(rng.integers(2, 8)), None, {"num_groups": 4, "top_groups": 1})
