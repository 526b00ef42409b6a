import math

import paddle
import paddle.distributed as dist
import pytest

from paddle_qb import log
from paddle_qb.telemetry import reduce_metrics
from tests.support.metrics import assert_metrics_come_from, log_one_step
from tests.support.ranks import alone, from_every_rank


def mine(*by_rank):
    return by_rank[dist.get_rank()]


def test_maxima_and_minima_are_not_averaged():
    metrics = {"longest": paddle.to_tensor(mine(400, 900)), "shortest": mine(8, 32)}
    reduced = reduce_metrics(metrics, {"longest": "max", "shortest": "min"})
    assert reduced == {"longest": 900, "shortest": 8}


def test_ranks_weigh_by_their_samples():
    loss = (paddle.to_tensor([mine(10.0, 8.0)]), mine(1, 8))
    assert reduce_metrics({"loss": loss}) == {"loss": 2}


@pytest.mark.parametrize(
    ("metrics", "reductions", "cause"),
    [
        ({"loss": 1, "extra": 1}, None, "'extra' is missing on rank 0"),
        ({}, None, "'loss' is missing on rank 1"),
        ({"loss": "text"}, None, "on rank 1, metric 'loss'"),
        ({"loss": 1}, {"loss": "median"}, "on rank 1, unknown reductions"),
        ({"loss": 1}, {"loss": "max"}, "reductions of .'loss'. differ"),
    ],
)
def test_one_ranks_mistake_is_the_same_error_on_both(metrics, reductions, cause):
    with pytest.raises(ValueError, match=cause) as error:
        reduce_metrics(*mine(({"loss": 1}, None), (metrics, reductions)))
    assert len(set(from_every_rank(str(error.value)))) == 1


@pytest.mark.parametrize("values", [(math.nan, 1.0), (1.0, math.nan)])
def test_nan_wins_on_either_rank(values):
    assert math.isnan(reduce_metrics({"norm": mine(*values)}, {"norm": "max"})["norm"])


def test_keys_may_come_in_any_order():
    assert reduce_metrics(mine({"a": 1, "b": 10}, {"b": 30, "a": 3})) == {"a": 2, "b": 20}


def test_the_world_is_the_default_and_group_overrides_it():
    assert_metrics_come_from([0, 1])
    assert reduce_metrics({"loss": mine(1, 2)}, group=alone()) == {"loss": mine(1, 2)}


def test_a_warning_appears_once_a_job_even_if_rank_0_never_meets_it(our_warnings, monkeypatch):
    monkeypatch.setattr(log, "_SECONDS_FOR_RANK_0", 25)  # however late a busy machine makes it
    log.warn_once("both", "both")
    monkeypatch.setattr(log, "_SECONDS_FOR_RANK_0", 0.1)
    if dist.get_rank() == 1:
        log.warn_once("only 1", "only 1")
    log.warn_once("own", "own", this_rank=True)
    assert from_every_rank(our_warnings()) == [["both", "own"], ["only 1", "own"]]


def test_one_rank_writes_the_run_log(shared_folder):
    (record,) = log_one_step(shared_folder)
    assert record["tokens"] == [16]
