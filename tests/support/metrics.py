"""What the tests of metrics and of the run log on real ranks share."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.distributed.communication import stream

import paddle_qb as qb
from paddle_qb.telemetry import read_records, reduce_metrics

_COLLECTIVES = ("all_gather", "all_reduce", "broadcast", "gather", "reduce", "scatter")


@contextmanager
def counted_collectives():
    """Yields a list that gains the name of each collective. They stay real."""
    calls = []

    def watch(name, real):
        return lambda *args, **options: (calls.append(name), real(*args, **options))[1]

    with ExitStack() as patches:
        for name in _COLLECTIVES:
            watched = watch(name, getattr(stream, name))
            patches.enter_context(mock.patch.object(stream, name, watched))
        yield calls


def assert_metrics_come_from(ranks):
    """Each of these ranks counts once and no other does, in two collectives for 100 keys."""
    metrics = {f"key {index}": 2 ** dist.get_rank() for index in range(100)}
    with counted_collectives() as calls:
        reduced = reduce_metrics(metrics, dict.fromkeys(metrics, "sum"))
    assert reduced == dict.fromkeys(metrics, sum(2**rank for rank in ranks))
    assert calls == ["all_gather"] * 2


def log_one_step(folder, layer="gate"):
    """Every rank routes 8 tokens. Returns the `balance` records of the whole job."""
    model = paddle.nn.LayerDict({layer: qb.Balancer(16, 2, sequence_parallel=False)})
    model[layer](paddle.rand([8, 16]))
    callback = qb.QuantileBalancingCallback(log_dir=folder)
    callback.step(model)
    callback.close()
    dist.barrier()
    # The reader would hide a second writer, whose lines look like those of a resume.
    lines = sum(len(path.read_text().splitlines()) for path in folder.glob("*.jsonl"))
    assert lines == len(list(read_records(folder)))
    return list(read_records(folder, "balance"))
