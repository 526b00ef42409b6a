"""The all-reduce's schedule, run on symbols: a chunk is the set of ranks that it sums."""

import math

import numpy as np
import paddle
import pytest

from paddle_qb.stragglers.plan import late_rank
from paddle_qb.stragglers.plan.late_rank import NOBODY, rounds_after_arrival, turns
from paddle_qb.stragglers.remedies import all_reduce_around


def run_on_symbols(ranks, rounds):
    """Whether every chunk ends, on every rank, with each rank's term just once."""
    term = np.packbits(np.eye(ranks, 256, dtype=bool), axis=1).view(np.uint64)
    sums = np.repeat(term, ranks - 1, axis=0)  # a row for each rank and chunk
    for source, chunk, adds in rounds:
        to = (source != NOBODY).nonzero()[0]
        sender, its_chunk = source[to], chunk[to]
        assert np.bincount(sender).max() == 1, "a rank sends twice in a round"
        assert (adds[sender] | (chunk[sender] != its_chunk)).all(), "it is replaced as it is sent"
        rows = to * (ranks - 1) + its_chunk
        sent = sums.take(sender * (ranks - 1) + its_chunk, axis=0)
        if adds.any():
            own = sums.take(rows, axis=0) * adds[to, None]
            assert not (sent & own).any(), "a term is counted twice"
            sent |= own
        sums.view("V32").put(rows, sent.view("V32"))
    return (sums == np.bitwise_or.reduce(term)).all()


def may_deadlock(rounds, turns=turns):
    """It cannot if each transfer has a turn in which its two ranks have nothing else to do."""
    source = np.stack([round_.source for round_ in rounds])
    number, receiver = (source != NOBODY).nonzero()
    turn = turns(source)
    sending_turn = np.full(source.shape, NOBODY)
    sending_turn[number, source[number, receiver]] = turn[number, receiver]
    return ((turn == sending_turn) | (turn < 0))[number, receiver].any()


def check(ranks):
    before, after = list(late_rank.before_arrival(ranks)), list(late_rank.after_arrival(ranks))
    assert all(one.source[-1] == NOBODY and ranks - 1 not in one.source for one in before)
    assert run_on_symbols(ranks, before + after), ranks
    assert not may_deadlock(before + after), ranks
    fewest = ranks - 2 + math.ceil(math.log2(ranks))
    assert fewest <= len(after) <= fewest + (ranks.bit_count() > 1), ranks


def test_small_schedules_sum_rightly_in_few_rounds_and_never_deadlock():
    for ranks in range(2, 33):
        check(ranks)


@pytest.mark.slow
def test_so_do_all_up_to_256_ranks():
    for ranks in range(33, 257):
        check(ranks)


def test_the_checks_catch_a_lost_round_a_repeated_one_and_ranks_that_all_send_first():
    rounds = [*late_rank.before_arrival(6), *late_rank.after_arrival(6)]
    assert not run_on_symbols(6, rounds[:-1])
    with pytest.raises(AssertionError, match="counted twice"):
        run_on_symbols(6, [rounds[0], *rounds])
    assert may_deadlock(rounds, turns=np.zeros_like)


def test_the_rounds_after_arrival_are_the_papers():
    assert [rounds_after_arrival(ranks) for ranks in (2, 4, 8, 16)] == [1, 4, 9, 18]


def test_one_rank_keeps_its_tensor():
    tensor = paddle.arange(5)
    all_reduce_around(tensor, late_rank=0)
    assert tensor.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("make", "late", "cause"),
    [
        (lambda: paddle.ones([4]), 1, r"one of the global ranks \[0\], not 1"),
        (lambda: paddle.ones([4]), None, "not None"),
        (lambda: np.ones(4), 0, "must be a paddle.Tensor"),
        (lambda: paddle.ones([4, 4])[:, 1], 0, "contiguous"),
        (lambda: paddle.ones([4], "bool"), 0, "cannot sum"),
        (lambda: paddle.ones([4]).cpu().astype("bfloat16"), 0, "cannot sum"),
    ],
)
def test_bad_input_is_refused(make, late, cause):
    with pytest.raises(ValueError, match=cause):
        all_reduce_around(make(), late_rank=late)
