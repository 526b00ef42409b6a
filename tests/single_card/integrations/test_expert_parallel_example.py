"""A short version of `make expert-parallel`."""

import re

import numpy as np
import pytest
from safetensors import safe_open

from paddle_qb.telemetry import read_records
from tests.support.launch import launch

STEPS, TOKENS = 12, 2 * 4 * 128


def saved_biases(folder):
    files = [safe_open(path, "numpy") for path in folder.glob("*.safetensors")]
    names = [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in range(2)]
    return np.array([file.get_tensor(name) for file in files for name in {*names} & {*file.keys()}])


@pytest.mark.slow
def test_it_trains_the_stock_job_and_the_balanced_one(tmp_path):
    out = tmp_path / "run"
    options = ["--ranks=2", f"--steps={STEPS}", f"--out={out}"]
    (printed,) = launch("-m", "examples.expert_parallel", *options, ranks=1, timeout=600).logs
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
