import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.cli import main
from paddle_qb.report import write_report
from paddle_qb.report.one_layer import layers
from paddle_qb.report.reading import read_run
from paddle_qb.telemetry.run_log import RunLogWriter
from tests.single_card.report.contents import cells_of, unpacked
from tests.support.run_logs import EVEN, UNEVEN, stats_of_micro_batches, write_run

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1" / "run"


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def card_of_first_layer(page, title):
    cards = unpacked(data_of(page)["layers"][0]["cards"])
    return next(card for card in cards if card["title"] == title)


def test_every_release_opens_a_log_of_format_1(tmp_path):
    """Never write this fixture again. A new format gets a new one beside it."""
    words = write_report(FORMAT_1, tmp_path / "report.html")
    assert "1: expert 7 (since step 12)" in words
    assert "largest spike is in step 25" in words
    assert "damaged" not in words
    run = read_run(FORMAT_1, "run")
    assert run.steps.tolist() == [1, 10, 20, 30, 31, 40, 50]
    assert run.metrics["loss"][0].tolist() == list(range(1, 51))
    assert run.layers[0].snapshots[-1].load.sum() == 2 * 512


@pytest.mark.slow
def test_it_needs_no_paddle_and_holds_plotly_once(tmp_path):
    script = (
        "import sys; sys.modules['paddle'] = None; from paddle_qb.cli import main; exit(main())"
    )
    other = write_run(tmp_path / "other", lambda _: {"a": EVEN})
    page = tmp_path / "new" / "page.html"
    command = [sys.executable, "-c", script, "report", FORMAT_1, other, "-o", page]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "other: Balanced since step 1." in run.stdout
    assert page.read_text(encoding="utf-8").count("* plotly.js v") == 1


