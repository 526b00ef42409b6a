"""A small causal language model whose feed-forward layers are mixtures of experts."""

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_qb.balance.router import QuantileRouter
from paddle_qb.demo.config import Config


def least_bytes(config: Config, sequences: int) -> int:
    """A lower bound on the memory that training takes, for this many sequences a step."""
    size = config.hidden_size
    weights = 2 * size * (config.num_experts * config.expert_size + size)
    per_token = config.top_k * (2 * size + config.expert_size)
    per_token += config.sequence_length + config.num_experts
    # Each weight comes with its gradient and two moments.
    return 4 * config.num_layers * (4 * weights + sequences * config.sequence_length * per_token)


class LanguageModel(nn.Layer):
    def __init__(self, config: Config, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, config.hidden_size)
        self.layers = nn.LayerList([TransformerLayer(config) for _ in range(config.num_layers)])
        self.norm = nn.LayerNorm(config.hidden_size)
        self.head = nn.Linear(config.hidden_size, vocabulary_size, bias_attr=False)
        self._draw_weights(config.seed)

    def forward(self, tokens_BS: Tensor) -> Tensor:
        """The mean cross-entropy of predicting each token from those before it, in nats."""
        hidden_BSD = self.embedding(tokens_BS[:, :-1].contiguous())
        for layer in self.layers:
            hidden_BSD = layer(hidden_BSD)
        logits_TV = self.head(self.norm(hidden_BSD).flatten(0, 1))
        return functional.cross_entropy(logits_TV, tokens_BS[:, 1:].contiguous().flatten())

    def _draw_weights(self, seed: int) -> None:
        """Use NumPy, so that a seed gives the same weights on any rank, device and release."""
        random = np.random.default_rng(seed)
        for weight in self.parameters():
            if weight.ndim > 1:
                fan_in = 1 if weight is self.embedding.weight else weight.shape[-2]
                weight.set_value(random.normal(0, fan_in**-0.5, weight.shape).astype(np.float32))


class TransformerLayer(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.moe = MixtureOfExperts(config)

    def forward(self, hidden_BSD: Tensor) -> Tensor:
        return self.moe(self.attention(hidden_BSD))


class Attention(nn.Layer):
    """One head with its residual. A penalty that grows with distance gives it the token order."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        size = config.hidden_size
        self.norm = nn.LayerNorm(size)
        self.query = nn.Linear(size, size, bias_attr=False)
        self.value = nn.Linear(size, size, bias_attr=False)
        positions = np.arange(config.sequence_length)
        distance_SS = positions[:, None] - positions
        penalty_SS = np.where(distance_SS > 0, distance_SS, np.inf)
        penalty_SS[0, 0] = 0  # the first token has only itself to look at
        self.register_buffer("penalty_SS", paddle.to_tensor(penalty_SS, "float32"), False)

    def forward(self, hidden_BSD: Tensor) -> Tensor:
        normed_BSD = self.norm(hidden_BSD)
        # With one head, the key and output projections fold into these two.
        logits_BSS = paddle.matmul(self.query(normed_BSD), normed_BSD, transpose_y=True)
        shares_BSS = functional.softmax(logits_BSS / hidden_BSD.shape[-1] - self.penalty_SS)
        return hidden_BSD + shares_BSS @ self.value(normed_BSD)


class MixtureOfExperts(nn.Layer):
    """A router and its experts, with their residual. No token is dropped."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        experts, size = config.num_experts, config.hidden_size
        self.norm = nn.LayerNorm(size)
        self.router = QuantileRouter(
            size,
            experts,
            config.top_k,
            score=config.score,
            renormalize=True,
            method="k3" if config.balance == "k3" else "margin",
            jitter=config.jitter,
        )
        self.up = self.create_parameter([experts, size, config.expert_size])
        self.down = self.create_parameter([experts, config.expert_size, size])

    def forward(self, hidden_BSD: Tensor) -> Tensor:
        normed_TD = self.norm(hidden_BSD).flatten(0, 1)
        weights_TK, indices_TK = self.router(normed_TD)
        outputs_TKD = self._run_experts(normed_TD, indices_TK)
        mixed_T1D = weights_TK.unsqueeze(1) @ outputs_TKD
        return hidden_BSD + mixed_T1D.reshape(hidden_BSD.shape)

    def _run_experts(self, normed_TD: Tensor, indices_TK: Tensor) -> Tensor:
        """Sort the T x K choices by expert, run each expert on its rows, and sort back."""
        choices = indices_TK.numpy().astype(np.int16).ravel()
        order = np.argsort(choices, kind="stable")
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        busy, loads = np.unique(choices, return_counts=True)

        inputs = paddle.gather(normed_TD, paddle.to_tensor(order // indices_TK.shape[1]))
        ups, downs = self.up.unbind(), self.down.unbind()
        outputs = [
            functional.relu(rows @ ups[expert]) @ downs[expert]
            for expert, rows in zip(busy, inputs.split(loads.tolist()), strict=True)
        ]
        in_place = paddle.gather(paddle.concat(outputs), paddle.to_tensor(back))
        return in_place.reshape([*indices_TK.shape, -1])
