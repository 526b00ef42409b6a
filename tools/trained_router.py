"""Balancing a trained router's recorded logits, on batches of documents drawn at random."""

from collections.abc import Iterable, Sequence

import numpy as np
import paddle

import paddle_qb as qb

RULES = ("none", "best fixed bias", "margin", "k3")
TOP_K = 8
STEPS, SETTLING_STEPS, FITTING_STEPS = 120, 40, 30


def compare_rules(
    logits: np.ndarray, documents: int, seeds: Iterable[int], rules: Sequence[str] = RULES
) -> dict[str, float]:
    """Mean MaxVio once settled, on the softmax of `logits [documents, tokens, experts]`.

    The fixed bias balances all the data, so it has seen the batches that it is judged on.
    """
    scores = paddle.nn.functional.softmax(paddle.to_tensor(logits.astype(np.float32)))
    experts, by_document = scores.shape[-1], scores.unbind()
    fitted = qb.Balancer(experts, TOP_K)
    _max_vios(fitted, [[scores]] * FITTING_STEPS)

    found: dict[str, list[float]] = {rule: [] for rule in rules}
    for seed in seeds:
        draws = np.random.default_rng(seed).integers(len(by_document), size=[STEPS, documents])
        steps = [[by_document[number] for number in draw] for draw in draws]
        for rule in rules:
            balancer = qb.Balancer(experts, TOP_K, method="k3" if rule == "k3" else "margin")
            balancer.frozen = rule in ("none", "best fixed bias")
            if rule == "best fixed bias":
                balancer.bias.set_value(fitted.bias)
            found[rule] += _max_vios(balancer, steps)[SETTLING_STEPS:]
    return {rule: float(np.mean(values)) for rule, values in found.items()}


def _max_vios(balancer: qb.Balancer, steps: list[list[paddle.Tensor]]) -> list[float]:
    callback, history = qb.QuantileBalancingCallback(), []
    for micro_batches in steps:
        for scores in micro_batches:
            balancer(scores)
        history.append(callback.step(balancer).max_vio[0])
    return history
