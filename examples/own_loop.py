"""A mixture-of-experts layer in a loop of your own: python examples/own_loop.py"""

import paddle

import paddle_qb as qb

HIDDEN, EXPERTS, TOP_K = 32, 16, 2


class MixtureOfExperts(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.router = qb.QuantileRouter(HIDDEN, EXPERTS, TOP_K, renormalize=True)
        self.experts = self.create_parameter([EXPERTS, HIDDEN, HIDDEN])

    def forward(self, tokens):
        weights, indices = self.router(tokens)
        # Every expert sees every token here, for brevity. A real layer dispatches by `indices`.
        outputs = paddle.einsum("th,eho->teo", tokens, self.experts)
        shares = paddle.nn.functional.one_hot(indices, EXPERTS) * weights.unsqueeze(-1)
        return (outputs * shares.sum(1).unsqueeze(-1)).sum(1)


def train(model, steps=20):
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    callback = qb.QuantileBalancingCallback()
    for step in range(1, steps + 1):
        tokens = paddle.randn([1024, HIDDEN]) + 1  # a common direction favours a few experts
        loss = (model(tokens) - tokens.tanh()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        stats = callback.step(model)
        print(f"step {step}: {stats.tokens[0]} tokens, MaxVio {stats.max_vio[0]:.3f}")


if __name__ == "__main__":
    paddle.seed(0)
    train(MixtureOfExperts())
