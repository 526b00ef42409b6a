"""One training run of the balance benchmark: the demo's model, under one rule, in one scenario."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_qb.balance.balancer import Balancer
from paddle_qb.demo.config import Config
from paddle_qb.demo.corpus import Corpus
from paddle_qb.demo.summary import mean_max_vio
from paddle_qb.demo.training import Training
from paddle_qb.integrations.pausing import paused


@dataclass(frozen=True)
class Trial:
    config: Config
    auxiliary_weight: float = 0.0
    bfloat16: bool = False  # experts are chosen by scores rounded to bfloat16
    repeats: bool = False  # the first router sees bare embeddings, and only that layer is reported

    def windows(self) -> dict[str, range]:
        """Steps 11 to 60 and 181 to 240, for a run of 240."""
        steps = self.config.steps
        return {
            "early": range(steps // 24 + 1, steps // 4 + 1),
            "late": range(steps * 3 // 4 + 1, steps + 1),
        }


class TrialTraining(Training):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial.config, Corpus(trial.config))
        self._trial = trial
        self.routed: dict[Balancer, tuple[Tensor, Tensor]] = {}  # the last scores and indices
        if trial.repeats:
            self.model.layers[0].attention = paddle.nn.Identity()
        for balancer in self.balancers:
            balancer.register_forward_post_hook(self._remember)
            if trial.bfloat16:
                balancer.register_forward_pre_hook(_round_scores)

    def objective(self, loss: Tensor) -> Tensor:
        if not self._trial.auxiliary_weight:
            return loss
        auxiliary = sum(auxiliary_loss(*routed) for routed in self.routed.values())
        return loss + self._trial.auxiliary_weight * auxiliary

    @paddle.no_grad()
    def loads_held_still(self, steps: range) -> np.ndarray:
        """[steps, layers, experts]: those steps' batches, under today's weights and bias."""
        loads = []
        with paused(self.model):
            for step in steps:
                self.model(paddle.to_tensor(self.corpus.batch(step)))
                loads.append([_load(*routed) for routed in self.routed.values()])
        return np.array(loads)

    def _remember(self, balancer: Balancer, inputs: tuple, indices: Tensor) -> None:
        self.routed[balancer] = inputs[0], indices


def measure(trial: Trial) -> dict[str, Any]:
    """Mean MaxVio and its floor in each window, and the held-out loss at the end."""
    training, loads, result = TrialTraining(trial), [], {}
    layers = slice(1 if trial.repeats else None)
    for name, window in trial.windows().items():
        while training.steps_done < window[-1]:
            training.step()
            loads.append(training.recent_loads[-1])
        result[name] = mean_max_vio(np.array(loads[-len(window) :])[:, layers])
        result[f"{name} floor"] = noise_floor(training.loads_held_still(window)[:, layers])
    return result | {"loss": training.held_out_loss()}


def noise_floor(loads: np.ndarray) -> float:
    """The MaxVio left in `loads [batches, ..., experts]` if each expert is right on average.

    No bias that is set before it has seen the batch can expect less.
    """
    batches = len(loads)
    noise = (loads - loads.mean(0)) * np.sqrt(batches / (batches - 1))
    return float((noise.max(-1) / loads.mean(-1)).mean())


def auxiliary_loss(scores_TE: Tensor, indices_TK: Tensor) -> Tensor:
    """Switch Transformer's: E x sum(share of the load x mean share of the score). 1 if uniform."""
    load_E = _load(scores_TE, indices_TK)
    shares_E = (scores_TE / scores_TE.sum(-1, keepdim=True)).mean(0)
    return (shares_E * paddle.to_tensor(load_E / load_E.mean(), "float32")).sum()


def _load(scores_TE: Tensor, indices_TK: Tensor) -> np.ndarray:
    return np.bincount(indices_TK.numpy().ravel(), minlength=scores_TE.shape[-1])


def _round_scores(_: Balancer, inputs: tuple) -> tuple:
    scores, *rest = inputs
    return scores.detach().astype("bfloat16"), *rest
