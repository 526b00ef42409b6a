"""Router scores like a real gate's: correlated, with a different mean for each expert."""

import numpy as np


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


SCORE_FUNCTIONS = {
    "sigmoid": sigmoid,
    "at initialisation": lambda logits: sigmoid(logits / 20),
    "saturated": lambda logits: sigmoid(3 * logits + 3),
    "near zero": lambda logits: sigmoid(logits - 6),
    "softmax": lambda logits: np.exp(logits) / np.exp(logits).sum(1, keepdims=True),
    "sqrt-softplus": lambda logits: np.sqrt(np.logaddexp(np.float32(0), 4 * logits)),
}


class Gate:
    def __init__(self, experts=64, seed=0):
        self.rng = np.random.default_rng(seed)
        self.weight, self.other_weight = self.rng.standard_normal((2, 48, experts)) / 48**0.5

    def logits(self, tokens, turned=0.0):
        """A fresh batch, from a gate turned by that angle towards an unrelated one."""
        weight = np.cos(turned) * self.weight + np.sin(turned) * self.other_weight
        return ((self.rng.standard_normal((tokens, 48)) + 0.7) @ weight).astype(np.float32)

    def scores(self, tokens, turned=0.0):
        return sigmoid(self.logits(tokens, turned))
