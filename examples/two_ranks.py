"""The same loop on two data-parallel ranks. The callback finds the ranks by itself.

    python -m paddle.distributed.launch --devices 0,1 examples/two_ranks.py

Without GPUs:

    PADDLE_DISTRI_BACKEND=gloo GLOO_SOCKET_IFNAME=lo python -m paddle.distributed.launch \\
        --host 127.0.0.1 --nproc_per_node 2 examples/two_ranks.py
"""

import paddle
import paddle.distributed as dist
from own_loop import MixtureOfExperts, train

if __name__ == "__main__":
    dist.init_parallel_env()
    paddle.seed(dist.get_rank())  # each rank draws other tokens
    model = MixtureOfExperts()
    train(paddle.DataParallel(model))
    print("bias:", model.router.balancer.bias.tolist())
