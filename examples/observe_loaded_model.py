"""Measure a model's loads with forward passes alone: python examples/observe_loaded_model.py"""

import paddle
from tiny_paddleformers import counting_data, tiny_model

import paddle_qb as qb


def main(log_dir="runs/observed"):
    model = tiny_model()  # in place of `from_pretrained`
    batches = paddle.to_tensor([row["input_ids"] for row in counting_data(64)]).split(16)

    qb.attach(model, observe=True)
    callback = qb.QuantileBalancingCallback(log_dir=log_dir, log_every=1, expert_parallel=4)
    model.eval()
    with paddle.no_grad():
        for input_ids in batches:
            model(input_ids)
            stats = callback.step(model)
    callback.close()
    print(f"busiest of 4 ranks / mean rank, by layer: {stats.rank_peak.round(2)}")


if __name__ == "__main__":
    main()
