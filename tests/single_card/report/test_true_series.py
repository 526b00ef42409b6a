"""Each figure and step of a verdict, against the series that the run really had."""

import re
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.cli import main
from tests.single_card.report.contents import line, said
from tests.single_card.report.test_next_step import as_the_shell_reads
from tests.support.expert_loads import granite_file
from tests.support.granite_runs import KINDS, disagreements, write_granite_run
from tests.support.run_logs import with_max_vio, write_run


@pytest.mark.slow
@pytest.mark.skipif(not granite_file("granite-logits.npz"), reason="needs $PADDLE_QB_ROUTERS")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("steps", "seed"), [(500, 0), (40, 1), (147, 2), (73, 3)])
def test_the_verdict_on_a_trained_routers_scores(tmp_path, kind, steps, seed):
    assert not disagreements(tmp_path, write_granite_run(tmp_path, kind, steps, seed))


@pytest.mark.parametrize("seed", range(40))
def test_the_verdict_on_any_row_of_levels_and_spikes(tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(6, 120, random.integers(1, 5))
    is_bad = (np.arange(len(lengths)) + seed) % 2 == 1
    levels = np.where(is_bad, *random.uniform([[1.2], [0.05]], [[4], [0.2]], (2, len(lengths))))
    true = np.repeat(levels, lengths) * random.lognormal(0, random.uniform(0, 0.15), lengths.sum())
    onset, steady = int(lengths[:-1].sum()) + 1, true.copy()
    if lengths[-1] > 40 and not is_bad[-1]:
        true[-random.integers(10, 30)] = 6  # a spike, which must not count
    write_run(tmp_path, lambda step: {"a": with_max_vio(true[step - 1])}, range(1, len(true) + 1))
    words = said(tmp_path)
    state = re.search(
        r"(Unbalanced in 1 of 1 layer|Balanced.*) since step (\d+)", " ".join(words[:1])
    )
    assert (state[1].startswith("Un"), int(state[2])) == (is_bad[-1], onset)
    figure, first, last = re.findall(r"\d[\d.]*", line(words, "Worst MaxVio"))
    assert (int(first) >= onset, int(last)) == (True, len(true))
    assert float(figure) == pytest.approx(steady[int(first) - 1 :].mean(), rel=0.02)
    if len(lengths) > 2 and not is_bad[-1]:
        assert f"steps {onset - lengths[-2]} to {onset - 1}," in line(words, "has recovered")


@pytest.mark.parametrize("ranks", [None, 4])
def test_forty_default_steps_end_in_advice_that_works_as_printed(
    tmp_path, monkeypatch, capsys, ranks
):
    """Each step's one micro-batch favours the first or the second half of the experts."""
    monkeypatch.chdir(tmp_path)
    paddle.seed(0)
    balancer = qb.Balancer(16, 2)
    balancer.frozen, balancer.routed_layer.came_trained = True, True
    callback = qb.QuantileBalancingCallback(log_dir="run", expert_parallel=ranks)
    for step in range(40):
        balancer(
            paddle.rand([512, 16]) + 0.3 * (paddle.arange(16) // 8 == step % 2).astype("float32")
        )
        callback.step(balancer)
    callback.close()
    _, pasted, promise, *_ = said(Path("run"))[-1].split(" | ")
    assert main(as_the_shell_reads(pasted)[1:]) == 0
    now, placed = re.findall(r"([\d.]+)x", promise)
    assert float(now) > 1.8 and float(placed) < 1.2
    assert {now, placed} <= set(re.findall(r"([\d.]+)x", capsys.readouterr().out))
    assert Path("placement.json").is_file()
