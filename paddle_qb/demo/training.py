"""The model, its optimizer and its balancing: one step at a time."""

from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_qb.balance.balancer import Balancer
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.demo.checkpoint import Checkpoint
from paddle_qb.demo.config import Config
from paddle_qb.demo.corpus import Corpus
from paddle_qb.demo.model import LanguageModel

_RECENT_STEPS = 50
_ADAMW_PARTS = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")


class Training:
    """Data-parallel over all ranks. Everything that a step depends on is in the checkpoint."""

    def __init__(self, config: Config, corpus: Corpus, log_dir: Path | None = None) -> None:
        self.config, self.corpus, self.steps_done = config, corpus, 0
        self.model = LanguageModel(config, corpus.vocabulary_size)
        self.balancers = [each for each in self.model.sublayers() if isinstance(each, Balancer)]
        for balancer in self.balancers:
            # A frozen balancer still counts, so every rule writes the same run log.
            balancer.frozen = config.balance in ("sign", "none")
        self.callback = QuantileBalancingCallback(
            log_dir=log_dir, log_every=config.log_every, expert_parallel=_assumed_ep(config)
        )
        self.recent_loads = np.zeros([0, config.num_layers, config.num_experts], np.int64)
        self._optimizer = paddle.optimizer.AdamW(
            config.learning_rate, beta2=0.95, parameters=self.model.parameters()
        )
        self._replica = paddle.DataParallel(self.model) if dist.get_world_size() > 1 else self.model

    def step(self) -> float:
        """Train on the next batch, and return its loss."""
        step = self.steps_done + 1
        tokens_BS = np.split(self.corpus.batch(step), dist.get_world_size())[dist.get_rank()]
        loss = self._replica(paddle.to_tensor(tokens_BS))
        self.objective(loss).backward()
        self._optimizer.set_lr(self._learning_rate(step))
        self._optimizer.step()
        self._optimizer.clear_grad()

        mean_loss = _mean_over_ranks(loss)
        stats = self.callback.step(self.model, step=step, metrics={"loss": mean_loss})
        load_LE = np.stack(stats.load)
        if self.config.balance == "sign":
            self._apply_sign_rule(load_LE)
        self.recent_loads = np.concatenate([self.recent_loads, load_LE[None]])[-_RECENT_STEPS:]
        self.steps_done = step
        return mean_loss

    def objective(self, loss: paddle.Tensor) -> paddle.Tensor:
        """What is minimised: the benchmark adds its auxiliary loss here."""
        return loss

    @paddle.no_grad()
    def held_out_loss(self) -> float:
        sequences, size = self.corpus.held_out, self.config.batch_size
        batches = [sequences[start : start + size] for start in range(0, len(sequences), size)]
        self.model.eval()
        total = sum(float(self.model(paddle.to_tensor(batch))) * len(batch) for batch in batches)
        self.model.train()
        return total / len(sequences)

    def checkpoint(self) -> Checkpoint:
        arrays = {f"model/{name}": value.numpy() for name, value in self.model.state_dict().items()}
        moments = self._optimizer.state_dict()
        arrays |= {name: moments[key].numpy() for name, (key, _) in self._moment_keys().items()}
        arrays["recent_loads"] = self.recent_loads
        loss = self.held_out_loss()
        return Checkpoint(self.steps_done, self.config, self.corpus.digest, loss, arrays)

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, tensor in self.model.state_dict().items():
            tensor.set_value(checkpoint.array(f"model/{name}", tensor.shape))
        self._optimizer.set_state_dict(
            {
                key: paddle.to_tensor(checkpoint.array(name, shape))
                for name, (key, shape) in self._moment_keys().items()
            }
        )
        shape = [min(checkpoint.step, _RECENT_STEPS), *self.recent_loads.shape[1:]]
        self.recent_loads = checkpoint.array("recent_loads", shape)
        self.steps_done = checkpoint.step

    def _learning_rate(self, step: int) -> float:
        """A warm-up, then 1 / sqrt(step). It ignores `steps`, so that a run can be extended."""
        progress = step / self.config.warmup_steps
        return self.config.learning_rate * min(progress, progress**-0.5)

    def _apply_sign_rule(self, load_LE: np.ndarray) -> None:
        """DeepSeek's rule: a fixed step against each expert's load error."""
        for balancer, load_E in zip(self.balancers, load_LE, strict=True):
            change_E = self.config.sign_rate * np.sign(load_E.mean() - load_E)
            balancer.bias.add_(paddle.to_tensor(change_E, "float32"))

    def _moment_keys(self) -> dict[str, tuple[str, list[int]]]:
        """Map our name for each of AdamW's tensors to its Paddle key and shape.

        Paddle's keys depend on how many layers the process has made, so we cannot store them.
        """
        return {
            f"adamw/{name}/{part}": (
                f"{weight.name}_{part}_0",
                [1] if "pow" in part else weight.shape,
            )
            for name, weight in self.model.named_parameters()
            for part in _ADAMW_PARTS
        }


def _assumed_ep(config: Config) -> int | None:
    """An EP degree to log `rank_peak` for: up to 8 ranks, each with several experts."""
    degrees = (8, 4, 2)
    return next(
        (n for n in degrees if config.num_experts % n == 0 and config.num_experts > n), None
    )


def _mean_over_ranks(loss: paddle.Tensor) -> float:
    total = loss.detach().reshape([1]).clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    return total.item() / dist.get_world_size()
