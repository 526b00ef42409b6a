"""PaddleFormers' Trainer on two pipeline stages, under 1F1B and with a reshaped schedule."""

from unittest import mock

import numpy as np
import paddle
from paddle.distributed import parallel_helper
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from examples.tiny_paddleformers import stand_in_for_gpu_packages, training_settings
from paddle_qb.stragglers.remedies import reshape_schedule
from tests.support import staged_model as staged

stand_in_for_gpu_packages()
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments  # noqa: E402
from paddleformers.transformers import PretrainedConfig  # noqa: E402


class Reshape(TrainerCallback):
    def __init__(self, trainer, **settings):
        self.trainer, self.settings = trainer, settings

    def on_train_begin(self, *_, **__):
        reshape_schedule(self.trainer.model_wrapped, **self.settings)


def train(arguments, **settings):
    """The weights at the end, and the order of this stage's passes."""
    layers = [lambda inputs: inputs[0], *staged.blocks(), lambda hidden: hidden]
    model = PipelineLayer(layers, num_stages=2, loss_fn=staged.loss_of)
    model.config, model.get_hardware_flops = PretrainedConfig(), lambda: None
    model._prepare_pipeline_inputs_func = lambda parts: [
        ([part["inputs"] for part in parts],),
        [part["labels"] for part in parts],
    ]
    rows = np.random.default_rng(0).normal(size=(64, 2, staged.WIDTH)).astype("float32")
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in rows]
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    constant = paddle.optimizer.lr.StepDecay(0.1, step_size=99)
    trainer = Trainer(model, args=arguments, train_dataset=data, optimizers=(optimizer, constant))
    if settings:
        trainer.add_callback(Reshape(trainer, **settings))
    trainer.train()
    return staged.weights_of(model), trainer.model_wrapped.get_static_scheduler()


def test_a_callback_reshapes_the_schedule_and_the_weights_stay_those_of_1f1b(shared_folder):
    pipeline = {"pipeline_model_parallel_size": 2, "gradient_accumulation_steps": 6}
    on_gloo = {"batch_p2p_comm": False, "partial_send_recv": False}
    options = training_settings(
        str(shared_folder), max_steps=2, max_grad_norm=0, per_device_train_batch_size=4
    )
    # They leave fleet alone if the ranks are connected already, as they are in a shared launch.
    with mock.patch.object(parallel_helper, "_is_parallel_ctx_initialized", lambda: False):
        arguments = TrainingArguments(**options, **pipeline, **on_gloo)
    usual, _ = train(arguments)
    weights, order = train(
        arguments, forward=[1, 1], backward=[2, 2], link_delays=[2.5], max_in_flight=4
    )
    np.testing.assert_equal(weights, usual)
    assert paddle.distributed.get_rank() > 0 or order.startswith("f0;f1;f2;f3;b0")
