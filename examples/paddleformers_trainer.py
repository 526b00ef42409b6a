"""DeepSeek-V3 in PaddleFormers' Trainer: python examples/paddleformers_trainer.py [OUTPUT_DIR]"""

import sys

from tiny_paddleformers import counting_data, tiny_model, training_settings

import paddle_qb as qb


def main(output_dir="runs/paddleformers"):
    model = tiny_model()
    from paddleformers.trainer import Trainer, TrainingArguments

    arguments = TrainingArguments(**training_settings(output_dir))
    trainer = Trainer(model=model, args=arguments, train_dataset=counting_data())
    qb.install(trainer)
    trainer.train()  # each line of its log now has moe_max_vio and other moe_ keys


if __name__ == "__main__":
    main(*sys.argv[1:])
