"""What the report predicts for spare slots, and when it advises them."""

import re

import numpy as np
import pytest

from paddle_qb.placement.shape import Shape
from paddle_qb.placement.spare_forecast import forecast_spare_slots
from tests.single_card.report.contents import line, said
from tests.support.expert_loads import granite_file, granite_loads, write_loads
from tests.support.live_placement import granite_steps, peak_under, replay

ONE_BUSY = np.tile([5900] + [300] * 7, (1, 48, 1))  # 1.7x on 2 ranks, wherever it is
TRAINED = {"observed": np.array([True]), "trained": np.array([True]), "updated": False}


def advice_for(folder, loads, per_step=8, **fields):
    return said(write_loads(folder, loads, ranks=2, per_step=per_step, **TRAINED | fields))


def test_a_slot_is_advised_where_one_expert_exceeds_a_ranks_share(tmp_path):
    advice = advice_for(tmp_path, 10 * ONE_BUSY)[-1]
    assert advice.startswith("warn: Next: place the experts and copy the busy ones.")
    assert "place=True and spare=1" in advice and "| place: true\nspare: 1 |" in advice
    assert "1.00x with spare=1 and 1.00x with spare=2" in advice
    # From 68,000 rows to 40,000, and a copy's 20,000 are spread over 8 micro-batches.
    assert f"spare=1 saves {1 - 42_500 / 68_000:.0%}" in advice


@pytest.mark.parametrize(("per_step", "is_advised"), [(1, False), (4, False), (16, True)])
def test_it_takes_enough_tokens_a_step_to_pay_for_the_traffic(tmp_path, per_step, is_advised):
    words = advice_for(tmp_path, ONE_BUSY, per_step)
    assert ("spare: 1" in words[-1]) == is_advised
    prediction = line(words, "Copies of busy experts")
    assert (
        "1.00x with spare=1" in prediction and ("do not clearly save" in prediction) != is_advised
    )


def test_nothing_is_said_of_slots_where_placing_evens_the_ranks(tmp_path):
    loads = 100 * np.tile([2400, 2400, 1000, 1000, 300, 300, 300, 300], (1, 48, 1))
    words = advice_for(tmp_path, loads)
    assert "place=True" in words[-1] and "spare=" not in " ".join(words)


@pytest.mark.parametrize("spare", [0, 1])
def test_a_job_is_never_told_to_set_what_it_has(tmp_path, spare):
    tables = {"slots": [np.arange(8)], "copies": [np.full((2, spare), -1) if spare else None]}
    words = " ".join(advice_for(tmp_path, 10 * ONE_BUSY, **tables))
    assert "place=True" not in words and ("spare=1" in words) == (spare == 0)


def test_a_busy_expert_that_is_another_in_the_later_loads_gains_nothing():
    loads = np.full((48, 32), 1000)
    loads[:32, 0] = loads[32:, 17] = 100_000
    forecast = forecast_spare_slots([loads], Shape(32, 8), 100)
    assert forecast.advised == 0 and forecast.peaks[1] > 3


def test_too_few_micro_batches_give_no_prediction():
    assert forecast_spare_slots([ONE_BUSY[0, :11]], Shape(8, 2), 8) is None


@pytest.mark.skipif(not granite_file("granite-loads.npz"), reason="needs $PADDLE_QB_ROUTERS")
def test_on_granite_the_prediction_is_what_the_policy_then_reaches(tmp_path):
    observed, unseen = granite_loads("loads", one_domain=True)
    advice = said(write_loads(tmp_path, observed, ranks=16, per_step=32))[-1]
    assert "spare: 1" in advice
    predicted = float(re.search(r"([\d.]+)x with spare=1", advice)[1])
    tables = [replay(layer, Shape(32, 16), 1)[-1].table for layer in granite_steps(56, seed=1)]
    assert peak_under(unseen, tables) == pytest.approx(predicted, abs=0.015)