@pytest.mark.slow
def test_without_plotly_it_says_what_to_install(tmp_path):
    script = (
        "import sys; sys.modules['plotly'] = None; from paddle_qb.cli import main; exit(main())"
    )
    command = [sys.executable, "-c", script, "report", FORMAT_1, "-o", tmp_path / "page.html"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, "pip install plotly" in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "absent is not a folder"),
        (["runs/a/balance-0.jsonl"], "is not a folder"),
        (["runs"], "no run log itself, but runs/a does"),
        (["cut"], "none of its lines is a whole record"),
        (["runs/empty"], "give the callback a log_dir"),
        (["runs/a", "-o", "runs/a/balance-0.jsonl"], "ends in .html"),
        (["runs/a", "--expert-parallel", "3"], "3 ranks do not divide the 8 experts"),
        (["runs/a", "--expert-parallel", "0"], "at least 2"),
    ],
)
def test_mistakes_get_one_line_and_no_page(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs" / "a", lambda _: {"a": EVEN}, [1])
    Path("runs/empty").mkdir()
    Path("cut").mkdir()
    Path("cut/balance-0.jsonl").write_text('{"format":1,"attem')
    assert main(["report", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_runs_of_one_name_are_told_apart_and_names_cannot_drive_the_terminal(tmp_path):
    runs = [write_run(tmp_path / name / "log", lambda _: {"\x1b[2J": EVEN}, [1]) for name in "ab"]
    words = write_report([*runs, runs[0]], tmp_path / "page.html")
    assert re.findall(r"^\S+:", words, re.MULTILINE) == ["a/log:", "b/log:"]
    assert r"worst layer is \x1b[2J" in words


@pytest.mark.slow
def test_names_need_not_be_utf_8(tmp_path):
    name = os.fsdecode("专家".encode("gbk"))
    run = write_run(tmp_path / name, lambda _: {name: EVEN, "": EVEN}, [1])
    assert "Balanced" in write_report(run, tmp_path / "page.html")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logged", "asked", "shares"),
    [(2, None, [1.625, 0.375]), (1, None, [2.5, 0.75, 0.5, 0.25]), (4, 2, [1.625, 0.375])],
)
def test_the_load_on_expert_parallel_ranks(tmp_path, logged, asked, shares):
    write_run(tmp_path, lambda _: {"a": UNEVEN}, [1], expert_parallel=logged)
    write_report(tmp_path, tmp_path / "page.html", expert_parallel=asked)
    cells = cells_of(card_of_first_layer(tmp_path / "page.html", "Load on each EP rank"))
    np.testing.assert_allclose(cells[:, 0], shares, atol=0.0051)


@pytest.mark.slow
def test_a_log_of_metrics_alone_or_of_no_tokens_gets_a_page(tmp_path):
    RunLogWriter(tmp_path / "a", "metrics-1").append("metrics", 1, values={"loss": 2})
    write_run(tmp_path / "b", lambda _: {"a": [0] * 8, "b": [0] * 3})
    words = write_report([tmp_path / "a", tmp_path / "b"], tmp_path / "page.html")
    assert "a: No balance records" in words
    assert "b: No verdict on balance" in words


@pytest.mark.slow
def test_a_damaged_straggler_log_costs_only_its_section(tmp_path):
    write_run(tmp_path, lambda _: {"a": EVEN}, [1])
    RunLogWriter(tmp_path, "stragglers").append("straggler_layout", 1, ranks=None)
    words = write_report(tmp_path, tmp_path / "page.html")
    assert "Balanced since step 1." in words
    assert "Stragglers are left out" in words


@pytest.mark.slow
def test_heat_maps_shrink_to_the_budget_and_keep_the_ends_and_the_spike(tmp_path):
    random = np.random.default_rng(0)

    def loads_at(step):
        return {"a": random.poisson(1000, 256) + 5000 * np.eye(256, dtype=int)[0] * (step == 777)}

    run = read_run(write_run(tmp_path, loads_at, range(1, 2001)), "run")
    assert len(layers([run], 10**6, {"run": {}})[0]["cards"]) > 40_000
    (layer,) = layers([run], 20_000, {"run": {}})
    assert 10_000 < len(layer["cards"]) <= 20_000
    (loads,) = (x for x in unpacked(layer["cards"]) if x["title"] == "Load on each expert")
    assert {1, 776, 777, 778, 2000} <= set(loads["columns"]["first"])
    (chart,) = (x for x in unpacked(layer["cards"]) if x["title"] == "MaxVio")
    for drawn in chart["lines"]:
        assert len(drawn["x"]) < 1000
        assert np.interp([776, 777, 778], drawn["x"], drawn["y"]) == pytest.approx(
            [0, 4.9, 0], abs=0.2
        )


@pytest.mark.slow
def test_the_terminal_gives_one_headline_a_few_numbers_and_one_next_step(tmp_path):
    loads = np.tile([[1500] * 4 + [500] * 4, [500] * 4 + [1500] * 4], (4, 1))
    stats = stats_of_micro_batches({"a": loads}, 2)
    run = write_run(tmp_path / "run", lambda _: stats, loss_at=lambda _: 2.5)
    first_screen, _ = write_report(run, tmp_path / "page.html").split("\n\nDetails of run")
    assert first_screen.splitlines()[:9] == [
        "run: The step waits for a rank with 1.50x the mean load.",
        " !! Busiest of 2 ranks  1.50x  steps 1 to 100",
        "    Worst MaxVio        0.00   steps 1 to 100",
        "    Dead experts        0",
        "    Loss                2.500  steps 90 to 100",
        "",
        "    Next: place the experts, for 33% less load on the busiest rank. "
        "Give install place=True, or set",
        "    in paddle_qb.yaml:",
        "      place: true",
    ]


@pytest.mark.slow
def test_every_metric_is_drawn_or_named_as_left_out(tmp_path):
    values = {f"metric {number}": number for number in range(50)}
    RunLogWriter(tmp_path, "metrics-0").append("metrics", 1, values=values)
    write_report(tmp_path, tmp_path / "page.html")
    sections = unpacked(data_of(tmp_path / "page.html")["sections"])
    titles = [card["title"] for each in sections for card in each["cards"] if card["lines"]]
    assert titles == list(values)[:48]
    assert sections[-1]["note"].endswith("These are not: metric 48, metric 49.")
