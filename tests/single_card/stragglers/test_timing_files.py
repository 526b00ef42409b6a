"""`paddle-qb stragglers` on CSV files and run folders, and the report's section."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.cli import main
from paddle_qb.stragglers import Cause, diagnose
from paddle_qb.stragglers.files import csv_rows, csv_table
from paddle_qb.stragglers.files.csv_table import read_csv
from paddle_qb.stragglers.files.run_log import StragglerLog
from tests.support.simulated_jobs import noisy, table

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1" / "stragglers"
PLAIN = "step,rank,seconds,tokens,host\n10,0,1.5,4096,né\n10,4,2.25,1000,b\n1000,0,,4096,né\n"
SAVED = {
    "plain": PLAIN.encode(),
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r").strip().encode(),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "windows-1252": PLAIN.encode("cp1252"),
    "title and blank rows": f"Run 7, timings,,,\n,,,,\n\n{PLAIN},,,,\n\n# the end\n".encode(),
    "two files joined": (PLAIN + PLAIN).encode(),
    "german": "sep=;\nStep;Rank;Seconds;Tokens;Host;\n10;0;1,5;4.096;né;\n10;4;2,25;1.000;b;\n"
    "1.000;0;#NV;4.096;né;\n".encode(),
    "quoted, with more columns": ',HOST,"Seconds (s)",note,tokens, rank ,step\n'
    '0,né,"1.5","two\nlines","4,096",0.0,10\n1,né,N/A,,4096,0,"1,000"\n'
    "2, b ,2.25e0,,1 000,4.000,10\n".encode(),
    "zero for missing": PLAIN.replace(",,", ",0,").encode(),
}
HEAD = "step,rank,seconds,stage\n1,0,1.0,0\n"
BROKEN = {
    "line 3: seconds must be a number, not 'fast'": HEAD + "1,1,fast,0\n",
    "line 4: seconds must be zero or more": HEAD + "\n1,1,-2,0\n",
    "line 3: seconds must be less than": HEAD + "1,1,inf,0\n",
    "line 3: rank must be a whole number, not '1.5'": HEAD + "1,1.5,1,0\n",
    "line 3: step must be a whole number, not ''": HEAD + ",1,1,0\n",
    "line 3: step must be a number, not 'Total'": HEAD + "Total,,1,\n",
    "line 3: the header has 4 cells, but this row has 2": HEAD + "1,1\n1,2,1,0,0,0\n",
    "line 3: .* this row has 5; quote numbers": HEAD + "1,1,1,5,0\n",
    "line 3: .*quote.* never closed": HEAD + '1,1,"1.0,0\n1,2,1.0,0\n',
    "line 3: step 1 of rank 0 is also on line 2": HEAD + "1,0,2.0,0\n",
    "line 3: rank 0 is in stage 1 here, but in 0 above": HEAD + "2,0,1.0,1\n",
    "line 3: rank 1 has no stage": HEAD + "1,1,1.0,\n",
    "line 2: the header must name .* lacks seconds": "title\nstep,rank,ms\n1,0,5\n",
    "line 1: the header must name .* none of the first": "1,0,1.0\n",
    "line 1: two columns are named rank": "step,rank,Rank,seconds\n",
    "line 1: longer than the limit": "x" * 200_000,
    "line 1: this is not text": "\0\1\2",
    "is a workbook": "PK\3\4",
    "is empty": "",
}


@pytest.fixture(params=["one block", "many blocks"])
def path(request, tmp_path, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(csv_rows, "_BLOCK_CHARACTERS", 7)  # NumPy reads all but the first.
    return tmp_path / "timings.csv"


@pytest.fixture
def slow_csv(tmp_path):
    seconds = noisy(60, 4)
    seconds[30:, 2:] *= 1.5
    rows = [
        f"{10 * step},{4 * rank},{seconds[step, rank]:.4f},node\x1b{rank // 2}"
        for step, rank in np.ndindex(seconds.shape)
    ]
    (tmp_path / "slow.csv").write_text("\n".join(["step,rank,seconds,host", *reversed(rows)]))
    return str(tmp_path / "slow.csv")


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(path, form):
    path.write_bytes(SAVED[form])
    timings = read_csv(path)
    assert (timings.steps.tolist(), timings.ranks.tolist()) == ([10, 1000], [0, 4])
    np.testing.assert_array_equal(timings.seconds, [[1.5, 2.25], [np.nan, np.nan]])
    np.testing.assert_array_equal(timings.tokens, [[4096, 1000], [4096, np.nan]])
    assert timings.layout.hosts == ("né", "b")


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_csv_gets_its_line_and_cause(path, message):
    path.write_text(BROKEN[message])
    with pytest.raises(ValueError, match=rf"timings\.csv,? {message}"):
        read_csv(path)


def test_numpy_and_the_careful_reader_agree_on_gaps_and_spellings(path):
    rows = ["0,0,1.5,,7,a,0", "0,1.0,,,,,1", "", "1e1, 1 ,nan,x,8, b ,1", "10,0,2,y,,None,"]
    path.write_text("\n".join(["step,rank,seconds,note,tokens,host,stage", *rows]))
    timings = read_csv(path)
    assert (timings.steps.tolist(), timings.ranks.tolist()) == ([0, 10], [0, 1])
    np.testing.assert_array_equal(timings.seconds, [[1.5, np.nan], [2, np.nan]])
    np.testing.assert_array_equal(timings.tokens, [[7, np.nan], [np.nan, 8]])
    assert (timings.layout.hosts, timings.layout.stage.tolist()) == (("a", "b"), [0, 1])


def test_a_table_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(csv_table, "MOST_CELLS", 8)
    path.write_text("step,rank,seconds\n1,1,1\n2,2,1\n3,3,1\n")
    with pytest.raises(ValueError, match="line 4: 3 steps x 3 ranks pass the limit of 8"):
        read_csv(path)


@pytest.mark.parametrize("rows", ["", "1,0,\n1,1,NaN\n"])
def test_s2_a_csv_without_timings_gives_no_verdict(path, rows, capsys):
    path.write_text(f"step,rank,seconds\n{rows}")
    assert main(["stragglers", str(path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["slow_ranks"], result["slowdown"], result["findings"]) == ([], None, [])


def test_the_text_names_the_host_and_leaves_its_escapes_dead(slow_csv, capsys):
    assert main(["stragglers", slow_csv]) == 0
    text = capsys.readouterr().out
    assert text.startswith("At fault: ranks 8, 12. The job takes 1.2")
    assert r"host node\x1b1 (ranks 8, 12): 1.5" in text


@pytest.mark.slow
def test_json_without_paddle(slow_csv):
    program = "import sys; sys.modules['paddle'] = None; import paddle_qb.cli as c; c.main()"
    command = [sys.executable, "-c", program, "stragglers", slow_csv, "--json"]
    root = Path(__file__).parents[3]
    result = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=root).stdout)
    assert (result["slow_ranks"], result["change_points"]) == ([8, 12], [300])
    assert result["findings"][0]["cause"] == "unknown"


@pytest.mark.parametrize(("name", "message"), [("", "holds no timings"), ("gone", "No such file")])
def test_a_wrong_path(tmp_path, capsys, name, message):
    assert main(["stragglers", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


def test_a_log_of_format_1_still_reads():
    diagnosis = diagnose(FORMAT_1)
    found = [(finding.cause, finding.ranks, finding.first_step) for finding in diagnosis.findings]
    assert found == [(Cause.CORRUPTION, (1,), 20), (Cause.DATA_LOADING, (2,), 12)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "format 2"),
        ('"seconds":[', '"seconds":[1,', "5 values for 4 ranks"),
        ('"seconds"', '"minutes"', "lacks 'seconds'"),
        ('"waits":{', '"waits":3,"w":{', "cannot read its straggler_timings"),
    ],
)
def test_a_log_that_cannot_be_read_says_why(tmp_path, old, new, message):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "stragglers.jsonl"
    log.write_text(log.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        diagnose(log.parent)


def write_log(folder, timings):
    log = StragglerLog(folder)
    log.write(timings)
    log.close()


def test_a_resume_replaces_steps_and_a_new_layout_starts_afresh(tmp_path):
    write_log(tmp_path, table(noisy(50, 4) * [1, 1, 2, 1]))
    write_log(tmp_path, table(noisy(30, 4), first_step=40))
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.timings.steps.tolist(), diagnosis.change_points) == ([*range(70)], (40,))
    write_log(tmp_path, table(noisy(30, 3), first_step=70))
    diagnosis = diagnose(tmp_path)
    assert diagnosis.findings == ()
    assert "layout changed at step 70" in diagnosis.notes[0]


@pytest.mark.slow
def test_the_report_shows_a_heat_map_and_the_findings(tmp_path):
    pytest.importorskip("plotly")
    from paddle_qb.report.stragglers import straggler_section

    seconds = noisy(900, 256)
    seconds[450:, 100:102] *= 2
    write_log(tmp_path, table(seconds, hosts=[f"<b>{rank // 2}" for rank in range(256)]))
    (chart,) = straggler_section(tmp_path).charts
    cells = chart.figure.data[0].z
    assert cells.shape == (128, 300)
    assert np.median(cells[50, 150:]) == pytest.approx(2, rel=0.03)
    assert [(one.x0, one.y0, one.y1) for one in chart.figure.layout.shapes] == [
        (449.5, 99.5, 101.5)
    ]
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    assert "host &lt;b&gt;50 (ranks 100-101)" in (tmp_path / "report.html").read_text()
