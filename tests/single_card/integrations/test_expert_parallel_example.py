"""A short version of `make expert-parallel`, and of the jobs in docs/tutorial.md."""

import re

import numpy as np
import pytest
from safetensors import safe_open
from visualdl import LogReader

from paddle_qb.cli import main
from paddle_qb.telemetry import read_records
from tests.support.launch import ROOT, launch

pytestmark = pytest.mark.slow

STEPS, TOKENS = 40, 2 * 4 * 128
FIRST_MOVE = 26  # the step after which it comes


def saved_biases(folder):
    files = [safe_open(path, "numpy") for path in folder.glob("*.safetensors")]
    names = [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in range(2)]
    return np.array([file.get_tensor(name) for file in files for name in {*names} & {*file.keys()}])


def series(folder, kind, field):
    return np.array([record[field] for record in read_records(folder / "paddle_qb", [kind])])


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Its folder and its output. The job `placed` is left out, as `copies` moves experts too."""
    out = tmp_path_factory.mktemp("example") / "run"
    options = ["--ranks=2", f"--steps={STEPS}", f"--out={out}", "--visualdl"]
    options += ["--jobs", "stock", "copies", "paddle_qb"]
    return out, launch("-m", "examples.expert_parallel", *options, ranks=1, timeout=800).logs[0]


def test_it_trains_the_stock_job_and_the_balanced_one(example):
    out, printed = example
    assert "  kernel: native" in printed and (out / "report.html").exists()

    max_vio = {}
    for job in "stock", "paddle_qb":
        records = list(read_records(out / job / "paddle_qb", ["balance"]))
        assert [record["tokens"] for record in records] == [[TOKENS] * 2] * STEPS
        assert records[-1]["observed"] == [job == "stock"] * 2
        assert (records[-1]["expert_parallel"], records[-1]["expert_parallel_assumed"]) == (
            2,
            False,
        )
        max_vio[job] = np.mean([record["max_vio"] for record in records[STEPS // 2 :]])

        trainers_log = (out / job / "workerlog.0").read_text()
        first_loss = float(re.search(r" loss: ([\d.]+)", trainers_log)[1])
        held_out = float(re.search(r" eval_loss: ([\d.]+)", trainers_log)[1])
        assert held_out < first_loss
        peak = np.mean([record["rank_peak"] for record in records])
        shown = re.search(rf"^{job} +(\S+) +\S+ +(\S+)$", printed, re.MULTILINE).groups()
        assert list(map(float, shown)) == pytest.approx([peak, held_out], abs=0.006)

    assert max_vio["paddle_qb"] < max_vio["stock"]
    # The stock job's own rule has run: it moves a bias by 0.001 in a step.
    assert 0.002 < np.abs(saved_biases(out / "stock")).max() < 0.0011 * STEPS


def test_placing_from_yaml_evens_out_the_ranks_and_keeps_the_losses(example):
    out, printed = example
    assert re.search(r"^  Moved \d+ expert.* cop", printed, re.MULTILINE)
    stock, copies = (series(out / job, "balance", "rank_peak") for job in ("stock", "copies"))
    assert copies[FIRST_MOVE:].mean() < 1.1 < stock[FIRST_MOVE:].mean()

    def losses(job):
        log = (out / job / "workerlog.0").read_text()
        return [float(loss) for loss in re.findall(r" (?:eval_)?loss: ([\d.]+)", log)]

    assert len(losses("stock")) >= 5
    assert losses("copies") == pytest.approx(losses("stock"), rel=1e-4)


def test_the_report_tells_the_stock_job_to_place(example, tmp_path, capsys):
    log = example[0] / "stock" / "paddle_qb"
    assert not main(["report", str(log), "-o", str(tmp_path / "report.html")])
    assert "place=True" in capsys.readouterr().out


def test_the_stock_jobs_log_gives_a_map_for_a_server(example, tmp_path, capsys):
    log, file = example[0] / "stock" / "paddle_qb", tmp_path / "map.json"
    assert not main(["place", str(log), "--spare=1", "--format=sglang", "-o", str(file)])
    assert file.exists() and "--init-expert-location" in capsys.readouterr().out


def test_visualdl_gets_the_charts_that_the_docs_name(example):
    (file,) = (example[0] / "copies" / "visualdl").glob("vdlrecords.*")
    tags = LogReader(file_path=str(file)).get_tags()["scalar"]
    named = re.findall(r"`(train/moe_\w+)`", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert named and set(named) <= set(tags)
