"""Uses all that holds a process group or a thread, and reports what is left as the process ends."""

import ctypes
import os
import sys

# C runs its exit handlers last to first, so this follows Python's end and Paddle's destructors.
libc, me = ctypes.CDLL(None), f"/proc/{os.getpid()}"
libc.strdup.restype = ctypes.c_void_p
report = f"echo left: $(ls {me}/task | wc -l) thread, $(ls -l {me}/fd | grep -c socket:) sockets"
libc["__cxa_atexit"](libc.system, ctypes.c_void_p(libc.strdup(report.encode())), None)

import paddle  # noqa: E402
import paddle.distributed as dist  # noqa: E402

import paddle_qb as qb  # noqa: E402
from paddle_qb.log import warn_once  # noqa: E402
from paddle_qb.parallel import pack, unpack  # noqa: E402
from paddle_qb.stragglers.remedies import all_reduce_around, evict  # noqa: E402
from paddle_qb.telemetry import reduce_metrics  # noqa: E402

dist.init_parallel_env()
folder, router = sys.argv[1], qb.QuantileRouter(8, 8, 2)
balancing = qb.QuantileBalancingCallback(log_dir=folder)
stragglers = qb.StragglerCallback(log_dir=folder, balancing=balancing, every=2)
evict(stragglers, folder)
for _ in range(4):
    hidden = [paddle.randn([length, 8]) for length in (9, 5)]
    hidden[0].stop_gradient = False
    packed = pack(hidden, cp_size=2, cp_rank=dist.get_rank())
    weights, _ = router(packed.values, packed.mask)
    loss = unpack(weights, packed.plan, group=dist.get_group(), sum_gradients=True)[0].sum()
    loss.backward(retain_graph=True)
    loss.backward()
    balancing.step(router, metrics=reduce_metrics({"loss": loss}))
    stragglers.step(router)
all_reduce_around(paddle.ones([4]), late_rank=1)
warn_once("test", "A warning asks the job's store.")
dist.barrier()
