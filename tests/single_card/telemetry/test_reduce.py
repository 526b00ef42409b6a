import itertools
import math

import numpy as np
import paddle
import pytest

from paddle_qb.telemetry import reduce_gathered, reduce_metrics


def test_keys_are_averaged_whatever_their_names():
    ranks = [{"loss": 1, "length_max": 400}, {"length_max": 900, "loss": 2}]
    assert reduce_gathered(ranks) == {"loss": 1.5, "length_max": 650}


def test_a_key_gets_the_reduction_that_is_named_for_it():
    ranks = [{"most": 400, "least": 8, "all": 2**60}, {"most": 900, "least": 32, "all": 1}]
    reduced = reduce_gathered(ranks, {"most": "max", "least": "min", "all": "sum", "absent": "max"})
    assert reduced == {"most": 900, "least": 8, "all": 2**60 + 1}


@pytest.mark.parametrize("reductions", [None, {"loss": "max"}, {"loss": "sum"}])
def test_a_tuple_always_gives_total_over_count(reductions):
    assert reduce_gathered([{"loss": (10.0, 1)}, {"loss": (8.0, 8)}], reductions) == {"loss": 2}


@pytest.mark.parametrize("how", ["mean", "min", "max", "sum"])
def test_a_list_is_a_pair_where_another_rank_gives_a_tuple(how):
    ranks = [{"loss": (10.0, 1)}, {"loss": [8.0, 8]}]
    assert reduce_gathered(ranks, {"loss": how}) == {"loss": 2}
    assert reduce_gathered(ranks[::-1], {"loss": how}) == {"loss": 2}


def test_a_rank_without_samples_adds_nothing_and_no_samples_at_all_give_nan():
    assert reduce_gathered([{"loss": (0, 0)}, {"loss": (6, 2)}]) == {"loss": 3}
    assert math.isnan(reduce_gathered([{"loss": (0, 0)}])["loss"])


def test_nothing_gives_nothing():
    assert reduce_gathered([]) == reduce_gathered([{}, {}]) == {}


@pytest.mark.parametrize("how", ["mean", "min", "max", "sum"])
@pytest.mark.parametrize(
    "values",
    [(1.0, math.nan, 3.0), (1e16, 1.0, -1e16), (math.inf, -math.inf, 1.0), (1e308, 1e308, -1e308)],
)
def test_the_order_of_the_ranks_never_matters(how, values):
    results = {
        repr(reduce_gathered([{"x": value} for value in order], {"x": how})["x"])
        for order in itertools.permutations(values)
    }
    assert len(results) == 1
    assert results == {"nan"} or not any(map(math.isnan, values))


@pytest.mark.parametrize(
    ("ranks", "reductions", "cause"),
    [
        ([{"a": 1}, {"b": 1}], None, "'a' is missing on rank 1; 'b' is missing on rank 0"),
        ([{"a": 1}] + [{}] * 20, None, "missing on ranks 1-20$"),
        ([{"a": 1}, {"a": (1, 1)}], None, "'a' is a .* pair only on rank 1"),
        ([{"a": 1}], {"a": "median"}, "'a': 'median'"),
        ([{"a": "1.5"}], None, "'a'.*is a str"),
        ([{"a": np.zeros(3)}], None, r"'a'.*shape \[3\]"),
        ({"a": 1}, None, "must be a dict"),
    ],
)
def test_mistakes_are_named(ranks, reductions, cause):
    with pytest.raises(ValueError, match=cause):
        reduce_gathered(ranks, reductions)


def test_one_process_takes_numbers_and_tensors():
    metrics = {
        "bfloat16": paddle.to_tensor(1.5).astype("bfloat16"),
        "pair": (paddle.to_tensor([6.0]), paddle.to_tensor(4)),
        "numpy": np.float32(0.25),
        "flag": True,
    }
    assert reduce_metrics(metrics) == {"bfloat16": 1.5, "pair": 1.5, "numpy": 0.25, "flag": 1}


def test_reductions_must_name_their_keys():
    with pytest.raises(ValueError, match=r"reductions must be a dict .* not 'max'"):
        reduce_gathered([{"size": 1}], "max")


@pytest.mark.parametrize("how", ["min", "max", "sum"])
def test_a_list_is_a_pair_only_where_no_reduction_could_mean_its_items(how):
    ranks = [{"n": [400, 900]}, {"n": [10, 20]}]
    assert reduce_gathered(ranks) == {"n": 410 / 920}
    with pytest.raises(ValueError, match=f"'n': a list is ambiguous under '{how}'"):
        reduce_gathered(ranks, {"n": how})
