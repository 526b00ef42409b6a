import numpy as np
import paddle
import pytest

from paddle_qb.demo.config import Config
from tests.single_card.demo.tiny import SETTINGS
from tools import bench_balance
from tools.balance_trial import Trial, TrialTraining, auxiliary_loss, noise_floor


def test_the_floor_keeps_the_noise_and_drops_a_steady_imbalance():
    loads = np.random.default_rng(0).multinomial(8000, [1 / 8] * 8, size=4000)
    balanced = (loads.max(-1) / 1000 - 1).mean()
    tilted = loads + np.array([500, -500] * 4)
    assert noise_floor(tilted) == pytest.approx(balanced, rel=0.02)


def test_the_auxiliary_loss_is_one_when_uniform_and_e_when_collapsed():
    scores = paddle.eye(4)
    assert auxiliary_loss(scores, paddle.arange(4)[:, None]).item() == 1
    assert auxiliary_loss(scores[:1], paddle.zeros([1, 1], "int64")).item() == 4


def test_the_auxiliary_loss_reaches_the_gate():
    gates = []
    for weight in (0, 1):
        training = TrialTraining(Trial(Config(**SETTINGS), auxiliary_weight=weight))
        training.step()
        gates.append(training.model.layers[0].moe.router.gate.weight.numpy())
    assert not np.allclose(*gates)


def test_the_tied_scenarios_do_tie():
    training = TrialTraining(Trial(Config(**SETTINGS), bfloat16=True, repeats=True))
    training.step()
    [(scores, _)] = training.routed.values()
    tokens = training.corpus.batch(1)[:, :-1]
    assert scores.dtype == paddle.bfloat16
    assert len(np.unique(scores.numpy(), axis=0)) == len(np.unique(tokens))


@pytest.mark.slow
def test_it_prints_its_tables_and_trains_each_run_once(tmp_path, capsys):
    arguments = [f"--out={tmp_path}", "--seeds=1", "--steps=8", "--only=softmax: (margin|k3)"]
    bench_balance.main(arguments)
    first = capsys.readouterr()
    bench_balance.main(arguments)
    assert capsys.readouterr() == (first.out, "")
    assert first.out.count("| softmax |") == 4
