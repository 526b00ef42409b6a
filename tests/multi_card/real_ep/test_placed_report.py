"""The report of a real EP job, before and after it takes the advice to place."""

import re

import numpy as np
import paddle.distributed as dist
import pytest
import yaml

from paddle_qb.report import ranks, write_report
from paddle_qb.report.reading import read_run
from paddle_qb.telemetry import read_records
from tests.support.ranks import from_every_rank

STEPS = 20  # By default the experts first move after step 10, and step 20 is a log step.


def first_screen(folder):
    dist.barrier()
    words = write_report(folder, folder / "report.html") if dist.get_rank() == 0 else None
    return from_every_rank(words)[0].partition("\n\nDetails")[::2]


def number(words, label):
    """Its figure, and the steps that it is for."""
    figure, note = re.search(rf"{label} +([\d.]+)x(.*)", words).groups()
    return float(figure), [int(step) for step in re.findall(r"\d+", note)]


def test_the_advice_to_place_works_as_printed_and_its_moves_are_shown(train, shared_folder):
    def observed(name, **options):
        options |= {"observe": True, "log_dir": shared_folder / name}
        return train("deepseek-deepep", options, max_steps=STEPS), *first_screen(options["log_dir"])

    stock, words, details = observed("stock")
    advice = " ".join((words + details).split())
    assert re.search(r"place the experts, for \d+% less .* Give install place=True", advice)
    assert "Without placement" not in words

    setting = yaml.safe_load(re.search(r"^ +(place: .*)", words + details, re.MULTILINE)[1])
    placed, words, details = observed("placed", **setting)
    assert "place=True" not in words + details and "paddle-qb place" not in words + details
    moves = list(read_records(shared_folder / "placed", "move"))
    assert moves and f" experts in {len(moves)} move" in details
    for move in moves:
        assert f"After step {move['step']}: {move['experts']} experts of" in details
        assert f"{move['size'] / 1e3:,.1f} kB in " in details

    # The rows were counted inside the experts, without paddle_qb.
    with_placement, steps = number(words, "Busiest of 2 ranks")
    now = slice(steps[0] - 1, steps[-1])
    (true_placed, true_stock), *_ = from_every_rank([x.rank_peak[now] for x in (placed, stock)])
    assert steps[0] > moves[-1]["step"]
    assert with_placement == pytest.approx(true_placed.mean(), abs=0.006)
    assert number(words, "Without placement")[0] == pytest.approx(true_stock.mean(), abs=0.006)
    assert true_placed.mean() < true_stock.mean() - 0.05

    rows = placed.rows.sum(axis=(0, 4, 5))  # [EP ranks, steps, layers]
    for index, layer in enumerate(read_run(shared_folder / "placed", "run").layers):
        computed = rows[:, [each.step - 1 for each in layer.snapshots], index].T
        shares = computed / computed.mean(axis=1, keepdims=True)
        np.testing.assert_allclose(ranks.rank_shares(layer.snapshots, 2), shares)
