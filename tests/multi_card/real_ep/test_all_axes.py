"""EP, moe_sharding, a pipeline and sequence-parallel TP at once, on eight ranks."""

import re

import numpy as np
import paddle.distributed as dist

from paddle_qb.cli import main
from paddle_qb.report.reading import read_run
from tests.support.ranks import from_every_rank
from tests.support.real_ep_checks import assert_observes_and_balances


def test_it_observes_and_balances(train):
    assert_observes_and_balances(train, "glm-deepep")


def test_the_report_shows_both_stages_busiest_ranks(train, shared_folder, capsys):
    log, page = shared_folder / "log", shared_folder / "report.html"
    run = train("deepseek-deepep", {"observe": True, "log_dir": log, "log_every": 1})
    everyone = from_every_rank((run.trainer.args.pipeline_parallel_rank, run.rank_peak[:, 0]))
    if dist.get_rank() == 0:
        by_stage = dict(reversed(everyone))  # The first rank of each stage writes its log.
        computed = np.array([by_stage[0], by_stage[1]])  # [layers, steps]
        logged = [layer.series["rank_peak"] for layer in read_run(log, "run").layers]
        np.testing.assert_allclose(logged, computed, rtol=1e-3)
        assert main(["report", str(log), "-o", str(page)]) == 0
        assert re.search(rf"ranks +{computed.mean():.2f}x  steps 1 to 2", capsys.readouterr().out)
