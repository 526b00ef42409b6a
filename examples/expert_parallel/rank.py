"""One rank: python examples/expert_parallel/rank.py JOB.yaml [SETTING=VALUE ...]

It does what `paddleformers-cli train JOB.yaml` does on each GPU, with the stand-ins that this
machine needs, and says in the end which kernel routed the tokens.
"""

import sys

from examples.stand_ins import gloo, transport
from paddle_qb.balance.discovery import routed_layers
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.kernels.dispatch import describe
from paddle_qb.kernels.routing import Weighting

_ON_CPUS = ["device=cpu", "fp16_opt_level=O1"]  # At O1 a CPU computes in float32.


class NameTheKernel(TrainerHooks):
    def on_train_end(self, args, state, control, model, **_):
        for layer in routed_layers(model).values():
            if layer.estimator:  # Otherwise the job's own router chose the experts.
                # The gate gives our kernel its float32 scores, which need no more weighting.
                place, scores_as_given = layer.bias.read().place, Weighting(score=None)
                print(f"\nkernel: {describe(layer.routing, 'float32', place, scores_as_given)}")


def main():
    print(f"\ntransport: {transport.provide()}")
    transport.allow_paddle_without_muon()
    from paddleformers.cli.launcher import launch
    from paddleformers.trainer.trainer import DEFAULT_CALLBACKS

    DEFAULT_CALLBACKS.append(NameTheKernel())
    sys.argv[1:] = ["train", *sys.argv[1:], *(_ON_CPUS if gloo.is_in_use() else [])]
    launch()


if __name__ == "__main__":
    main()
