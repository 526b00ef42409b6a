"""`paddle-qb train`, data-parallel."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_qb.demo.config import Config, read_config
from paddle_qb.demo.corpus import Corpus
from paddle_qb.demo.model import LanguageModel
from paddle_qb.demo.training import Training
from paddle_qb.parallel.objects import on_rank_0
from tests.single_card.demo.tiny import checkpoints, logged_losses, train, write_inputs


def shared_inputs(folder, **changes):
    return on_rank_0(lambda: write_inputs(folder, **changes))


def test_a_step_sees_the_whole_batch_and_the_ranks_stay_alike(shared_folder):
    config = Config(**read_config(shared_inputs(shared_folder)))
    corpus = Corpus(config)
    alone, training = LanguageModel(config, corpus.vocabulary_size), Training(config, corpus)
    assert training.step() == pytest.approx(alone(paddle.to_tensor(corpus.batch(1))).item())
    load = alone.layers[0].moe.router.balancer.counts.load
    assert training.recent_loads.tolist() == [[load.tolist()]]

    training.step()
    arrays = []
    dist.all_gather_object(arrays, training.checkpoint().arrays)
    np.testing.assert_equal(*arrays)


@pytest.mark.parametrize("balance", ["margin", "sign"])
def test_a_resume_is_bit_for_bit(shared_folder, balance):
    config = shared_inputs(shared_folder, balance=balance)
    whole, broken = shared_folder / "whole", shared_folder / "broken"
    assert train(whole, "--config", config) == 0
    assert train(broken, "--config", config, "--steps", 3) == 0
    assert train(broken, "--resume", "--steps", 8) == 0
    assert checkpoints(broken)[-1].read_bytes() == checkpoints(whole)[-1].read_bytes()
    assert logged_losses(broken) == logged_losses(whole)
    assert len(logged_losses(whole)) == 8


def test_every_rank_gets_the_same_one_line_error(shared_folder, capsys):
    assert train(shared_folder / "run", "--config", shared_inputs(shared_folder, batch_size=7)) == 2
    assert "batch_size 7 cannot be split among 2 ranks" in capsys.readouterr().err
    assert train(shared_folder / "run", "--text", shared_folder / "lost.txt") == 2
    assert "lost.txt: No such file" in capsys.readouterr().err
